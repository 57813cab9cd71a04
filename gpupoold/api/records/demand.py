"""A waiting tenant's need for room, in one form for every scheduler."""

import attrs

from gpupoold.api.records import Resources, Shape

MAX_POD_SETS = 32  # of one demand: a search's time grows with their square


@attrs.frozen
class TopologyRequest:
    """Pod sets with equal requests must be on nodes that have one value of the label `key`."""

    key: str
    group: str = ""
    node: str = ""  # where one of their pods already is


@attrs.frozen
class PodSet:
    """Pods of one shape."""

    shape: Shape
    count: int = 1
    whole_node: bool = False  # they can use a node only once no borrower is on it
    shares_cards: bool = False  # with other fractions, under KAI
    topology: TopologyRequest | None = None
    preempts: frozenset[str] = frozenset()  # Workloads that Kueue may evict, as NAMESPACE/NAME


@attrs.frozen
class Quota:
    """What a demand asks of a limit that other waiting demands draw on too."""

    name: str  # for people, and the same for all of them, such as "nvidia.com/gpu in Queue team"
    asked: int
    # For all of them together. It changes often, and no search depends on it.
    left: int = attrs.field(eq=False)


@attrs.frozen
class Demand:
    """Pods that must all fit at once, or not at all."""

    key: str  # lasts as long as the wait, from a queued job through to its pods
    name: str  # for people, such as "pod team/train-0"
    owner: str  # the UID of its controller, or else its key
    pod_sets: tuple[PodSet, ...]
    urgent: bool = False  # its scheduler has refused it and will not preempt for it
    nominated: str = ""  # the node that its scheduler is clearing for its one pod
    priority: int = 0
    linger: float = 0  # seconds that its room stays unlent if it goes without binding
    refused: bool = False  # its scheduler has turned it down, whether or not it will preempt
    quotas: tuple[Quota, ...] = ()
    after: str = ""  # the key of a demand that its scheduler must admit first
    created: float = 0  # Unix time, of a queued job
    # Narrower pod sets that its scheduler is likelier to use. Room is sought for these first.
    preferred: tuple[tuple[PodSet, ...], ...] = ()
    min_resources: Resources = attrs.field(factory=dict, hash=False)  # until Volcano enqueues it
    requeue: float = 0  # seconds that its scheduler may take to see freed room, if that is long

    @property
    def namespace(self) -> str:
        return self.pod_sets[0].shape.namespace

    @property
    def pods(self) -> int:
        return sum(each.count for each in self.pod_sets)

    @property
    def heard(self) -> bool:
        """Whether its scheduler has said anything of it."""
        return self.refused or self.urgent or bool(self.nominated)
