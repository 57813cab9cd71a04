"""Which borrowers are unhealthy, and how long their workloads wait before another try."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.start import Start, Workload
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.errors import ReplicaError, unbound_because
from gpupoold.policy.state.quotas import Overrun, Quotas, read_overrun
from gpupoold.policy.state.warm import Warm
from gpupoold.settings.units import format_duration

_UNREADY_SECONDS = 30.0  # for a borrower that has been ready: long enough to ride out a stall
_UNBOUND_SECONDS = 10.0  # a scheduler that runs has bound or refused a pod by then
_LONGEST_TURN = 300.0  # for which a start keeps others on its card from starting
_AFTER_A_GAP = 15.0  # an outage that broke our watch may have silenced the kubelet too
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 600.0
# No event says that a webhook is back or a quota raised, and asking again costs one request.
_LONGEST_AFTER_REFUSAL = 15.0
_TRY_TAKES = 1.0  # from the end of a back-off to the answer, if there is a place for a real try
# A workload that keeps failing must not keep pushing others out, so this doubles without a limit.
_DISPLACE_AFTER = 600.0


class Failures(NamedTuple):
    times: int
    first: float
    last: float
    cause: Cause
    pool: str

    @property
    def refused(self) -> bool:
        return self.cause.why is Why.CREATE_REFUSED

    @property
    def overrun(self) -> Overrun | None:
        """What a ResourceQuota lacked, if that was all. The spec is then not to blame."""
        return read_overrun(self.cause)

    @property
    def retry_at(self) -> float:
        longest = _LONGEST_AFTER_REFUSAL if self.refused else _LONGEST_BACKOFF
        return self.last + min(math.ldexp(_FIRST_BACKOFF, self.times - 1), longest)

    @property
    def displace_at(self) -> float:
        if self.refused:  # these come too often to double for each
            return self.last + max(_DISPLACE_AFTER, self.last - self.first)
        return self.last + math.ldexp(_DISPLACE_AFTER, self.times - 1)


class _Key(NamedTuple):
    workload: str
    revision: str
    node: str  # "" stands for the revision anywhere


class Health:
    def __init__(self) -> None:
        self.errors: dict[str, ReplicaError] = {}  # the last of each workload, until it is past
        self.quotas = Quotas()
        self.moved: dict[str, float] = {}  # when each workload last began a move to a second node
        # How many of each workload's borrowers would outlast a close, and since when.
        self.overdue: dict[str, tuple[int, float]] = {}
        self.warm = Warm()
        self._unready: dict[str, tuple[float, bool]] = {}  # since when, and was it ready before
        self._failures: dict[_Key, Failures] = {}  # until a replica becomes ready
        self._refusals: dict[_Key, Failures] = {}  # until a pod is admitted

    def observe(self, old: Borrower | None, new: Borrower, now: float) -> None:
        if not old:
            self._admitted(new)
        if not new.ready:
            self._unready.setdefault(new.name, (now, bool(old and old.ready)))
            repeated = old and old.error == new.error
            if new.error and not (repeated or new.deleting or new.unschedulable):
                self.errors[new.workload] = ReplicaError(Why.FAILED(new.error), new, ongoing=True)
        elif self._unready.pop(new.name, None) or not old:
            self._became_ready(new)

    def _admitted(self, pod: Borrower) -> None:
        self.quotas.admitted(pod)
        error = self.errors.get(pod.workload)
        mended = self._refusals.get(_Key(pod.workload, pod.revision, ""))
        if mended:  # for whoever else was refused in the same words too
            self._forget(lambda key, each: each.cause == mended.cause)
            self.errors = {name: e for name, e in self.errors.items() if e.cause != mended.cause}
        elif error and error.of_create and error.borrower.revision == pod.revision:
            del self.errors[pod.workload]

    def _became_ready(self, pod: Borrower) -> None:
        self.warm.add(pod)
        for node in ("", pod.node):
            self._failures.pop(_Key(pod.workload, pod.revision, node), None)
        error = self.errors.get(pod.workload)
        if not error or error.borrower.revision != pod.revision or error.of_create:
            return
        if not (error.ongoing and error.borrower.name in self._unready):
            del self.errors[pod.workload]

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
        said = borrower.error if borrower.bound else str(unbound_because(borrower))
        return Why.NEVER_READY(format_duration(startup_timeout), quoting=said)

    def unbound_since(self, borrower: Borrower) -> float:
        """By our own clock, which may be far from the API server's."""
        if borrower.bound or borrower.name not in self._unready:
            return math.inf
        return self._unready[borrower.name][0]

    def is_starting(self, borrower: Borrower, now: float) -> bool:
        """One that is in trouble, or slow, must not hold up its neighbours for long."""
        since, was_ready = self._unready.get(borrower.name, (now, False))
        return not (borrower.ready or was_ready or borrower.error) and now < since + _LONGEST_TURN

    def stalls_at(self, borrower: Borrower) -> float:
        """When it stops being normal that its pod is on no node."""
        return self.unbound_since(borrower) + _UNBOUND_SECONDS

    def record_error(self, borrower: Borrower, cause: Cause) -> None:
        self.errors[borrower.workload] = ReplicaError(cause, borrower)

    def record_failure(self, borrower: Borrower, cause: Cause, now: float) -> None:
        """An error that calls for a back-off."""
        self.record_error(borrower, cause)
        known = self._refusals if cause.why is Why.CREATE_REFUSED else self._failures
        nodes = [borrower.node, ""]
        if borrower.unschedulable:  # that says something about the node, and nothing else
            nodes = [borrower.node]
        elif overrun := read_overrun(cause):  # and this says nothing about it
            nodes = [""]
            self.quotas.refused(borrower, overrun)
        for node in nodes:
            key = _Key(borrower.workload, borrower.revision, node)
            last = known.get(key, Failures(0, now, -math.inf, cause, ""))
            # Replicas that fail together count as one failure.
            times = min(last.times + (now >= last.retry_at), 32)
            known[key] = Failures(times, last.first, now, cause, borrower.pool)

    def failures(self, workload: Workload, node: str = "") -> Failures | None:
        """Those of this revision that are not known to be mended, on that node or anywhere."""
        key = _Key(workload.name, workload.revision, node)
        failed, refused = self._failures.get(key), self._refusals.get(key)
        return refused if refused and not (failed and failed.last >= refused.last) else failed

    def quota_questions(self, now: float) -> set[tuple[str, str]]:
        """The workloads and revisions of which only a dry run can tell whether a quota has room."""
        untried = {
            (key.workload, key.revision)
            for key, each in self._refusals.items()
            if each.overrun and now > each.retry_at + _TRY_TAKES
        }
        return untried | self.quotas.questions(now)

    def quota_answered(self, start: Start, refusal: Cause | None, now: float) -> None:
        workload = start.workload
        self.quotas.answered(workload)
        known = self._refusals.get(key := _Key(workload.name, workload.revision, ""))
        if refusal and read_overrun(refusal):
            # A dry run does not make the back-off longer.
            known = known or Failures(1, now, now, refusal, start.pool.name)
            self._refusals[key] = known._replace(cause=refusal)
        elif not refusal and known and known.overrun:
            del self._refusals[key]
            if (error := self.errors.get(workload.name)) and read_overrun(error.cause):
                del self.errors[workload.name]

    def review(self, recovered: Collection[str], wall: float) -> None:
        """Drops the errors of those workloads, and gives new errors their time."""
        for name in recovered:
            del self.errors[name]
        for error in self.errors.values():
            error.time = error.time or wall

    def pool_changed(self, pool: str) -> None:
        """Its spec or its Secret may have been the cause, so what failed there is tried again."""
        self._forget(lambda key, each: each.pool == pool)

    def workload_changed(self, workload: str) -> None:
        self._forget(lambda key, each: key.workload == workload)

    def forget_borrower(self, name: str) -> None:
        self._unready.pop(name, None)

    def forget_node(self, node: str) -> None:
        self.warm.forget_node(node)
        self._forget(lambda key, each: key.node == node)

    def keep_only(self, workloads: set[str], in_use: Collection[Workload | Borrower]) -> None:
        """Forgets all other workloads, and the revisions that are not in use."""
        revisions = {each.revision for each in in_use}
        self.errors = {name: each for name, each in self.errors.items() if name in workloads}
        self.moved = {name: each for name, each in self.moved.items() if name in workloads}
        self.quotas.keep_only(workloads, revisions)
        self._forget(
            lambda key, each: key.workload not in workloads or key.revision not in revisions
        )

    def _forget(self, chosen: Callable[[_Key, Failures], bool]) -> None:
        for known in (self._failures, self._refusals):
            for key in [key for key, each in known.items() if chosen(key, each)]:
                del known[key]
