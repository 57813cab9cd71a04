"""Reads KAI's PodGroups, Queues and Topologies, and its annotations for fractions of cards."""

import math
from typing import Annotated

import msgspec
from msgspec import field

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import schedulers as keys
from gpupoold.api.records.schedulers import KaiGroup, KaiQueue, KaiTopology, Scheduler, SubGroup
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.schedulers.wire import Count, Integration, Name, Roles, count, short
from gpupoold.objects.shapes import Quantities
from gpupoold.settings.units import parse_quantity

_DEEPEST = 8  # of subgroups within one another
_PREEMPTIBILITY = {"preemptible": True, "non-preemptible": False}
# KAI's own PriorityClasses, which it gives to a PodGroup whose pods have none.
_PREEMPTIBLE = {"train": True, "build-preemptible": True, "build": False, "inference": False}


def _fraction(text: str) -> str:
    if not 0.0001 <= float(short(text)) <= 1:
        raise ValueError("not a fraction of one card")
    return text


KAI = Integration(
    [keys.KAI_GROUP],
    {keys.KAI_FRACTION: _fraction, keys.KAI_MEMORY: count, keys.KAI_DEVICES: count},
)


class _Constraint(Wire):
    topology: Name = ""
    required_topology_level: Name = ""


class _SubGroup(Wire):
    name: Name = ""
    parent: Name | None = None
    min_member: Count | None = None
    min_sub_group: Count | None = None
    topology_constraint: _Constraint | None = None


class _Spec(_SubGroup):
    sub_groups: Annotated[tuple[_SubGroup, ...], Roles] = ()
    queue: Name = ""
    priority_class_name: str = ""
    preemptibility: str = ""


class _Condition(Wire):
    status: str = ""
    reason: str = ""
    reasons: tuple[Condition, ...] | None = None


class _Status(Wire):
    scheduling_conditions: tuple[_Condition, ...] | None = None


@KAI.watch("scheduling.run.ai", "podgroups", "v2alpha2")
def _group(meta: Meta, spec: _Spec, status: _Status) -> KaiGroup:
    children: dict[str, list[_SubGroup]] = {}
    for each in {each.name: each for each in spec.sub_groups if each.name}.values():
        children.setdefault((each.parent or "").lower(), []).append(each)
    last = (status.scheduling_conditions or (_Condition(),))[-1]
    reasons = (last.reason, *(each.reason for each in last.reasons or ()))
    by_class = _PREEMPTIBLE.get(spec.priority_class_name)
    return KaiGroup(
        Scheduler.KAI,
        "PodGroup",
        meta.namespace,
        meta.name,
        queue=spec.queue,
        created=meta.created,
        reasons=reasons if last.status == "True" else (),
        root=_tree("", spec, children),
        preemptible=_PREEMPTIBILITY.get(spec.preemptibility, by_class),
        node_pool=meta.labels.get(keys.KAI_NODE_POOL, ""),
    )


def _tree(
    name: str, spec: _SubGroup, children: dict[str, list[_SubGroup]], depth: int = 0
) -> SubGroup:
    if depth > _DEEPEST:
        raise ValueError(f"its subgroups are over {_DEEPEST} deep")
    below = tuple(_tree(each.name, each, children, depth + 1) for each in children.get(name, ()))
    minimum = spec.min_sub_group if below else spec.min_member
    if minimum is None:
        minimum = len(below) or (0 if name else 1)
    asked = spec.topology_constraint or _Constraint()
    level = asked.required_topology_level if asked.topology else ""  # KAI ignores it otherwise
    return SubGroup(name, minimum, below, asked.topology, level)


class _Share(Wire):
    quota: float = -1  # which stands for no limit
    limit: float = -1


class _Shares(Wire):
    gpu: _Share = field(default_factory=_Share)


class _QueueSpec(Wire):
    parent_queue: Name = ""
    resources: _Shares | None = None


class _QueueStatus(Wire):
    allocated: Quantities | None = None
    allocated_non_preemptible: Quantities | None = None


@KAI.watch("scheduling.run.ai", "queues", "v2")
def _queue(meta: Meta, spec: _QueueSpec, status: _QueueStatus) -> KaiQueue:
    """A non-preemptible job stays within the quota too, but evicts preemptible ones to fit."""
    gpus = (spec.resources or _Shares()).gpu
    return KaiQueue(
        meta.name,
        room=_room(status.allocated, gpus.limit),
        parent=spec.parent_queue,
        non_preemptible_room=_room(status.allocated_non_preemptible, gpus.limit, gpus.quota),
    )


def _room(allocated: Quantities | None, *caps: float) -> dict[str, int]:
    used = parse_quantity(str((allocated or {}).get(NVIDIA_GPU, 0)), 1000) / 1000  # has fractions
    left = [math.floor(round(cap - used, 3)) for cap in caps if cap >= 0]
    return {NVIDIA_GPU: min(left)} if left else {}


class _Level(Wire):
    node_label: Name = ""
    alias: Name = ""


class _TopologySpec(Wire):
    levels: Annotated[tuple[_Level, ...], msgspec.Meta(max_length=16)] = ()


@KAI.watch("kai.scheduler", "topologies", "v1alpha1")
def _topology(meta: Meta, spec: _TopologySpec, _: Wire) -> KaiTopology:
    aliases = {each.alias: each.node_label for each in spec.levels if each.alias}
    return KaiTopology(meta.name, aliases)
