"""The Events that a change to a workload's conditions calls for."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpupoold.api import Json
from gpupoold.policy.report.workload_status import NOT_PLACED_YET

_WARNINGS = ("Invalid", "NotServed", "Halted")


class News(NamedTuple):
    reason: str
    message: str
    warning: bool


def news(before: Iterable[Json], after: Iterable[Json]) -> Iterator[News]:
    """`before` is the stored status, so a new leader repeats nothing."""
    told = {each.reason: each.message for each in _told_by(before)}
    for each in _told_by(after):
        # The other messages only count replicas.
        names_cause = each.warning or each.reason == "Unplaced"
        if each.reason not in told or (names_cause and each.message != told[each.reason]):
            yield each


def _told_by(conditions: Iterable[Json]) -> Iterator[News]:
    by_type = {each["type"]: each for each in conditions}
    failing = "ReplicaFailure" in by_type
    for kind, each in by_type.items():
        reason, message = each["reason"], each["message"]
        if reason == "Progressing" or (
            reason == "Unplaced" and (failing or message == NOT_PLACED_YET)
        ):
            continue  # another Event says it, or is about to
        warning = kind == "ReplicaFailure" or reason in _WARNINGS
        yield News(f"Rollout{reason}" if kind == "Updated" else reason, message, warning)
