"""Numbers as people read them: no more digits than matter, and nothing rounded away to zero."""

import math

from gpupoold.reports.hours import DAY, HOUR

NONE = "-"


def amount(value: float) -> str:
    if value < 0.05:
        return "<0.1" if value > 1e-6 else "0"  # less is what subtracting floats leaves
    return f"{value:,.{0 if value >= 100 else 1}f}".removesuffix(".0")


def count(value: float, noun: str) -> str:
    text = amount(value)
    return f"{text} {noun}{'' if text == '1' else 's'}"


def compact(value: int) -> str:
    """Tokens come in trillions."""
    for size, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if value >= size:
            return amount(value / size) + unit
    return f"{value:,}"


def share(part: float, whole: float) -> str:
    if amount(whole) == "0":
        return NONE
    return amount(100 * part / whole) + "%"


def money(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or not value else 2}f}"


def price(value: float) -> str:
    return f"{value:,.2f}" if round(value, 2) == value else f"{value:,g}"


def length(seconds: float) -> str:
    if not math.isfinite(seconds):  # a quantile of an empty histogram
        return NONE
    if seconds >= 2 * DAY:
        return count(seconds / DAY, "day")
    if seconds >= HOUR:
        return count(seconds / HOUR, "hour")
    return f"{amount(seconds / 60)} min" if seconds >= 120 else f"{amount(seconds)} s"
