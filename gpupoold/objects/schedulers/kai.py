"""Reads KAI's PodGroups, and its annotations for fractions of cards."""

from typing import Annotated

from msgspec import field

from gpupoold.api.records import schedulers as keys
from gpupoold.api.records.schedulers import Group, Scheduler
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.schedulers.wire import Count, Integration, Roles, count, short


def _fraction(text: str) -> str:
    if not 0.0001 <= float(short(text)) <= 1:
        raise ValueError("not a fraction of one card")
    return text


KAI = Integration(
    [keys.KAI_GROUP],
    {keys.KAI_FRACTION: _fraction, keys.KAI_MEMORY: count, keys.KAI_DEVICES: count},
)


class _Topology(Wire):
    required_topology_level: str = ""


class _SubGroup(Wire):
    name: str = ""
    min_member: Count | None = None
    parent: str | None = None


class _Spec(Wire):
    min_member: Count | None = None
    min_sub_group: Count | None = None
    sub_groups: Annotated[tuple[_SubGroup, ...], Roles] = ()
    topology_constraint: _Topology = field(default_factory=_Topology)


class _Condition(Wire):
    status: str = ""
    reason: str = ""
    reasons: tuple[Condition, ...] | None = None


class _Status(Wire):
    scheduling_conditions: tuple[_Condition, ...] | None = None


@KAI.watch("scheduling.run.ai", "podgroups", "v2alpha2")
def _group(meta: Meta, spec: _Spec, status: _Status) -> Group:
    parents = {each.parent for each in spec.sub_groups}
    roles = {sub.name: sub.min_member or 0 for sub in spec.sub_groups if sub.name not in parents}
    minimum = sum(roles.values()) if roles else spec.min_member or 1
    if spec.min_sub_group and spec.min_sub_group < len(roles) == len(spec.sub_groups):
        minimum = sum(sorted(roles.values())[: spec.min_sub_group])
        roles = {}  # any of them will do
    last = (status.scheduling_conditions or (_Condition(),))[-1]
    reasons = (last.reason, *(each.reason for each in last.reasons or ()))
    return Group(
        Scheduler.KAI,
        "PodGroup",
        meta.namespace,
        meta.name,
        minimum=minimum,
        roles=roles,
        topology=spec.topology_constraint.required_topology_level,
        reasons=reasons if last.status == "True" else (),
    )
