"""Reads RuntimeClasses."""

from gpupoold.api.records import RuntimeClass
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.shapes import Quantities, read_resources


class _Overhead(Wire):
    pod_fixed: Quantities = {}


class _Scheduling(Wire):
    node_selector: dict[str, str] = {}


class RuntimeClassObject(Wire):
    metadata: Meta
    overhead: _Overhead | None = None
    scheduling: _Scheduling | None = None


def read_runtime_class(wire: RuntimeClassObject) -> RuntimeClass:
    overhead = read_resources(wire.overhead.pod_fixed) if wire.overhead else {}
    selector = wire.scheduling.node_selector if wire.scheduling else {}
    return RuntimeClass(wire.metadata.name, overhead, selector)
