"""What gpupoold remembers of nodes and pods. A cluster has 150,000 of them: keep them small."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from gpupoold.api.records.origins import Origin

# Amounts by resource name: millicores for `cpu`, whole units for the rest. A pod takes one `pods`.
Resources = Mapping[str, int]
Labels = Mapping[str, str]

MOST_SHARES = 24  # of a card. MPS takes 48 clients, and an engine can be two.
RESIZABLE = ("cpu", "memory")  # what a running pod may ask for more or less of


@attrs.frozen
class Taint:
    key: str
    effect: str
    value: str = ""


@attrs.frozen
class Toleration:
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


@attrs.frozen
class Requirement:
    """One expression of a node or label selector. `metadata.name` is a node's name."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


Selector = tuple[Requirement, ...]  # all must hold
NodeTerms = tuple[Selector, ...]  # any one must hold, if there are any


@attrs.frozen
class PodTerm:
    """A required pod affinity or anti-affinity term."""

    selector: Selector | None  # None matches no pod
    topology_key: str
    namespaces: tuple[str, ...] | None  # None: any
    namespace_selector: Selector | None = None  # those that it looks in besides


@attrs.frozen
class Spread:
    """A topology spread constraint with `whenUnsatisfiable: DoNotSchedule`."""

    selector: Selector  # an empty one counts no pod
    topology_key: str
    max_skew: int = 1
    min_domains: int = 1
    honors_affinity: bool = True  # only nodes that the pod selects count
    honors_taints: bool = False


@attrs.frozen
class VolumeRequest:
    """What a claim asks for, while the scheduler has yet to choose its volume."""

    storage_class: str
    size: int
    access_modes: frozenset[str] = frozenset()
    mode: str = "Filesystem"
    selector: Selector = ()
    shared: bool = False  # other waiting pods have the same claim, and one volume serves them all


@attrs.frozen
class Volumes:
    """What a pod's claims ask of its node."""

    affinity: tuple[NodeTerms, ...] = ()  # of the volumes that it has; all must hold
    requests: tuple[VolumeRequest, ...] = ()  # the smallest first
    unbound: bool = False  # a claim is missing, or must be bound before any node is chosen


@attrs.frozen
class HostPort:
    port: int
    protocol: str = "TCP"
    ip: str = ""  # empty: every address


class ClaimRef(NamedTuple):
    """A ResourceClaim that a pod names, or the template from which it gets one of its own."""

    name: str  # NAMESPACE/NAME
    is_template: bool


def _items(mapping: Mapping[str, object]) -> frozenset[tuple[str, object]]:
    return frozenset(mapping.items())


@attrs.frozen(cache_hash=True)
class Shape:
    """What a pod needs from a node. Replicas of one template have equal shapes."""

    requests: Resources = attrs.field(eq=_items)
    namespace: str = ""
    labels: Labels = attrs.field(factory=dict, eq=_items)
    host_ports: tuple[HostPort, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    # The rest matters only until the pod is bound, and is left empty from then on.
    affinity: tuple[PodTerm, ...] = ()
    node_selector: Selector = ()
    node_affinity: NodeTerms = ()
    tolerations: tuple[Toleration, ...] = ()
    spread: tuple[Spread, ...] = ()
    volumes: Volumes | None = None  # the core fills this in from a tenant's `claims`
    claims: tuple[ClaimRef, ...] = ()


@attrs.frozen
class Namespace:
    name: str
    labels: Labels


@attrs.frozen
class RuntimeClass:
    """What the API server adds to a pod that names it."""

    name: str
    overhead: Resources
    node_selector: Labels


@attrs.frozen(cache_hash=True)
class DeviceCard:
    """What a DRA driver says of a card, or of a part of one."""

    vendor: str
    product: str
    memory: int  # bytes, or 0 if it does not say
    capability: tuple[int, int] | None
    driver: int | None  # the major version of NVIDIA's
    partition: str  # AMD's mode, such as cpx_nps4
    selector: str  # in CEL, for just such devices


@attrs.frozen
class Node:
    name: str
    allocatable: Resources
    labels: Labels = attrs.field(factory=dict)
    annotations: Labels = attrs.field(factory=dict)  # only those that a decision reads
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False
    deleting: bool = False
    pressure: str = ""  # the type of a pressure condition that holds
    # The core adds these, and their counts in `allocatable`, for each DeviceClass that is lent.
    cards: Mapping[str, DeviceCard] = attrs.field(factory=dict)


@attrs.frozen
class Waiting:
    """How an unbound tenant is being scheduled."""

    scheduler: str = "default-scheduler"
    preempts: bool = True
    gated: bool = False
    verdict: str = ""  # the reason of PodScheduled=False
    nominated: str = ""
    owner: str = ""  # UID of its controller
    over_quota: bool = False  # by the message of that verdict
    origin: Origin = attrs.Factory(Origin)


@attrs.frozen
class Tenant:
    """A pod of anyone else's that holds room or waits for it."""

    uid: str
    name: str
    shape: Shape
    node: str = ""
    terminating: bool = False
    waiting: Waiting | None = None  # set until it is bound
    annotations: Labels = attrs.field(factory=dict)  # only those that a decision reads
    # NAMESPACE/NAME of its ResourceClaims, in order. One that is yet to be made is empty.
    device_claims: tuple[str, ...] = ()
    priority: int = 0
    group: str = ""  # the gang that its spec names: NAME, or WORKLOAD/GROUP/REPLICA in 1.35
    growing: bool = False  # the kubelet has put off a resize for lack of room
    ignored: str = ""  # the fields and annotations that could not be read, and why
    claims: tuple[str, ...] = ()  # NAMESPACE/NAME of its PersistentVolumeClaims, until it is bound
    unadmitted: bool = False  # it came with `spec.nodeName`, and the kubelet has not seen it yet
    ranks_as_borrower: bool = False  # it took one of gpupoold's PriorityClasses, as any pod can


@attrs.frozen
class Refused:
    """A tenant that its node's kubelet has failed for lack of room."""

    uid: str
    name: str = ""  # NAMESPACE/NAME


@attrs.frozen
class Unreadable:
    """Stands for an object of any kind that could not be read."""

    uid: str
    kind: str
    namespace: str
    name: str
    cause: str
    node: str = ""  # on which a pod holds room


@attrs.frozen
class EngineTraits:
    """How to deal with a borrower's engine. The defaults are for a borrower that does not say."""

    continues: bool = True
    health_path: str = "/health"
    load_gauges: tuple[str, ...] = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    takes_priority: bool = False  # it orders requests by a priority that the gateway sets
    card_tflops: float = 0  # that it may use of each of its cards, or 0 if that is not known
    tokenizer: str = ""  # equal where the model and its token ids are the same; empty if unknown


@attrs.frozen
class Share:
    """What a replica is packed by, on a card that it shares. The defaults take all of it."""

    claim: str  # the ResourceClaim of all the card's pods; empty until a card is chosen
    isolation: str = ""
    vram: int = 1  # MiB, with the engine's overhead
    card_vram: int = 1
    compute: int = 100  # percent

    @property
    def amounts(self) -> Resources:
        """By names that no other card and no resource of a node has."""
        held = {"vram": self.vram, "compute": self.compute, "pods": 1}
        return {f"{self.claim} {name}": amount for name, amount in held.items()}

    @property
    def per_card(self) -> int:
        by_compute = 100 // self.compute if self.compute else MOST_SHARES
        return max(1, min(self.card_vram // self.vram, by_compute, MOST_SHARES))

    @property
    def fraction(self) -> float:
        """In steps whose sums are exact, so that equal shares compare as equal."""
        return math.ceil(4096 / self.per_card) / 4096


@attrs.frozen
class Borrower:
    name: str
    uid: str  # empty until the watch has shown the pod
    pool: str
    pool_uid: str
    workload: str
    model: str  # where the weights come from
    revision: str
    priority: int
    node: str  # where it runs, or is pinned to
    resource: str
    shape: Shape
    created: float  # Unix time
    grace: int
    asked_grace: int = attrs.Factory(lambda self: self.grace, takes_self=True)
    closes_at: float | None = None  # Unix time
    # Each name that clients ask for, and the engine's for it.
    served_names: Mapping[str, str] = attrs.field(eq=_items)
    movable: bool = False  # it may be replaced so that its workload spans two nodes
    warms: tuple[str, ...] = ()  # keys for what it leaves on its node, its image's first
    prefetches: str = ""  # the workload that it prepares its node for, if it is no replica
    bound: bool = False
    address: str = ""  # HOST:PORT of the engine, once the pod has an IP
    traits: EngineTraits = EngineTraits()
    ready: bool = False
    ready_since: float | None = None  # Unix time
    failed: bool = False  # it has ended, or keeps crashing
    succeeded: bool = False  # it has ended, and with no error
    error: str = ""  # the kubelet's or the engine's last error
    unschedulable: bool = False
    scheduler: str = "default-scheduler"
    gates: str = ""  # the names of its scheduling gates
    preempted: bool = False  # the scheduler marked it as a victim
    deleting: bool = False
    share: Share | None = None
    # A plan reads these several times for every borrower.
    gpus: int = attrs.field(init=False)  # a shared card included, so add them up with `gpus_of`
    claim: str = attrs.field(init=False)  # its own name, unless it shares a card

    @served_names.default
    def _served_names(self) -> Mapping[str, str]:
        return {self.model: self.model} if self.model else {}

    @gpus.default
    def _gpus(self) -> int:
        return self.shape.requests.get(self.resource, 0)

    @claim.default
    def _claim(self) -> str:
        return self.share.claim if self.share else self.name

    @property
    def fraction(self) -> float:
        """The GPUs that count against its workload's fair share."""
        return self.share.fraction if self.share else self.gpus


def gpus_of(borrowers: Iterable[Borrower]) -> int:
    """A card that several of them share counts once."""
    return sum({each.claim: each.gpus for each in borrowers}.values())
