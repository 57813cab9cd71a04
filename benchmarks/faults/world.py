"""The cluster at one revision of etcd, and the arithmetic of its GPUs.

This is deliberately a second implementation: it shares nothing with the operator's ledger.
"""

import math
from collections.abc import Mapping

import attrs

BRAKE = "the brake is on"


@attrs.frozen
class Pod:
    """Every name is used once in a run."""

    name: str
    gpus: int = 1
    node: str = ""  # where it is bound
    pin: str = ""  # the only node that it may use
    pool: str = ""  # the UID of its owner, if it is a borrower
    created: float = 0  # Unix time, rounded down
    grace: int = 0
    priority: int = 0
    preempts: bool = False
    nominated: str = ""
    unschedulable: bool = False
    preempted: bool = False
    ready: bool = False
    deleting: bool = False
    ended: bool = False

    @property
    def place(self) -> str:
        return self.node or self.pin


@attrs.frozen
class Pool:
    uid: str
    cap: float = math.inf
    closed: str = ""  # why it may lend nothing


@attrs.frozen
class World:
    revision: int = 0
    nodes: Mapping[str, int] = attrs.Factory(dict)  # with their GPUs
    pods: Mapping[str, Pod] = attrs.Factory(dict)
    pool: Pool | None = None
    wanted: bool = True  # whether the workload exists
    leader: str = ""  # the identity in the Lease

    def borrowers(self) -> list[Pod]:
        """All that hold GPUs, draining or not."""
        return [pod for pod in self.pods.values() if pod.pool and not pod.ended]

    def staying(self) -> list[Pod]:
        return [pod for pod in self.borrowers() if not pod.deleting]

    def waiting(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if not (pod.pool or pod.node or pod.deleting)]

    def idle(self, node: str) -> int:
        """The GPUs that would be free with every borrower gone."""
        tenants = (p for p in self.pods.values() if not (p.pool or p.deleting or p.ended))
        return self.nodes.get(node, 0) - sum(pod.gpus for pod in tenants if pod.node == node)

    def room(self, node: str) -> int:
        """The GPUs that are free, or being released."""
        return self.idle(node) - sum(pod.gpus for pod in self.staying() if pod.place == node)

    def homes(self, tenant: Pod) -> list[str]:
        """Where it would fit with every borrower gone."""
        return [n for n in self.nodes if tenant.pin in ("", n) and self.idle(n) >= tenant.gpus]

    def contested(self, node: str, but: str = "") -> int:
        """The most GPUs that waiting tenants may be counting on there."""
        return sum(
            tenant.gpus
            for tenant in self.waiting()
            if tenant.name != but and (node == tenant.nominated or node in self.homes(tenant))
        )

    def ban(self, borrower: Pod) -> str:
        """Why its pool may not have it at all."""
        if not self.pool or self.pool.uid != borrower.pool:
            return "its pool is gone"
        return self.pool.closed

    def without(self, names: set[str]) -> "World":
        return attrs.evolve(self, pods={n: pod for n, pod in self.pods.items() if n not in names})
