"""What ResourceQuotas have said of our pods, and the room in them that a rollout has freed.

The operator may not list quotas, so all that it knows is in the API server's refusals.
"""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import attrs

from gpupoold.api.records import Borrower, Resources
from gpupoold.api.start import Workload
from gpupoold.policy.reasons import Cause, Why
from gpupoold.settings.units import parse_quantity

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: (\S+), limited: (\S+)")
_PREFIX = re.compile(r"^(requests|limits)\.")
# After a drain: the quota's controller must count the pod as gone, and the next try must come.
_KEPT_FOR = 60.0
_ANSWER_TAKES = 20.0  # dry runs are sent every 15 s


class _Excess(NamedTuple):
    resource: str  # as a pod's requests name it
    requested: int
    over: int


class Overrun(NamedTuple):
    """How far one pod would have taken one ResourceQuota past its limits."""

    limits: str  # with the quota's name
    excesses: tuple[_Excess, ...]

    def is_ended_by(self, old: Resources, new: Resources) -> bool:
        """Whether a pod that requests `new` would be admitted in place of one with `old`."""
        # A quota also counts limits, and what admission adds. Those grow with the requests.
        return all(
            requested * old.get(name, 0) >= over * new[name] if new.get(name) else requested >= over
            for name, requested, over in self.excesses
        )


def read_overrun(cause: Cause) -> Overrun | None:
    return _overrun(str(cause.facts[-1])) if cause.why is Why.CREATE_REFUSED else None


@lru_cache(maxsize=256)
def _overrun(refusal: str) -> Overrun | None:
    if match := _EXCEEDED.search(refusal):
        with suppress(ValueError, KeyError):  # a webhook can say anything
            requested, used, limited = map(_amounts, match.groups()[1:])
            excesses = (
                _Excess(_PREFIX.sub("", name), n, used[name] + n - limited[name])
                for name, n in requested.items()
            )
            return Overrun(f"{match[1]}: {match[4]}", tuple(excesses))
    return None


def _amounts(listed: str) -> dict[str, int]:
    pairs = (each.split("=") for each in listed.split(","))
    return {name: parse_quantity(amount, 1000) for name, amount in pairs}


@attrs.define
class _Kept:
    drain: str  # the borrower's name
    until: float
    contested: bool  # a quota has refused its successor


class Quotas:
    """A replacement that drains first must get the room that it frees, and free it only once."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}  # by workload
        self._tried: dict[tuple[str, str], set[str]] = {}  # limits, by workload and revision
        self._asked: dict[tuple[str, str], float] = {}  # until when an answer is waited for
        # By workload, a revision whose rollout has had its turn and could do nothing.
        self._halted: dict[str, str] = {}

    def ask(self, workload: Workload, now: float) -> float:
        """Calls for a dry run of that revision, once. Returns when to stop waiting for it."""
        return self._asked.setdefault((workload.name, workload.revision), now + _ANSWER_TAKES)

    def questions(self, now: float) -> set[tuple[str, str]]:
        """The workloads and revisions for which one is waited for."""
        return {key for key, until in self._asked.items() if now < until}

    def answered(self, workload: Workload) -> None:
        self._asked[workload.name, workload.revision] = -math.inf

    def keep(self, old: Borrower, successor: Workload, overrun: Overrun | None, now: float) -> None:
        self._halted.pop(old.workload, None)
        self._kept[old.workload] = _Kept(old.name, now + _KEPT_FOR, bool(overrun))
        if overrun:
            self._tried.setdefault((successor.name, successor.revision), set()).add(overrun.limits)

    def refused(self, pod: Borrower, overrun: Overrun) -> None:
        if kept := self._kept.get(pod.workload):
            kept.contested = True
            self._tried.setdefault((pod.workload, pod.revision), set()).add(overrun.limits)

    def admitted(self, pod: Borrower) -> None:
        self._kept.pop(pod.workload, None)
        self._tried.pop((pod.workload, pod.revision), None)
        if self._halted.get(pod.workload) == pod.revision:
            del self._halted[pod.workload]

    def review(self, draining: Collection[str], now: float) -> None:
        for name, kept in list(self._kept.items()):
            if kept.drain in draining:
                kept.until = now + _KEPT_FOR
            elif now >= kept.until:
                del self._kept[name]

    def set_halted(self, workload: Workload, halted: bool) -> None:
        self._halted[workload.name] = workload.revision if halted else ""

    def is_halted(self, workload: Workload) -> bool:
        return self._halted.get(workload.name) == workload.revision

    def is_kept_for(self, workload: str) -> bool:
        return workload in self._kept

    def is_kept_from(self, workload: str) -> bool:
        return workload not in self._kept and any(each.contested for each in self._kept.values())

    def was_tried(self, workload: Workload, overrun: Overrun) -> bool:
        """Whether a drain has been in vain under these limits, as in a quota with scopes."""
        return overrun.limits in self._tried.get((workload.name, workload.revision), ())

    def keep_only(self, workloads: Collection[str], revisions: Collection[str]) -> None:
        self._halted = {name: each for name, each in self._halted.items() if name in workloads}
        for known in (self._tried, self._asked):
            for name, revision in list(known):
                if name not in workloads or revision not in revisions:
                    del known[name, revision]
