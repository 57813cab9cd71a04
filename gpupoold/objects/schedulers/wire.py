"""How a scheduler's file declares what it reads.

Tenants choose every number here, so one that makes no sense raises ValueError, and its object or
annotation is logged once and skipped.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, get_type_hints

import attrs
import msgspec

from gpupoold.api.records import Resources, Shape
from gpupoold.api.records.demand import MAX_POD_SETS
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.kube.wire import Object, Wire
from gpupoold.objects.bounds import within_bounds
from gpupoold.objects.optional import Source
from gpupoold.objects.shapes import PodSpec, Quantities, read_resources, read_shape

Count = Annotated[int, msgspec.Meta(ge=0, le=150_000)]  # no cluster holds more pods
Roles = msgspec.Meta(max_length=1000)
PodSets = msgspec.Meta(max_length=MAX_POD_SETS)
_LONGEST_NAME = 317  # of a label's key, which is longer than that of an object
Name = Annotated[str, msgspec.Meta(max_length=_LONGEST_NAME)]
Reader = Callable[..., SchedulerObject | None]


@attrs.frozen
class Integration:
    annotations: Collection[str] = ()  # that a pod's record always keeps
    # These are kept until the pod is bound, each as its function returns it.
    until_bound: Mapping[str, Callable[[str], str]] = {}
    sources: list[Source] = attrs.Factory(list)

    def watch(self, group: str, resource: str, *versions: str) -> Callable[[Reader], None]:
        """Decorates a `read(meta, spec, status)`, whose annotations say what to decode.

        All three and the result must be annotated. `Wire` stands for a part that is not read.
        """

        def declare(read: Reader) -> None:
            _, spec, status, _ = get_type_hints(read).values()
            fields = [("spec", spec | None, None), ("status", status | None, None)]
            wire = msgspec.defstruct(resource, fields, bases=(Object,))

            def record(each: Any) -> SchedulerObject | None:
                return read(each.metadata, each.spec or spec(), each.status or status())

            self.sources.append(Source(group, resource, versions, wire, record))

        return declare


class _Metadata(Wire):
    labels: dict[str, str] | None = None


class Template(Wire):
    metadata: _Metadata | None = None
    spec: PodSpec | None = None

    def shape(self, namespace: str) -> Shape:
        labels = self.metadata and self.metadata.labels
        shape, cut = within_bounds(read_shape(self.spec or PodSpec(), namespace, labels or {}))
        if cut:
            raise ValueError(f"a template's {cut[0]} is too long")
        return shape


def read_totals(quantities: Quantities) -> Resources:
    shape, _ = within_bounds(Shape(read_resources(quantities)))
    return shape.requests


def short(text: str) -> str:
    if len(text) > _LONGEST_NAME:
        raise ValueError(f"longer than {_LONGEST_NAME} characters")
    return text


def count(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError("not a whole number above zero")
    return text
