"""Which borrowers are unhealthy, and how long their workloads wait before another try."""

import math
from collections.abc import Callable, Collection

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.settings.units import format_duration

_UNREADY_SECONDS = 30.0  # for one that has been ready: long enough to ride out a stall
_AFTER_A_GAP = (
    15.0  # in the watch: what kept us from hearing may have kept the kubelet from telling
)
_FIRST_BACKOFF = 5.0
_LONGEST_BACKOFF = 600.0
# A workload that keeps failing must not keep pushing others out, so this doubles without a limit.
_DISPLACE_AFTER = 600.0


@attrs.frozen
class Failures:
    count: int
    last: float
    error: str

    @property
    def retry_at(self) -> float:
        return self.last + min(math.ldexp(_FIRST_BACKOFF, self.count - 1), _LONGEST_BACKOFF)

    @property
    def displace_at(self) -> float:
        return self.last + math.ldexp(_DISPLACE_AFTER, self.count - 1)


class Health:
    def __init__(self) -> None:
        self.errors: dict[str, str] = {}  # the last of each workload
        self.proven: dict[str, set[str]] = {}  # nodes where each model has run, so may be cached
        self._unready: dict[str, tuple[float, bool]] = {}  # since when, and was it ready before
        # By workload, then by revision and node. The node "" stands for the revision anywhere.
        self._failures: dict[str, dict[tuple[str, str], Failures]] = {}

    def observe(self, old: Borrower | None, new: Borrower | None, now: float) -> None:
        if new is None:
            assert old
            self._unready.pop(old.name, None)
        elif not new.ready:
            self._unready.setdefault(new.name, (now, bool(old and old.ready)))
            if new.error and not (new.deleting or new.unschedulable):
                self.errors[new.workload] = new.error
        elif self._unready.pop(new.name, None) or not old:
            self.proven.setdefault(new.model, set()).add(new.node)
            for node in ("", new.node):
                self._failures.get(new.workload, {}).pop((new.revision, node), None)

    def deadline(self, borrower: Borrower, startup_timeout: float, watched_since: float) -> float:
        """When a borrower that is not ready becomes unhealthy."""
        since, was_ready = self._unready.get(borrower.name, (math.inf, False))
        deadline = since + (_UNREADY_SECONDS if was_ready else startup_timeout)
        return max(deadline, watched_since + _AFTER_A_GAP) if watched_since > since else deadline

    def complaint(
        self, borrower: Borrower, startup_timeout: float, watched_since: float, now: float
    ) -> str:
        if borrower.failed or borrower.unschedulable:
            return borrower.error or "the engine ended"
        if now < self.deadline(borrower, startup_timeout, watched_since):
            return ""
        _, was_ready = self._unready[borrower.name]
        what = (
            "no longer ready" if was_ready else f"not ready in {format_duration(startup_timeout)}"
        )
        return f"{what}: {borrower.error}" if borrower.error else what

    def record_failure(self, borrower: Borrower, error: str, now: float) -> None:
        self.errors[borrower.workload] = error
        failures = self._failures.setdefault(borrower.workload, {})
        # The scheduler's refusal says something about the node, and nothing about the workload.
        for node in (borrower.node,) if borrower.unschedulable else (borrower.node, ""):
            last = failures.get((borrower.revision, node), Failures(0, -math.inf, ""))
            # Replicas that fail together are one failure.
            count = min(last.count + (now >= last.retry_at), 32)
            failures[borrower.revision, node] = Failures(count, now, error)

    def failures(self, workload: Workload, node: str = "") -> Failures | None:
        """Since a replica of this revision last became ready, there or anywhere."""
        return self._failures.get(workload.name, {}).get((workload.revision, node))

    def forget_node(self, node: str) -> None:
        for nodes in self.proven.values():
            nodes.discard(node)
        self._keep_failures(lambda _revision, where: where != node)

    def keep_only(self, workloads: set[str], in_use: Collection[Workload | Borrower]) -> None:
        """Forgets all other workloads, and the models and revisions that are not in use."""
        models, revisions = {each.model for each in in_use}, {each.revision for each in in_use}
        self.errors = {name: each for name, each in self.errors.items() if name in workloads}
        self.proven = {model: each for model, each in self.proven.items() if model in models}
        self._failures = {name: each for name, each in self._failures.items() if name in workloads}
        self._keep_failures(lambda revision, _node: revision in revisions)

    def _keep_failures(self, wanted: Callable[[str, str], bool]) -> None:
        for name, failures in self._failures.items():
            self._failures[name] = {key: each for key, each in failures.items() if wanted(*key)}
