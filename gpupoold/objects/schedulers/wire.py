"""What other schedulers' objects have in common.

Every number in them is a tenant's to choose, so a reader raises ValueError for one that makes no
sense, and the informer logs that object once and skips it.
"""

from typing import Annotated, Generic, TypeVar

import msgspec

from gpupoold.api.records.demand import PodSet, TopologyRequest
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.shapes import PodSpec, read_shape

Spec = TypeVar("Spec")
Status = TypeVar("Status")
Count = Annotated[int, msgspec.Meta(ge=0, le=150_000)]  # no cluster holds more pods


class SchedulerWire(Wire, Generic[Spec, Status]):
    metadata: Meta
    spec: Spec | None = None
    status: Status | None = None


class Unread(Wire):
    pass


class _Labelled(Wire):
    labels: dict[str, str] | None = None


class Template(Wire):
    metadata: _Labelled | None = None
    spec: PodSpec | None = None

    def members(
        self, namespace: str, count: int, together: TopologyRequest | None = None
    ) -> PodSet:
        labels = self.metadata.labels if self.metadata else None
        shape = read_shape(self.spec or PodSpec(), namespace, labels or {})
        return PodSet(shape, count, topology=together)
