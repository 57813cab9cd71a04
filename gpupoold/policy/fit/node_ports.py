"""The pods' host ports must be free. Borrowers have none."""

from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.framework import CycleState, Filter, Gone
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo


class NodePorts(Filter):
    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        return bool(pod_set.shape.host_ports)

    def count(self, info: NodeInfo, gone: Gone) -> int:
        pods = *self.cycle.tenants(info), *(each.shape for each in self.placed.get(info.name, ()))
        return not any(
            (a.port, a.protocol) == (b.port, b.protocol) and (a.ip == b.ip or not a.ip or not b.ip)
            for pod in pods
            for a in pod.host_ports
            for b in self.pod_set.shape.host_ports
        )

    def why(self, info: NodeInfo) -> Cause:
        return Why.PORT_TAKEN()

    def exclusive_domain(self, info: NodeInfo) -> str | None:
        return info.name
