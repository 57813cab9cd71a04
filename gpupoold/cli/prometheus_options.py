"""The flags that name a Prometheus, and the time to read from it."""

import re

from gpupoold.cli.options import FILE, F, option
from gpupoold.reports.hours import DAY
from gpupoold.settings.units import parse_duration

_MOST_DAYS = 400
_DAYS = re.compile(r"(?:([0-9]{1,9})w)?(?:([0-9]{1,9}(?:\.[0-9]{1,9})?)d)?(.*)", re.DOTALL)


def _since(text: str) -> float:
    match = _DAYS.fullmatch(text.strip().lower())
    assert match
    weeks, days, rest = match.groups("0")
    try:
        seconds = (int(weeks) * 7 + float(days)) * DAY + parse_duration(rest or "0")
    except ValueError:
        raise ValueError(f"{text[:64]!r} is not a duration such as 30d, 2w or 12h") from None
    if not 60 <= seconds <= _MOST_DAYS * DAY:
        raise ValueError(f"must be from 1m to {_MOST_DAYS}d")
    return seconds


_FLAGS = (
    option("--prometheus", metavar="URL", help="Prometheus, or a server with its API."),
    option("--since", type=_since, default="30d", metavar="DURATION", help="How far back to read."),
    option("--prometheus-token-file", type=FILE, help="Holds a bearer token for it."),
    option("--prometheus-ca-file", type=FILE, help="Trust this CA, and not the system's."),
    option(
        "--prometheus-selector",
        metavar="MATCHERS",
        help="""Chooses one of its clusters, as in 'cluster="a"'.""",
    ),
)


def flags(command: F) -> F:
    """Gives it `since`, and the arguments of `Prometheus`, in their order:

    `prometheus`, `prometheus_token_file`, `prometheus_ca_file` and `prometheus_selector`.
    """
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command
