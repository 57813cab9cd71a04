"""Turns the gangs of coscheduling, KAI and Kubernetes into records. None describes its pods."""

import msgspec

from gpupoold.api.records.schedulers import GangSizes, Group, Scheduler
from gpupoold.kube.wire import Condition, Wire
from gpupoold.objects.schedulers.wire import Count, SchedulerWire, Unread


class _CoschedulingSpec(Wire):
    min_member: Count = 0


class _CoschedulingStatus(Wire):
    succeeded: Count = 0


CoschedulingGroup = SchedulerWire[_CoschedulingSpec, _CoschedulingStatus]


def read_coscheduling_group(group: CoschedulingGroup) -> Group:
    meta = group.metadata
    spec, status = group.spec or _CoschedulingSpec(), group.status or _CoschedulingStatus()
    minimum = max(spec.min_member - status.succeeded, 0)
    return Group(Scheduler.COSCHEDULING, "PodGroup", meta.namespace, meta.name, minimum)


class _KaiTopology(Wire):
    required_topology_level: str = ""


class _SubGroup(Wire):
    name: str = ""
    min_member: Count | None = None
    parent: str | None = None


class _KaiSpec(Wire):
    min_member: Count | None = None
    min_sub_group: Count | None = None
    sub_groups: tuple[_SubGroup, ...] = ()
    topology_constraint: _KaiTopology = msgspec.field(default_factory=_KaiTopology)


class _KaiCondition(Wire):
    status: str = ""
    reason: str = ""
    reasons: tuple[Condition, ...] | None = None


class _KaiStatus(Wire):
    scheduling_conditions: tuple[_KaiCondition, ...] | None = None


KaiGroup = SchedulerWire[_KaiSpec, _KaiStatus]


def read_kai_group(group: KaiGroup) -> Group:
    meta, spec, status = group.metadata, group.spec or _KaiSpec(), group.status or _KaiStatus()
    parents = {each.parent for each in spec.sub_groups}
    roles = {
        each.name: each.min_member or 0 for each in spec.sub_groups if each.name not in parents
    }
    minimum = sum(roles.values()) if roles else spec.min_member or 1
    if spec.min_sub_group and spec.min_sub_group < len(roles) == len(spec.sub_groups):
        minimum = sum(sorted(roles.values())[: spec.min_sub_group])
        roles = {}  # any of them will do
    last = (status.scheduling_conditions or (_KaiCondition(),))[-1]
    reasons = (last.reason, *(each.reason for each in last.reasons or ()))
    return Group(
        Scheduler.KAI,
        "PodGroup",
        meta.namespace,
        meta.name,
        minimum=minimum,
        roles=roles,
        together=spec.topology_constraint.required_topology_level,
        reasons=reasons if last.status == "True" else (),
    )


class _Gang(Wire):
    min_count: Count = 0


class _Policy(Wire):
    gang: _Gang = msgspec.field(default_factory=_Gang)


class _Level(Wire):
    key: str = ""


class _Constraints(Wire):
    topology: tuple[_Level, ...] = ()


class _NativeSpec(Wire):
    scheduling_policy: _Policy = msgspec.field(default_factory=_Policy)
    scheduling_constraints: _Constraints = msgspec.field(default_factory=_Constraints)


NativeGroup = SchedulerWire[_NativeSpec, Unread]


def read_native_group(group: NativeGroup) -> Group:
    meta, spec = group.metadata, group.spec or _NativeSpec()
    minimum = spec.scheduling_policy.gang.min_count
    together = next((level.key for level in spec.scheduling_constraints.topology), "")
    return Group(
        Scheduler.KUBERNETES, "PodGroup", meta.namespace, meta.name, minimum, together=together
    )


class _NamedPolicy(Wire):
    name: str = ""
    policy: _Policy = msgspec.field(default_factory=_Policy)


class _NativeWorkloadSpec(Wire):
    pod_groups: tuple[_NamedPolicy, ...] = ()


NativeWorkload = SchedulerWire[_NativeWorkloadSpec, Unread]


def read_native_workload(workload: NativeWorkload) -> GangSizes:
    meta, spec = workload.metadata, workload.spec or _NativeWorkloadSpec()
    minimums = {each.name: each.policy.gang.min_count for each in spec.pod_groups}
    return GangSizes(f"{meta.namespace}/{meta.name}", minimums)
