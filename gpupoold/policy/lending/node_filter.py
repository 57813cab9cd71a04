"""The nodes that a borrower's template rules out. Only new borrowers are held to it."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from gpupoold.api.records import Shape, Tenant
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.resources.pod_template.resources import is_device
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Size, Workload
from gpupoold.borrower.template import template_of
from gpupoold.policy.fit.framework import CycleState
from gpupoold.policy.fit.node_affinity import NodeAffinity
from gpupoold.policy.fit.volume_binding import VolumeBinding
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.pool_inventory import PoolInventory, PoolNode

_Sized = tuple[PoolInventory, list[PoolNode], Size]


class Needs(NamedTuple):
    """What a template asks of a node. Many workloads have the same, from their pool."""

    shape: Shape  # only its devices, its node selector and affinity, and its volumes
    claims: str  # their names


class NodeFilter:
    """It holds until the ledger changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._storage = ledger.storage
        self._cycle = CycleState(ledger, Demand("", "", "", ()))
        self._needs: dict[tuple[str, str, str], Needs | None] = {}

    def objection(
        self, workload: Workload, pool: PoolInventory, node: PoolNode, size: Size
    ) -> Cause | None:
        """Why the replica cannot run on the node, however many borrowers leave it."""
        needs = self.needs(workload, pool.record, size)
        return self.unmet(needs, node) if needs else None

    def narrow(
        self, workload: Workload, sized: list[_Sized], free: Callable[[PoolNode], int]
    ) -> list[_Sized] | Cause:
        """Those of the nodes with free GPUs that could take the replica, or why there are none."""
        allowed, causes = [], set[Cause]()
        for pool, nodes, size in sized:
            if needs := self.needs(workload, pool.record, size):
                idle = (node for node in nodes if free(node) > 0)
                found = [(n, self.unmet(needs, n) or _device_in_use(needs, n)) for n in idle]
                nodes = [node for node, cause in found if not cause]
                causes.update(cause for _, cause in found if cause)
            if nodes:
                allowed.append((pool, nodes, size))
        # A node that the affinity lets through is the nearer miss.
        return allowed or min(causes, key=lambda c: (c.why is Why.TEMPLATE_AFFINITY, str(c)))

    def needs(self, workload: Workload, pool: GPUPool, size: Size) -> Needs | None:
        if (key := (workload.name, workload.revision, pool.name)) not in self._needs:
            self._needs[key] = self._read(workload, pool, size.shape)
        return self._needs[key]

    def unmet(self, needs: Needs, node: PoolNode) -> Cause | None:
        shape = needs.shape
        if not NodeAffinity.quick_count(node.info, shape, ()):
            return Why.TEMPLATE_AFFINITY()
        for name, amount in shape.requests.items():
            if node.record.allocatable.get(name, 0) < amount:
                return Why.TEMPLATE_DEVICE(amount, name)
        if not shape.volumes:
            return None
        if shape.volumes.unbound:
            return Why.TEMPLATE_CLAIM_UNBOUND(needs.claims)
        cycle = self._cycle
        volumes = cycle.cached(shape, lambda: VolumeBinding(cycle, PodSet(shape), {}, False))
        return None if volumes.count(node.info, ()) else Why.TEMPLATE_VOLUME(needs.claims)

    def _read(self, workload: Workload, pool: GPUPool, shape: Shape) -> Needs | None:
        volumes = template_of(workload, pool).get("spec", {}).get("volumes", ())
        sources = filter(None, (each.get("persistentVolumeClaim") for each in volumes))
        names = sorted({each["claimName"] for each in sources})
        usual = "pods", pool.spec.resource
        devices = {r: n for r, n in shape.requests.items() if is_device(r) and r not in usual}
        shape = attrs.evolve(shape, requests=devices, namespace="", labels={}, tolerations=())
        claims = tuple(f"{pool.namespace}/{name}" for name in names)
        shape = self._storage.resolved(Tenant("", "", shape, claims=claims)).shape
        return None if shape == Shape({}) else Needs(shape, " and ".join(names))


def _device_in_use(needs: Needs, node: PoolNode) -> Cause | None:
    for name, amount in needs.shape.requests.items():
        if node.lendable(name, after_drains=False) < amount:
            return Why.TEMPLATE_DEVICE(amount, name)
    return None
