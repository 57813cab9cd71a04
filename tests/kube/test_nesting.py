import json

import pytest

from gpupoold.kube.nesting import decode_shallow


@pytest.mark.parametrize(("opening", "closing"), [('{"[\\"":', "}"), ('["]",', "]")])
def test_what_lies_beside_a_value_of_any_depth_is_read_unchanged(opening, closing):
    beside = {"text": '\\"[{' * 200, "list": [[1], {"a": None}]}
    deep = opening * 20_000 + "0" + closing * 20_000
    read = decode_shallow(f"[{deep},{json.dumps(beside)},{deep}]".encode(), list)
    assert read[1] == beside
    assert json.dumps(read[0]).count(closing * 99) == 1


def test_a_deep_value_that_never_ends_is_malformed():
    with pytest.raises(ValueError, match="truncated"):
        decode_shallow(b"[" * 20_000, list)
