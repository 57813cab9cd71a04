"""Which borrowers are unhealthy, and how long their workloads wait before another try."""

import math
from collections.abc import Collection
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.reasons import Cause, Why
from gpupoold.settings.units import format_duration

_UNREADY_SECONDS = 30.0  # for a borrower that has been ready: long enough to ride out a stall
_AFTER_A_GAP = 15.0  # an outage that broke our watch may have silenced the kubelet too
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 600.0
# A workload that keeps failing must not keep pushing others out, so this doubles without a limit.
_DISPLACE_AFTER = 600.0


class Failures(NamedTuple):
    times: int
    last: float
    cause: Cause

    @property
    def retry_at(self) -> float:
        return self.last + min(math.ldexp(_FIRST_BACKOFF, self.times - 1), _LONGEST_BACKOFF)

    @property
    def displace_at(self) -> float:
        return self.last + math.ldexp(_DISPLACE_AFTER, self.times - 1)


class Health:
    def __init__(self) -> None:
        self.errors: dict[str, Cause] = {}  # the last of each workload
        self.warm: dict[str, set[str]] = {}  # nodes where each model has run, so may be cached
        self._unready: dict[str, tuple[float, bool]] = {}  # since when, and was it ready before
        # By workload, revision and node. The node "" stands for the revision anywhere.
        self._failures: dict[tuple[str, str, str], Failures] = {}

    def observe(self, old: Borrower | None, new: Borrower, now: float) -> None:
        if not new.ready:
            self._unready.setdefault(new.name, (now, bool(old and old.ready)))
            if new.error and not (new.deleting or new.unschedulable):
                self.errors[new.workload] = Why.FAILED(new.error)
        elif self._unready.pop(new.name, None) or not old:
            self.warm.setdefault(new.model, set()).add(new.node)
            for node in ("", new.node):
                self._failures.pop((new.workload, new.revision, node), None)

    def deadline(self, borrower: Borrower, startup_timeout: float, watched_since: float) -> float:
        """When a borrower that is not ready becomes unhealthy."""
        since, was_ready = self._unready.get(borrower.name, (math.inf, False))
        deadline = since + (_UNREADY_SECONDS if was_ready else startup_timeout)
        return max(deadline, watched_since + _AFTER_A_GAP) if watched_since > since else deadline

    def timed_out(self, borrower: Borrower, startup_timeout: float) -> Cause:
        """What is wrong with a borrower whose deadline has passed."""
        _, was_ready = self._unready[borrower.name]
        if was_ready:
            return Why.NO_LONGER_READY(quoting=borrower.error)
        return Why.NEVER_READY(format_duration(startup_timeout), quoting=borrower.error)

    def record_failure(self, borrower: Borrower, cause: Cause, now: float) -> None:
        self.errors[borrower.workload] = cause
        # The scheduler's refusal says something about the node, and nothing about the workload.
        for node in (borrower.node,) if borrower.unschedulable else (borrower.node, ""):
            key = borrower.workload, borrower.revision, node
            last = self._failures.get(key, Failures(0, -math.inf, cause))
            # Replicas that fail together count as one failure.
            times = min(last.times + (now >= last.retry_at), 32)
            self._failures[key] = Failures(times, now, cause)

    def failures(self, workload: Workload, node: str = "") -> Failures | None:
        """Those since a replica of this revision last became ready, on that node or anywhere."""
        return self._failures.get((workload.name, workload.revision, node))

    def forget_borrower(self, name: str) -> None:
        self._unready.pop(name, None)

    def forget_node(self, node: str) -> None:
        for nodes in self.warm.values():
            nodes.discard(node)
        self._failures = {key: each for key, each in self._failures.items() if key[2] != node}

    def keep_only(self, workloads: set[str], in_use: Collection[Workload | Borrower]) -> None:
        """Forgets all other workloads, and the models and revisions that are not in use."""
        models, revisions = {each.model for each in in_use}, {each.revision for each in in_use}
        self.errors = {name: each for name, each in self.errors.items() if name in workloads}
        self.warm = {model: each for model, each in self.warm.items() if model in models}
        self._failures = {
            (name, revision, node): each
            for (name, revision, node), each in self._failures.items()
            if name in workloads and revision in revisions
        }
