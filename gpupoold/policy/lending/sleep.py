"""Decides when a workload with `minReplicas: 0` gives up its last replica, and when it wakes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import attrs

from gpupoold.api.gateway_report import GatewayReport
from gpupoold.api.records import Borrower
from gpupoold.api.start import Workload
from gpupoold.policy.observed import Observed

SLEEP_AFTER = 300.0
UNSEEN = 60.0  # seconds without word from any gateway, after which a request may have been missed


@attrs.define
class _State:
    revision: str
    asleep: bool
    used: float  # when it was last known to be needed
    seen: float  # when a gateway last reported on it
    silent: bool = False  # a gateway did not, at the last reading
    served: float = -math.inf  # when it last had a ready replica
    starting: bool = False


class Sleep:
    def __init__(self, observed: Observed) -> None:
        self._observed = observed
        self._workloads: dict[str, Workload] = {}
        self._states: dict[str, _State] = {}

    def track(self, workloads: Iterable[Workload], now: float) -> None:
        """A new spec runs once, which shows that it works and how long it takes to start."""
        self._workloads = {each.name: each for each in workloads if _may_sleep(each)}
        before, self._states = self._states, {}
        stored = self._observed.resources.servings() if self._workloads else {}
        running = {each.workload for each in self._observed.ledger.live.values()}
        for name, workload in self._workloads.items():
            state, told = before.get(name), stored.get(name)
            # An earlier leader may have woken it, and ended before it could say so.
            if not state and told and told.asleep and name not in running:
                state = _State(told.revision or "", True, -math.inf, now)
            if not state or state.revision != workload.revision:
                state = _State(workload.revision, False, now, now)
            self._states[name] = state

    def is_asleep(self, name: str) -> bool:
        return name in self._states and self._states[name].asleep

    @property
    def any_asleep(self) -> bool:
        return any(each.asleep for each in self._states.values())

    def is_watched(self, name: str) -> bool | None:
        """Whether every gateway reports on it, if it is a workload that may sleep."""
        return not self._states[name].silent if name in self._states else None

    def observe_load(self, loads: Mapping[str, Sequence[float | None]], now: float) -> None:
        """Not every client goes through a gateway."""
        for name, state in self._states.items():
            if any(loads.get(name, ())):
                state.used = now

    def observe(self, reports: Sequence[GatewayReport], now: float) -> bool:
        """Takes a report for each gateway, even a silent one. Returns whether a plan is due."""
        replicas, changed = defaultdict[str, list[Borrower]](list), False
        for each in self._observed.ledger.live.values() if self._states else ():
            replicas[each.workload].append(each)
        for name, state in self._states.items():
            before = state.asleep, state.silent
            _update(state, self._workloads[name], replicas[name], reports, now)
            changed |= before != (state.asleep, state.silent)
        return changed


def _update(
    state: _State,
    workload: Workload,
    replicas: list[Borrower],
    reports: Sequence[GatewayReport],
    now: float,
) -> None:
    names = workload.served_names
    idle = [min(ages) for r in reports if (ages := [r.idle[n] for n in names if n in r.idle])]
    state.silent = not idle or len(idle) < len(reports)
    if idle:
        state.seen, state.used = now, max(state.used, now - min(idle))
    ready = any(each.ready for each in replicas)
    if ready:
        state.served = now
        if state.starting:  # whoever was told to come back gets the whole time to do so
            state.used = now
    scaling = workload.spec.autoscaling
    needed = now - state.used < ((scaling and scaling.sleep_after) or SLEEP_AFTER)
    # A start that is due may wait for a GPU, a window or a back-off, and clients are told of it.
    starting = not ready and (bool(replicas) or state.used > state.served)
    if state.asleep:
        state.asleep = not needed and now - state.seen < UNSEEN
    else:
        state.asleep = not (needed or starting or state.silent)
    state.starting = starting and not state.asleep  # a start for batch work does not wake it


def _may_sleep(workload: Workload) -> bool:
    scaling = workload.spec.autoscaling
    return bool(scaling and scaling.min_replicas == 0 and scaling.mode != "recommend")
