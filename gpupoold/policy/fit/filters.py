"""How many of a tenant's pods go on a node, with some of its borrowers gone."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Borrower, PodTerm, Resources, Shape
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.demand.kai import unused_reservations
from gpupoold.policy.selectors import admits, picks, ports_clash
from gpupoold.policy.state.ledger import Ledger, NodeInfo, Placement

HOSTNAME = "kubernetes.io/hostname"

Nodes = dict[str, NodeInfo]


def could_use(info: NodeInfo, shape: Shape, gone: Collection[Borrower] = ()) -> bool:
    """A quick test of room, labels and taints that leaves other pods' wishes out."""
    return _room_for(info.spare, shape, gone) > 0 and bool(info.node and admits(info.node, shape))


def spare_for(info: NodeInfo, members: PodSet) -> Resources:
    """KAI reserves a card some seconds before it binds the fraction that the card is for."""
    if members.shares_cards and (cards := unused_reservations(info.tenants.values())):
        return info.spare | {NVIDIA_GPU: info.spare.get(NVIDIA_GPU, 0) + cards}
    return info.spare


def obstacles(info: NodeInfo, members: PodSet) -> list[Borrower]:
    """The node's borrowers that must go, however much room there is."""
    if members.whole_node:
        return list(info.live.values())
    if not members.shape.anti_affinity or not info.node:
        return []
    terms = [t for t in members.shape.anti_affinity if t.topology_key in info.node.labels]
    return [b for b in info.live.values() if any(picks(term, b.shape) for term in terms)]


def attracts(pod: Shape, seeker: Shape) -> bool:
    """To kube-scheduler a pod counts for an affinity only if it meets every term of it."""
    return all(picks(term, pod) for term in seeker.affinity)


def _room_for(
    spare: Resources, shape: Shape, gone: Collection[Borrower], used: Iterable[PodSet] = ()
) -> int:
    count = 1 << 30
    for resource, amount in shape.requests.items():
        room = spare.get(resource, 0)
        for borrower in gone:
            room += borrower.shape.requests.get(resource, 0)
        for members in used:
            room -= members.shape.requests.get(resource, 0) * members.count
        if room < amount:
            return 0
        count = min(count, room // amount)
    return count


class Surroundings:
    """What the pods around a node say to one demand's members.

    It remembers what it has looked up, so it lasts only as long as the ledger does not change.
    """

    def __init__(self, ledger: Ledger, demand: Demand) -> None:
        self.ledger = ledger
        self.demand = demand
        self._domains: dict[str, dict[str, Nodes]] = {}
        self._closed: dict[Shape, dict[str, set[str]]] = {}
        self._company: dict[tuple[Shape, str, str | None], bool] = {}
        self._rivals: dict[tuple[PodTerm, str | None], set[str]] = {}

    def domains(self, key: str) -> dict[str, Nodes]:
        """The nodes that have each value of a label."""
        if key not in self._domains:
            domains = self._domains[key] = {}
            for info in self.ledger.nodes.values():
                if (value := label(info, key)) is not None:
                    domains.setdefault(value, {})[info.name] = info
        return self._domains[key]

    def domain(self, info: NodeInfo, key: str) -> Nodes:
        if key == HOSTNAME:  # by far the commonest, and it needs no index
            return {info.name: info}
        return self.domains(key)[label(info, key) or ""]

    def closed_to(self, shape: Shape) -> dict[str, set[str]]:
        """The domains that tenants' anti-affinity closes to the pod, by topology key."""
        if shape not in self._closed:
            closed = self._closed[shape] = {}
            for term, nodes in self.ledger.anti_affinity.items():
                if picks(term, shape):
                    _close(closed, term, (self.ledger.nodes[name] for name in nodes))
        return self._closed[shape]

    def repels(self, term: PodTerm, info: NodeInfo) -> bool:
        if (value := label(info, term.topology_key)) is None:
            return False
        if (term, value) not in self._rivals:
            rivals = self._rivals[term, value] = set()
            for other in self.domain(info, term.topology_key).values():
                if any(picks(term, pod) for pod in self.tenants(other)):
                    rivals.add("")
                    break
                if any(picks(term, borrower.shape) for borrower in other.live.values()):
                    rivals.add(other.name)
        # A borrower on another node of the domain is not drained for this one's sake.
        return not self._rivals[term, value] <= {info.name}

    def has_company(self, seeker: Shape, info: NodeInfo | None = None, key: str = "") -> bool:
        """Whether a tenant that its affinity asks for is in the node's domain, or else anywhere."""
        asked = seeker, key, label(info, key) if info else None
        if asked not in self._company:
            nodes = self.domain(info, key) if info else self.ledger.nodes
            # Replicas share one shape, which makes a look at the whole cluster affordable.
            pods = {id(pod): pod for each in nodes.values() for pod in _residents(each)}
            self._company[asked] = any(attracts(pod, seeker) for pod in pods.values())
        return self._company[asked]

    def tenants(self, info: NodeInfo) -> Iterator[Shape]:
        """Those that are on the node, and the others that are going to be."""
        yield from _residents(info)
        for key, reservation in info.reservations.items():
            if reservation.hard and key != self.demand.key:
                yield from (members.shape for members in reservation.members)


class Fit:
    """Answers for one kind of member of a demand, beside those of its members already `placed`.

    `escorted` says that the caller keeps it in one domain with the members that it seeks.
    """

    def __init__(
        self, around: Surroundings, members: PodSet, placed: Placement, *, escorted: bool
    ) -> None:
        self.members = members
        self._around = around
        self._shape = shape = members.shape
        self._placed = placed
        self._escorted = escorted
        self._welcome: dict[str, bool] = {}
        self._apart = {term.topology_key for term in shape.anti_affinity if picks(term, shape)}

    def slots(self, info: NodeInfo, gone: Collection[Borrower] = ()) -> int:
        used = self._placed.get(info.name, ())
        count = _room_for(spare_for(info, self.members), self._shape, gone, used)
        if not count or not self.welcome(info):
            return 0
        blocking = obstacles(info, self.members)
        return 0 if blocking and not {b.name for b in blocking} <= {b.name for b in gone} else count

    def cell(self, info: NodeInfo) -> str | None:
        """The part of the cluster, around this node, that takes only one of these pods."""
        for key in self._widest_first:
            if (value := label(info, key)) is not None:
                return f"{key}={value}"
        return info.name if self._shape.host_ports else None

    def welcome(self, info: NodeInfo) -> bool:
        """Whether everything but room and its own borrowers lets the pod on the node."""
        if info.name not in self._welcome:
            self._welcome[info.name] = self._is_welcome(info)
        return self._welcome[info.name]

    def _is_welcome(self, info: NodeInfo) -> bool:
        shape, around = self._shape, self._around
        if not info.node or not admits(info.node, shape):
            return False
        if shape.host_ports:
            own = (members.shape for members in self._placed.get(info.name, ()))
            others = (*around.tenants(info), *own)
            if any(ports_clash(shape.host_ports, other.host_ports) for other in others):
                return False
        return (
            not any(label(info, key) in values for key, values in self._closed)
            and not any(around.repels(term, info) for term in shape.anti_affinity)
            and all(self._accompanied(info, term.topology_key) for term in shape.affinity)
        )

    def _accompanied(self, info: NodeInfo, key: str) -> bool:
        return label(info, key) is not None and (
            self._escorted or self._around.has_company(self._shape, info, key)
        )

    @cached_property
    def _widest_first(self) -> list[str]:
        wide = sorted(self._apart - {HOSTNAME}, key=lambda k: (len(self._around.domains(k)), k))
        return wide + [HOSTNAME] * (HOSTNAME in self._apart)

    @cached_property
    def _closed(self) -> list[tuple[str, set[str]]]:
        """Tenants close domains to it, and so do its fellow members, by their terms or its own."""
        closed: dict[str, set[str]] = {}
        for name, placed in self._placed.items():
            for other in (members.shape for members in placed):
                theirs = (term for term in other.anti_affinity if picks(term, self._shape))
                ours = (term for term in self._shape.anti_affinity if picks(term, other))
                for term in (*theirs, *ours):
                    _close(closed, term, [self._around.ledger.nodes[name]])
        return [*self._around.closed_to(self._shape).items(), *closed.items()]


def label(info: NodeInfo, key: str) -> str | None:
    return info.node.labels.get(key) if info.node else None


def _close(closed: dict[str, set[str]], term: PodTerm, nodes: Iterable[NodeInfo]) -> None:
    values = (label(info, term.topology_key) for info in nodes)
    closed.setdefault(term.topology_key, set()).update(v for v in values if v is not None)


def _residents(info: NodeInfo) -> Iterator[Shape]:
    return (tenant.shape for tenant in info.tenants.values() if not tenant.terminating)


def still_fits(ledger: Ledger, demand: Demand, info: NodeInfo) -> bool:
    """Whether the room that a demand has claimed on a node will be there for it."""
    reservation = info.reservations[demand.key]
    around = Surroundings(ledger, demand)
    for members in reservation.members:
        shape = members.shape
        # A gang is placed afresh whenever a member binds, so only a lone pod has to look for
        # company that has turned up elsewhere.
        escorted = (
            bool(shape.affinity)
            and any(attracts(each.shape, shape) for each in demand.pod_sets)
            and (sum(each.count for each in demand.pod_sets) > 1 or not around.has_company(shape))
        )
        if not Fit(around, members, {}, escorted=escorted).welcome(info) or obstacles(
            info, members
        ):
            return False
        need = 0 if reservation.hard else members.count  # a firm claim is already out of `spare`
        spare = spare_for(info, members)
        if any(spare.get(name, 0) < amount * need for name, amount in shape.requests.items()):
            return False
    return True
