import math

import pytest

from gpupoold.reports.numbers import amount, compact, length, money, price, share


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (amount, [0, -1e-9, 1e-9, 0.01, 3, 99.97, 12345.6], "0|0|0|<0.1|3|100|12,346"),
        (compact, [999_999, 1_250_001, 3 * 10**9, 2 * 10**15], "999,999|1.3M|3B|2,000T"),
        (money, [0, 2.5, 1234.56], "0|2.50|1,235"),
        (price, [0, 2.5, 0.125, 3000], "0.00|2.50|0.125|3,000.00"),
        (length, [4.26, 300, 3600, 2592000, math.nan], "4.3 s|5 min|1 hour|30 days|-"),
        (lambda whole: share(1, whole), [0, 3, 10**6], "-|33.3%|<0.1%"),
    ],
)
def test_spelling(function, values, expected):
    assert "|".join(map(function, values)) == expected
