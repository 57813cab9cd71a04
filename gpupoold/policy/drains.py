"""Follows each drain from the decision until the pod is gone, and decides when to force it."""

import math
from collections.abc import Callable
from enum import Enum, auto

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.policy.actions import Action, Delete, DrainEnded, Event, SetTimer
from gpupoold.policy.observed import Observed
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.ledger import Drain

FORCE_AFTER = 5.0  # seconds past its grace period at which a borrower is force-deleted
REST = 300.0  # for which its node is then not lent: the process may live on, and hold its GPUs


class DrainRequest(Enum):
    DELETE = auto()
    CHECK = auto()  # whether the pod still exists, since the watch may be what is late
    FORCE_DELETE = auto()


@attrs.define
class _Progress:
    began: float
    request: DrainRequest | None = DrainRequest.DELETE  # that is to be sent next
    accepted: float | None = None  # when its grace period was known to have started
    extended: bool = False  # it has had extra time because of a gap in the watch
    forcing: bool = False  # a forced delete may have been sent
    forced: bool = False  # one is known to have arrived


class Drains:
    def __init__(self, observed: Observed, on_end: Callable[[Drain, float, float], None]) -> None:
        """`on_end` is told of each drain that ends, how long it took, and the time."""
        self._on_end = on_end
        self._observed = observed
        self._ledger = observed.ledger
        self._progress: dict[str, _Progress] = {}

    def resume(self, now: float) -> list[Action]:
        """Takes over the drains of an earlier leader, which has announced those that it sent."""
        timers: list[Action] = []
        for name, drain in list(self._ledger.drains.items()):
            if drain.borrower.deleting:
                self._progress[name] = _Progress(now, None, accepted=now)
                timers.append(SetTimer(name, now + drain.borrower.grace + FORCE_AFTER))
            else:  # it was never sent, so it is decided afresh
                self._ledger.drop_borrower(name)
                self._ledger.put_borrower(drain.borrower)
        return timers

    def begin(self, drains: list[Drain], now: float) -> list[Action]:
        begun = [drain for drain in drains if self._ledger.begin_drain(drain)]
        self._progress |= {drain.borrower.name: _Progress(now) for drain in begun}
        return [_delete(drain) for drain in begun]

    def pod_changed(self, drain: Drain, now: float, *, gone: bool) -> list[Action]:
        name = drain.borrower.name
        progress = self._progress.setdefault(name, _Progress(now))
        if not (gone or drain.borrower.deleting):
            # A delete needs the pod's UID, which the watch may only now have shown.
            return [_delete(drain)] if progress.accepted is None else []
        actions = _accepted(drain, progress, now)
        if gone:
            actions += _forced(drain, progress)
            actions += [] if drain.borrower.prefetches else [DrainEnded(now - progress.began)]
            actions += self.forget(name)
        # kube-scheduler gives a pod's room away once it has ended, which is before it is gone.
        if gone or drain.borrower.failed:
            self._on_end(drain, now - progress.began, now)
        return actions

    def forget(self, name: str) -> list[Action]:
        self._progress.pop(name, None)
        return [SetTimer(name, math.inf)]

    def next_request(self, name: str) -> tuple[DrainRequest, Drain] | None:
        if not (progress := self._progress.get(name)) or not (request := progress.request):
            return None
        if request is DrainRequest.FORCE_DELETE:
            progress.request = DrainRequest.CHECK  # so that it is decided afresh if it fails
        drain = self._ledger.drains[name]
        return (request, drain) if drain.borrower.uid else None

    def deleted(self, name: str, now: float) -> list[Action]:
        if not (progress := self._progress.get(name)):
            return []
        drain = self._ledger.drains[name]
        if not progress.forcing:
            return _accepted(drain, progress, now)
        progress.request = None
        # A finalizer may keep the pod even now.
        return [*_forced(drain, progress), SetTimer(name, now + FORCE_AFTER)]

    def timer_fired(self, name: str, now: float) -> list[Action]:
        drain, progress = self._ledger.drains[name], self._progress[name]
        assert progress.accepted is not None
        # This is later than was thought if someone's earlier delete gave a longer grace period.
        if now < (deadline := progress.accepted + drain.borrower.grace + FORCE_AFTER):
            return [SetTimer(name, deadline)]
        progress.request = DrainRequest.CHECK
        return [Delete(drain, urgent=True)]

    def checked(self, name: str, now: float, *, exists: bool) -> list[Action]:
        """Decides what to do about a pod that may have outlasted its time."""
        if progress := self._progress.get(name):
            progress.request = None
        if not (progress and exists):
            return []
        borrower = self._ledger.drains[name].borrower
        pool = self._observed.resources.pool(borrower.pool_uid)
        if not progress.extended and self._observed.watches.pods_since > now - FORCE_AFTER:
            progress.extended = True  # an outage may have kept the kubelet from reporting too
            return [SetTimer(name, now + FORCE_AFTER)]
        if progress.forced or (pool and not pool.spec.preemption.force_delete):
            self._ledger.give_up_on(name)
            why = Why.STUCK_AFTER_FORCE if progress.forced else Why.STUCK_UNFORCED
            return [Event(borrower, why())]
        # Lending is blocked first, since the watch may show the GPUs free before the reply comes.
        if not borrower.prefetches:
            self._ledger.rest(borrower.node, now + REST)
        progress.request, progress.forcing = DrainRequest.FORCE_DELETE, True
        return []

    def overdue(self, now: float) -> float:
        """How far the oldest drain is past its grace period."""
        drains = self._ledger.drains
        ends = (each.began + drains[name].borrower.grace for name, each in self._progress.items())
        return max(0, now - min(ends, default=now))


def _delete(drain: Drain) -> Delete:
    return Delete(drain, drain.reason is DrainReason.TENANT_RECLAIM or not drain.borrower.bound)


# The reply to a delete may be lost, so these two act on it or on the watch, whichever is first.
def _accepted(drain: Drain, progress: _Progress, now: float) -> list[Action]:
    if progress.accepted is not None:
        return []
    progress.request, progress.accepted = None, now
    timer = SetTimer(drain.borrower.name, now + drain.borrower.grace + FORCE_AFTER)
    return [timer, Event(drain.borrower, drain.cause)] if drain.cause else [timer]


def _forced(drain: Drain, progress: _Progress) -> list[Action]:
    if progress.forced or not progress.forcing:
        return []
    progress.forced = True
    return [Event(drain.borrower, Why.FORCE_DELETED())]
