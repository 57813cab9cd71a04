"""What gpupoold remembers of Kueue's objects, and the annotations that it reads."""

import attrs

from gpupoold.api.records import Selector, Toleration
from gpupoold.api.records.schedulers import Scheduler, Shared

KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"
KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_GROUP_SIZE = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_TOPOLOGY = frozenset(
    f"kueue.x-k8s.io/podset-{mode}-topology" for mode in ("required", "preferred", "unconstrained")
)


@attrs.frozen
class Flavor(Shared):
    """A Kueue ResourceFlavor(Shared): what admission adds to a job's pods."""

    scheduler = Scheduler.KUEUE
    topology: str
    node_selector: Selector = ()
    tolerations: tuple[Toleration, ...] = ()
