"""Decides how many replicas a workload's batch work could use. They get only free GPUs."""

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from gpupoold.api.gateway_report import GatewayReport
from gpupoold.api.start import Workload
from gpupoold.policy.lending.autoscale import STABILITY, Load
from gpupoold.policy.lending.sleep import SLEEP_AFTER

REQUESTS_FOR_A_REPLICA = 256  # about what one runs at once; fewer are not worth a start


@attrs.define
class _Backlog:
    replicas: int = 0
    since: float = -math.inf  # when the backlog last called for that many
    # The gateways' count of interactive requests, while the engines may have batch work too.
    load: Load | None = None


class Backlogs:
    def __init__(self) -> None:
        self._backlogs: dict[str, _Backlog] = {}  # of each workload that has ever had one
        self._all_answered = -math.inf

    def __contains__(self, name: object) -> bool:
        return name in self._backlogs and self._backlogs[str(name)].replicas > 0

    def replicas(self, workload: Workload) -> int:
        backlog, scaling = self._backlogs.get(workload.name), workload.spec.autoscaling
        return min(backlog.replicas, workload.replicas) if backlog and scaling else 0

    def observe(
        self, workloads: Iterable[Workload], answers: Sequence[GatewayReport | None], now: float
    ) -> bool:
        """None stands for a gateway that did not answer. Returns whether a plan is due."""
        reports, before = [each for each in answers if each is not None], self._replicas()
        if not (silent := len(reports) < len(answers)):
            self._all_answered = now
        known, self._backlogs = self._backlogs, {}
        for workload in workloads:
            # Every gateway is told of the whole backlog, and has a part of the open requests.
            names, scaling = workload.served_names, workload.spec.autoscaling
            left = sum(max([0, *(each.backlog.get(n, 0) for each in reports)]) for n in names)
            if not (scaling and (left or workload.name in known)):
                continue
            backlog = self._backlogs[workload.name] = known.get(workload.name, _Backlog())
            interactive = sum(each.in_flight.get(name, 0) for each in reports for name in names)
            # A silent gateway may have batch work, which must not pass for interactive load.
            unsure = silent and (backlog.replicas or now - self._all_answered < STABILITY)
            backlog.load = [interactive, *[None] * silent] if left or unsure else None
            wanted = math.ceil(min(left / REQUESTS_FOR_A_REPLICA, workload.replicas))
            kept_for = scaling.sleep_after or SLEEP_AFTER
            if wanted >= backlog.replicas or now - backlog.since >= kept_for:
                backlog.replicas, backlog.since = wanted, now
        return before != self._replicas()

    def without_batch_work(self, loads: Mapping[str, Load]) -> dict[str, Load]:
        """An engine's gauges count both kinds of request. Only gateways can tell them apart."""
        return {**loads, **{name: each.load for name, each in self._backlogs.items() if each.load}}

    def _replicas(self) -> dict[str, int]:
        return {name: each.replicas for name, each in self._backlogs.items() if each.replicas}
