"""Go durations, and Kubernetes' quantities and times. Each is capped at what an int64 holds."""

import decimal
import math
import re
from datetime import UTC, datetime
from functools import lru_cache

MAX_QUANTITY = 2**63 - 1
_MAX_SECONDS = MAX_QUANTITY // 10**9  # 292 years, which any date can have added to it

_NUMBER = r"(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_SCALE: dict[str, decimal.Decimal | int] = {
    **{unit: decimal.Decimal(f"1e{-3 * (i + 1)}") for i, unit in enumerate("mun")},
    **{unit: 1000 ** (i + 1) for i, unit in enumerate("kMGTPE")},
    **{f"{unit}i": 1024 ** (i + 1) for i, unit in enumerate("KMGTPE")},
}
_QUANTITY = re.compile(rf"\+?({_NUMBER})(?:([eE][+-]?[0-9]++)|({'|'.join(_SCALE)}))?")
# Exact for any result below the cap, and no slower for a huge exponent than for a small one.
_ROUNDED_UP = decimal.Context(prec=100, rounding=decimal.ROUND_CEILING, traps=[])
_MAX_LENGTH = 64


def parse_duration(text: str) -> float:
    """Seconds in a duration such as `30s` or `1m30s`."""
    if text == "0":
        return 0.0
    if not 0 < len(text) <= _MAX_LENGTH or _DURATION_PART.sub("", text):
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a duration such as 30s or 1m30s")
    parts = _DURATION_PART.findall(text)
    return min(round(sum(float(n) * _SECONDS[unit] for n, unit in parts), 9), _MAX_SECONDS)


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(minutes, 60)
    parts = zip((hours, minutes, round(rest, 3)), "hms", strict=True)
    return "".join(f"{n:.10g}{unit}" for n, unit in parts if n) or "0s"


def format_time(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_quantity(text: str, scale: int = 1) -> int:
    """A quantity such as `500m` or `4Gi`, times `scale` and rounded up as Kubernetes does.

    The API server lets a pod ask for `1e999`, and keeps any number of leading zeros, so
    neither size nor length is a fault.
    """
    return (_cached_quantity if len(text) <= _MAX_LENGTH else _quantity)(text, scale)


def _quantity(text: str, scale: int) -> int:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a quantity such as 4, 500m or 16Gi")
    number, exponent, unit = match.groups("")
    factor = _ROUNDED_UP.multiply(_SCALE.get(unit, 1), scale)
    amount = _ROUNDED_UP.multiply(_ROUNDED_UP.create_decimal(number + exponent), factor)
    return math.ceil(amount) if amount < MAX_QUANTITY else MAX_QUANTITY


_cached_quantity = lru_cache(maxsize=4096)(_quantity)
