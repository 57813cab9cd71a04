"""Reads PriorityClasses."""

from gpupoold.api.priority_classes import PriorityClass
from gpupoold.kube.wire import Meta, Wire


class PriorityClassObject(Wire):
    metadata: Meta
    value: int = 0
    preemption_policy: str = ""


def read_priority_class(wire: PriorityClassObject) -> PriorityClass:
    return PriorityClass(wire.metadata.name, wire.value, wire.preemption_policy != "Never")
