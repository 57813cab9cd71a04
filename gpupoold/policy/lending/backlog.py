"""Decides how many replicas a workload's batch work could use. They get only free GPUs."""

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from gpupoold.api.gateway_report import GatewayReport
from gpupoold.api.start import Workload
from gpupoold.policy.lending.autoscale import Load
from gpupoold.policy.lending.sleep import SLEEP_AFTER

REQUESTS_FOR_A_REPLICA = 256  # about what one runs at once; fewer are not worth a start


@attrs.define
class _Backlog:
    replicas: int = 0
    since: float = -math.inf  # when the backlog last called for that many
    present: bool = True
    interactive: float | None = None  # open requests, if a gateway has answered


class Backlogs:
    def __init__(self) -> None:
        self._backlogs: dict[str, _Backlog] = {}  # by workload

    def __contains__(self, name: object) -> bool:
        return name in self._backlogs

    def replicas(self, workload: Workload) -> int:
        backlog, scaling = self._backlogs.get(workload.name), workload.spec.autoscaling
        return min(backlog.replicas, workload.replicas) if backlog and scaling else 0

    def observe(
        self, workloads: Iterable[Workload], reports: Sequence[GatewayReport], now: float
    ) -> bool:
        """Takes the reports of the gateways that answered. Returns whether a plan is due."""
        if not reports:  # the work may go on, and must not pass for interactive load
            for each in self._backlogs.values():
                each.interactive = None
            return False
        before = {name: each.replicas for name, each in self._backlogs.items()}
        known, self._backlogs = self._backlogs, {}
        for workload in workloads:
            if not (scaling := workload.spec.autoscaling):
                continue
            # Every gateway is told of the whole backlog, and has a part of the open requests.
            names, backlog = workload.served_names, known.get(workload.name, _Backlog())
            left = sum(max(each.backlog.get(name, 0) for each in reports) for name in names)
            backlog.present = left > 0
            backlog.interactive = sum(r.in_flight.get(name, 0) for r in reports for name in names)
            wanted = math.ceil(min(left / REQUESTS_FOR_A_REPLICA, workload.replicas))
            kept_for = scaling.sleep_after or SLEEP_AFTER
            if wanted >= backlog.replicas or now - backlog.since >= kept_for:
                backlog.replicas, backlog.since = wanted, now
            if backlog.replicas:
                self._backlogs[workload.name] = backlog
        return before != {name: each.replicas for name, each in self._backlogs.items()}

    def without_batch_work(self, loads: Mapping[str, Load]) -> dict[str, Load]:
        """An engine's gauges count both kinds of request. Only gateways can tell them apart."""
        counted = {n: [each.interactive] for n, each in self._backlogs.items() if each.present}
        return {**loads, **counted}
