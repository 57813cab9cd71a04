"""Turns nodes into records."""

import re
import sys

import msgspec

from gpupoold.api import names, opt_outs
from gpupoold.api.records import Node, Taint
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.shapes import Quantities, read_resources

# Where HAMi, under its old name too, and Volcano list the cards that they share, of any vendor.
_REGISTER = re.compile(r"(hami\.io|4pd\.io|volcano\.sh)/node-.*register")
_READ = (*opt_outs.KEYS, names.GKE_DRIVER)
_PRESSURES = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


class _Spec(Wire):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Status(Wire):
    allocatable: Quantities = {}
    conditions: tuple[Condition, ...] = ()


class NodeObject(Wire):
    metadata: Meta
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def read_node(node: NodeObject) -> Node:
    meta = node.metadata
    holding = {each.type for each in node.status.conditions if each.status == "True"}
    return Node(
        name=sys.intern(meta.name),
        allocatable=read_resources(node.status.allocatable),
        labels={sys.intern(key): sys.intern(value) for key, value in meta.labels.items()},
        # Only their presence matters, and their values change with every heartbeat.
        annotations={key: "" for key in meta.annotations if _REGISTER.match(key)}
        | {key: meta.annotations[key] for key in _READ if key in meta.annotations},
        taints=node.spec.taints,
        ready="Ready" in holding,
        cordoned=node.spec.unschedulable,
        deleting=meta.deletion_timestamp is not None,
        pressure=next((kind for kind in _PRESSURES if kind in holding), ""),
    )
