"""What gpupoold remembers of other schedulers' objects, and the annotations that it reads."""

from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar

import attrs

from gpupoold.api.records import Resources
from gpupoold.api.records.demand import PodSet
from gpupoold.api.records.origins import Origin

VOLCANO_GROUP = "scheduling.k8s.io/group-name"
VOLCANO_TASK = "volcano.sh/task-spec"
VOLCANO_GATE = "scheduling.volcano.sh/queue-allocation-gate"
KAI_GROUP = "pod-group-name"
KAI_FRACTION = "gpu-fraction"
KAI_MEMORY = "gpu-memory"
KAI_DEVICES = "gpu-fraction-num-devices"
KAI_NODE_POOL = "kai.scheduler/node-pool"
YUNIKORN_APP = "yunikorn.apache.org/app-id"
# Since 1.6, and before.
YUNIKORN_PLACEHOLDER = "internal.yunikorn.apache.org/placeholder", "yunikorn.apache.org/placeholder"
YUNIKORN_TASK_GROUP = "yunikorn.apache.org/task-group-name"
YUNIKORN_TASK_GROUPS = "yunikorn.apache.org/task-groups"
FUSION_SCHEDULER = "tensor-fusion-scheduler"
FUSION_VENDOR = "tensor-fusion.ai/vendor"
FUSION_COUNT = "tensor-fusion.ai/gpu-count"
FUSION_MODEL = "tensor-fusion.ai/gpu-model"
FUSION_VRAM = "tensor-fusion.ai/vram-request"

# Seconds. A scheduler built on kube-scheduler retries a pod that no event has woken after five
# minutes, and looks for such pods every half minute.
FLUSH = 340.0


class Scheduler(StrEnum):
    COSCHEDULING = "coscheduling"
    KAI = "KAI"
    KUBERNETES = "Kubernetes"
    KUEUE = "Kueue"
    VOLCANO = "Volcano"
    YUNIKORN = "YuniKorn"


@attrs.frozen
class Group:
    """An object that stands for one job. A role is a kind of pod in it, such as its workers."""

    scheduler: Scheduler
    kind: str
    namespace: str
    name: str  # by which its pods refer to it
    minimum: int = 0  # pods that must run together
    roles: Mapping[str, int] = attrs.Factory(dict)  # how many of them must be of each role
    templates: Mapping[str, PodSet] = attrs.Factory(dict)  # by role
    resources: Resources = attrs.Factory(dict)  # of the minimum, in all
    topology: str = ""  # a node label whose value all of its pods must share
    priority: int = 0
    queue: str = ""
    created: float = 0  # Unix time
    origin: Origin | None = None  # of one that may wait before it has pods
    # The rest is its status, in its scheduler's own terms.
    phase: str = ""
    reasons: tuple[str, ...] = ()
    message: str = ""


@attrs.frozen(kw_only=True)
class VolcanoGroup(Group):
    made_for_pods: bool  # that were there before it, so that none is waiting to be created


@attrs.frozen
class SubGroup:
    """A part of a KAI PodGroup, or the whole. It has either pods or children."""

    name: str
    minimum: int  # of its children, or else of its pods
    children: tuple["SubGroup", ...] = ()
    topology: str = ""  # the name of a Topology
    level: str = ""  # of that Topology, one domain of which must hold all of its pods


@attrs.frozen(kw_only=True)
class KaiGroup(Group):
    root: SubGroup
    preemptible: bool | None  # None: its priority decides
    node_pool: str


@attrs.frozen
class Shared:
    """An object that applies to many jobs. No two of one class have the same name."""

    scheduler: ClassVar[Scheduler]
    name: str


@attrs.frozen
class Queue(Shared):
    """A Volcano queue."""

    scheduler = Scheduler.VOLCANO
    open: bool = True
    room: Resources = attrs.Factory(dict)  # left under its cap, for each capped resource
    parent: str = ""


@attrs.frozen
class KaiQueue(Queue):
    """Its `room` is for preemptible jobs."""

    scheduler = Scheduler.KAI
    non_preemptible_room: Resources = attrs.Factory(dict)


@attrs.frozen
class KaiTopology(Shared):
    scheduler = Scheduler.KAI
    aliases: Mapping[str, str]  # with the node label that each stands for


@attrs.frozen
class GangSizes(Shared):
    """A Workload of 1.35, which sets the minimum of several gangs. Named NAMESPACE/NAME."""

    scheduler = Scheduler.KUBERNETES
    minimums: Mapping[str, int]


SchedulerObject = Group | Shared
