"""Reads a pool's emergency brake, and its end.

The end is part of the value, so a later pause replaces it and it cannot outlive its own. It needs
the word `until`, since a bare time may as well say when the pause began.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime

from gpupoold.api.names import PAUSED
from gpupoold.api.opt_outs import OptOut, opt_outs
from gpupoold.api.resources.pool import Pause
from gpupoold.kube.wire import Meta

_UNTIL = re.compile(r"until[ :=]*(.*)", re.IGNORECASE)
_LIKE_AN_END = re.compile(r"^[0-9].|\buntil\b", re.IGNORECASE)


def read_pause(meta: Meta) -> Pause | None:
    pauses = map(_pause, opt_outs(meta.labels, meta.annotations))
    return max(pauses, key=lambda each: each.until, default=None)


def _pause(said: OptOut) -> Pause:
    source, until = f"{said.kind} {said.key}", _UNTIL.fullmatch(said.value)
    if said.key != PAUSED or not (until or _LIKE_AN_END.search(said.value)):
        return Pause(source)
    with suppress(ValueError, OverflowError):
        # With no offset, a guess at the zone could end it hours early.
        if until and (end := datetime.fromisoformat(until[1].upper())).tzinfo:
            return Pause(source, end.astimezone(UTC).timestamp())
    form = "'until 2027-03-01T08:00:00Z', with Z or an offset"
    return Pause(source, problem=f"it has no end, since {said.value!r} is not like {form}")
