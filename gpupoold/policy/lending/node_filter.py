"""The nodes that a borrower's template rules out. Only new borrowers are held to it."""

from collections.abc import Callable

from gpupoold.api.records import Shape, Tenant
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.resources.pod_template.resources import is_device
from gpupoold.api.start import Size, Workload
from gpupoold.borrower.template import template_of
from gpupoold.policy.fit.framework import CycleState
from gpupoold.policy.fit.node_affinity import NodeAffinity
from gpupoold.policy.fit.volume_binding import VolumeBinding
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode

_Sized = tuple[PoolInventory, list[PoolNode], Size]


class NodeFilter:
    """It holds for one plan."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cycle = CycleState(ledger, Demand("", "", "", ()))
        self._volumes: dict[tuple[str, str, str], tuple[VolumeBinding, str]] = {}

    def objection(
        self, workload: Workload, pool: PoolInventory, node: PoolNode, size: Size
    ) -> Cause | None:
        """Why a pod of that size cannot run on the node, however many borrowers leave it."""
        if not (workload.spec.pod_template or pool.spec.pod_template):
            return None
        shape = size.shape
        if not NodeAffinity.quick_count(node.info, shape, ()):
            return Why.TEMPLATE_AFFINITY()
        for name in _devices(shape, node):
            if node.record.allocatable.get(name, 0) < shape.requests[name]:
                return Why.TEMPLATE_DEVICE(shape.requests[name], name)
        volumes, claims = self._volumes_of(workload, pool)
        if volumes.count(node.info, ()):
            return None
        waits = volumes.why(node.info).why is Why.CLAIM_UNBOUND
        return (Why.TEMPLATE_CLAIM_UNBOUND if waits else Why.TEMPLATE_VOLUME)(claims)

    def narrow(
        self, workload: Workload, sized: list[_Sized], free: Callable[[PoolNode], int]
    ) -> list[_Sized] | Cause:
        """Those of the nodes with free GPUs that the template allows, or why there are none."""
        allowed, causes = [], []
        for pool, nodes, size in sized:
            found = [
                (node, self.objection(workload, pool, node, size) or _device_in_use(node, size))
                for node in nodes
                if free(node) > 0
            ]
            causes += [cause for _, cause in found if cause]
            if kept := [node for node, cause in found if not cause]:
                allowed.append((pool, kept, size))
        # A node that fails a later test is the nearer miss.
        return allowed or min(causes, key=lambda each: each.why is Why.TEMPLATE_AFFINITY)

    def _volumes_of(self, workload: Workload, pool: PoolInventory) -> tuple[VolumeBinding, str]:
        if (key := (workload.name, workload.revision, pool.name)) not in self._volumes:
            volumes = template_of(workload, pool.record).get("spec", {}).get("volumes", ())
            sources = filter(None, (each.get("persistentVolumeClaim") for each in volumes))
            names = sorted({each["claimName"] for each in sources})
            claims = tuple(f"{pool.record.namespace}/{name}" for name in names)
            pod = self._ledger.storage.resolved(Tenant("", "", Shape({}), claims=claims))
            binding = VolumeBinding(self._cycle, PodSet(pod.shape), {}, False)
            self._volumes[key] = binding, " and ".join(names)
        return self._volumes[key]


def _devices(shape: Shape, node: PoolNode) -> list[str]:
    return [
        name for name in shape.requests if is_device(name) and name not in ("pods", node.resource)
    ]


def _device_in_use(node: PoolNode, size: Size) -> Cause | None:
    for name in _devices(size.shape, node):
        if node.lendable(name, after_drains=False) < (needed := size.shape.requests[name]):
            return Why.TEMPLATE_DEVICE(needed, name)
    return None
