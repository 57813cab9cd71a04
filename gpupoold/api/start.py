"""A workload with every default applied, and the decision to start one replica of it."""

from collections.abc import Mapping
from enum import Enum, auto

import attrs

from gpupoold.api.borrower_settings import BorrowerSettings
from gpupoold.api.names import QoS
from gpupoold.api.priority_classes import BY_QOS, PriorityClass
from gpupoold.api.records import Shape, Share
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import Allocation, WorkloadSpec


@attrs.frozen
class Workload:
    name: str
    spec: WorkloadSpec  # merged with its profile, with no defaults
    # Changes exactly when borrowers must be replaced: never with replicas, never with an upgrade.
    revision: str
    model: str  # where the weights come from
    # Each name that clients ask for, and the engine's for it. The spec decides them.
    served_names: Mapping[str, str] = attrs.field(eq=False)
    replicas: int
    pool: str | None
    qos: QoS
    startup_timeout: float
    enabled_replicas: int | None
    profile: str | None = None  # the one that was merged in


@attrs.frozen
class Device:
    """What one unit of a node's GPU resource is: a card or a part of one. None is "unknown"."""

    vendor: str = "nvidia"
    product: str = ""
    vram: int | None = None  # bytes
    capability: tuple[int, int] | None = None
    tflops: float | None = None
    share: float = 1  # of its card's compute; 0 for a part of unknown size
    sliced: bool = False  # by MIG
    driver: int | None = None  # the major version of NVIDIA's
    selector: str = ""  # by which a ResourceClaim asks for it


@attrs.frozen
class Size:
    """How one replica runs on one kind of node."""

    gpus: int
    shape: Shape  # exactly the requests, labels and tolerations that the pod will have
    rank: tuple[float, ...]  # among nodes, lower is better: fewest cards, then the smallest card
    device: Device = Device()
    allocation: Allocation | None = None  # the alternative that the node met
    memory_fraction: float | None = None  # of each device, for the engine
    share: Share | None = None
    compute_limit: int | None = None  # percent of a shared card

    @property
    def fraction(self) -> float:
        return self.share.fraction if self.share else self.gpus


class Fetch(Enum):
    """What a pod that holds no GPU brings to its node ahead of a replica."""

    IMAGE = auto()
    WEIGHTS = auto()  # and the image


@attrs.frozen
class Start:
    name: str
    workload: Workload
    pool: GPUPool
    node: str
    size: Size
    closes_at: float | None  # Unix time
    fetch: Fetch | None = attrs.field(default=None, kw_only=True)  # if it is no replica
    joins: str = attrs.field(default="", kw_only=True)  # the claim of a card that is lent already
    priority_class: PriorityClass = attrs.Factory(lambda s: BY_QOS[s.workload.qos], takes_self=True)
    settings: BorrowerSettings = attrs.field(factory=BorrowerSettings, kw_only=True)

    @property
    def claim(self) -> str:
        """The name of its ResourceClaim. A shared one outlives the pod that it is made for."""
        if not self.size.share:
            return self.name
        return self.joins or f"{self.name.rpartition('-')[2]}-shared-card"  # as no pod is named
