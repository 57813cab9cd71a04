"""What gpupoold remembers of Kueue's objects, and the annotations that it reads."""

from collections.abc import Mapping
from enum import IntEnum, auto
from typing import NamedTuple

import attrs

from gpupoold.api.records import Labels, Resources, Taint, Toleration
from gpupoold.api.records.schedulers import Group, Scheduler, Shared

KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"
KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_GROUP_SIZE = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_TOPOLOGY = frozenset(
    f"kueue.x-k8s.io/podset-{mode}-topology"
    for mode in ("required", "preferred", "unconstrained", "slice-required")
)

FlavorResource = tuple[str, str]  # the names of a ResourceFlavor and of a resource


class Verdict(IntEnum):
    """What Kueue last said of a Workload without quota. Among like ones, the greatest counts."""

    NONE = auto()
    NO_FLAVOR = auto()  # of those that it tried last, for quota or for any other cause
    UNCOVERED = auto()  # its ClusterQueue has no quota at all for a resource that it asks for
    NO_ROOM = auto()  # in the topology, so the quota was there or could be preempted


class PodSetRequest(NamedTuple):
    """What a pod set asks of its ClusterQueue."""

    resources: Resources  # of all its pods
    levels: tuple[str, ...] | None = None  # the topology levels that it names, if it asks for any
    group: str = ""
    slice_level: str = ""  # each `slice_size` pods must share a value of this label
    slice_size: int = 1


class Admission(NamedTuple):
    cluster_queue: str
    flavors: Mapping[str, tuple[str, ...]]  # by pod set
    usage: Mapping[FlavorResource, int]
    delayed: bool  # its checks have passed, and Kueue has yet to find it room in the topology


@attrs.frozen
class Workload(Group):
    """It has templates only while it is queued or starting. `queue` is NAMESPACE/NAME."""

    order: tuple[int, float, str] = (0, 0, "")  # in its queue: priority, creation and UID
    requests: Mapping[str, PodSetRequest] = attrs.Factory(dict)  # by pod set
    scheduling_hash: int = 0  # equal for those that Kueue judges as one
    verdict: Verdict = Verdict.NONE
    held: bool = False  # Kueue does not consider it, whatever the quota and the room
    replaces: bool = False  # it is the next slice of an elastic job
    admission: Admission | None = None


@attrs.frozen
class Flavor(Shared):
    """A ResourceFlavor."""

    scheduler = Scheduler.KUEUE
    topology: str = ""
    node_labels: Labels = attrs.Factory(dict)
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


@attrs.frozen
class Topology(Shared):
    scheduler = Scheduler.KUEUE
    levels: tuple[str, ...] = ()  # node labels


@attrs.frozen
class LocalQueue(Shared):
    """Named NAMESPACE/NAME."""

    scheduler = Scheduler.KUEUE
    cluster_queue: str
    stopped: bool = False


class ResourceQuota(NamedTuple):
    nominal: int = 0
    borrowing_limit: int | None = None
    lending_limit: int | None = None


class ResourceGroup(NamedTuple):
    resources: frozenset[str]
    flavors: tuple[str, ...]


@attrs.frozen
class Cohort(Shared):
    scheduler = Scheduler.KUEUE
    parent: str = ""
    quotas: Mapping[FlavorResource, ResourceQuota] = attrs.Factory(dict)


@attrs.frozen
class ClusterQueue(Shared):
    """Without the usage in its status, which changes often and lags behind the Workloads."""

    scheduler = Scheduler.KUEUE
    parent: str = ""  # its cohort
    quotas: Mapping[FlavorResource, ResourceQuota] = attrs.Factory(dict)
    groups: tuple[ResourceGroup, ...] = ()
    active: bool = True
    strict_fifo: bool = False
    # Its preemption policies. Each is empty for Never.
    within_cluster_queue: str = ""
    reclaim_within_cohort: str = ""
    borrow_within_cohort: str = ""

    @property
    def flavors(self) -> set[str]:
        return {name for group in self.groups for name in group.flavors}
