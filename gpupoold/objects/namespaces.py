"""Turns namespaces into records."""

from gpupoold.api.records import Namespace
from gpupoold.kube.wire import Object


def read_namespace(wire: Object) -> Namespace:
    return Namespace(wire.metadata.name, wire.metadata.labels)
