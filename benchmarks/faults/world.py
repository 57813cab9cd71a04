"""The cluster at one revision of etcd, the arithmetic of its GPUs, and where its tenants fit.

This is deliberately a second implementation: it shares nothing with the operator's ledger or its
filters, and knows only the constraints that this benchmark's tenants have.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import attrs

from benchmarks.faults.layout import ZONE

BRAKE = "the brake is on"

Space = Callable[[str], int]  # the GPUs that may be counted on, by node


@attrs.frozen
class Node:
    gpus: int
    labels: Mapping[str, str] = attrs.Factory(dict)
    flapping: bool = False  # it is not ready, or tainted so, and never for long


@attrs.frozen
class Pod:
    """A pod, or the `count` like pods of a job. Every name is used once in a run."""

    name: str
    gpus: int = 1
    node: str = ""  # where it is bound; if it named the node itself, only once it runs
    pin: str = ""  # the only node that it may use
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
    has_claim: bool = False  # its spec names one
    # A borrower's
    pool: str = ""
    pool_uid: str = ""
    workload: str = ""
    seed: str = ""  # the one argument that the owner edits
    # A tenant's
    job: str = ""
    count: int = 1
    scheduler: str = ""
    names_node: bool = False  # in its spec, so that only the kubelet judges it
    queued: bool = False  # it is a job that Kueue has not admitted, and has no pods
    shares: str = ""  # a label that must be the same on the nodes of all its pods
    volume: str = ""
    app: str = ""
    spreads: bool = False  # over the zones with the pods of its app, by a skew of at most 1
    hopeless: bool = False  # it asks for what no node has, or for quota that its queue lacks
    unreadable: bool = False  # by the operator, which must then leave its node alone

    @property
    def place(self) -> str:
        return self.node or self.pin


@attrs.frozen
class Pool:
    uid: str
    cap: float = math.inf
    closed: str = ""  # why it may lend nothing


@attrs.frozen
class Workload:
    replicas: int
    gpus: int = 1
    priority: int = 0
    seed: str = ""


@attrs.frozen
class World:
    revision: int = 0
    nodes: Mapping[str, Node] = attrs.Factory(dict)
    pods: Mapping[str, Pod] = attrs.Factory(dict)
    jobs: Mapping[str, Pod] = attrs.Factory(dict)  # ReplicaSets, and queued Workloads
    volumes: Mapping[str, tuple[str, str]] = attrs.Factory(dict)  # the node label that each needs
    pools: Mapping[str, Pool] = attrs.Factory(dict)
    workloads: Mapping[str, Workload] = attrs.Factory(dict)
    claims: Mapping[str, str] = attrs.Factory(dict)  # in our namespace, each with its pod
    leader: str = ""  # the identity in the Lease

    def borrowers(self, **fields: str) -> list[Pod]:
        """All that hold GPUs, draining or not, as in `borrowers(pool="a")`."""
        found = [pod for pod in self.pods.values() if pod.pool and not pod.ended]
        for field, value in fields.items():
            found = [pod for pod in found if getattr(pod, field) == value]
        return found

    def staying(self, **fields: str) -> list[Pod]:
        return [pod for pod in self.borrowers(**fields) if not pod.deleting]

    @cached_property
    def tenants(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if not (pod.pool or pod.deleting)]

    @cached_property
    def waiting(self) -> list[Pod]:
        """Single pods, and what each job still lacks, which it needs all at once."""
        waiting = [pod for pod in self.tenants if not pod.node and pod.job not in self.jobs]
        for job in self.jobs.values():
            members = [pod for pod in self.tenants if pod.job == job.name]
            if (count := job.count - sum(bool(pod.node) for pod in members)) > 0:
                refused = any(each.unschedulable for each in (job, *members))
                waiting.append(attrs.evolve(job, count=count, unschedulable=refused))
        return waiting

    def free(self, node: str) -> int:
        """The GPUs that a scheduler sees as free."""
        bound = (pod for pod in self.pods.values() if pod.node == node)
        return self._gpus(node) - total(pod for pod in bound if not pod.ended)

    def idle(self, node: str) -> int:
        """The GPUs that would be free with every borrower gone."""
        return self._gpus(node) - total(pod for pod in self.tenants if pod.node == node)

    def room(self, node: str) -> int:
        """The GPUs that are free, or being released."""
        return self.idle(node) - total(self.staying(place=node))

    def _gpus(self, node: str) -> int:
        return self.nodes[node].gpus if node in self.nodes else 0

    def domains(self, tenant: Pod) -> list[list[str]]:
        """The nodes that its constraints allow, in groups of which it can use only one."""
        domains = defaultdict(list)
        for name, node in self.nodes.items():
            if tenant.pin in ("", name) and self._allows(tenant, node):
                domains[node.labels.get(tenant.shares)].append(name)
        return list(domains.values())

    def _allows(self, tenant: Pod, node: Node) -> bool:
        if tenant.volume and self.volumes.get(tenant.volume) not in node.labels.items():
            return False
        if tenant.spreads:
            zones = {name: each.labels[ZONE] for name, each in self.nodes.items()}
            peers = Counter(zones.get(pod.place) for pod in self.tenants if pod.app == tenant.app)
            return peers[node.labels[ZONE]] == min(peers[zone] for zone in zones.values())
        return not tenant.hopeless

    def slots(self, tenant: Pod, node: str, space: Space) -> int:
        """How many of its pods fit there."""
        gpus = space(node)
        if tenant.queued:  # Kueue counts the pods that it has admitted, even before they are bound
            gpus -= total(p for p in self.waiting if p.job not in ("", p.name) and p.pin == node)
        return max(gpus, 0) // tenant.gpus if tenant.gpus else tenant.count

    def fits(self, tenant: Pod, space: Space) -> list[str]:
        """The nodes that it could use, if there is a place for all of its pods."""
        usable = []
        for domain in self.domains(tenant):
            slots = Counter({node: self.slots(tenant, node, space) for node in domain})
            if slots.total() >= tenant.count:
                usable += +slots
        return usable

    def homes(self, tenant: Pod) -> list[str]:
        """Where it would run without lending."""
        return self.fits(tenant, self.idle)

    def contested(self, node: str, but: str = "") -> int:
        """The most GPUs that waiting tenants may be counting on there."""
        return sum(
            tenant.gpus * tenant.count
            for tenant in self.waiting
            if tenant.name != but and (node == tenant.nominated or node in self.homes(tenant))
        )

    def pool_of(self, borrower: Pod) -> Pool | None:
        pool = self.pools.get(borrower.pool)
        return pool if pool and pool.uid == borrower.pool_uid else None

    def ban(self, borrower: Pod) -> str:
        """Why its pool may not have it at all."""
        return pool.closed if (pool := self.pool_of(borrower)) else "its pool is gone"

    def without(self, names: set[str]) -> "World":
        return attrs.evolve(self, pods={n: pod for n, pod in self.pods.items() if n not in names})


def total(pods: Iterable[Pod]) -> int:
    return sum(pod.gpus for pod in pods)
