"""Reads Kubernetes' own gangs: Workloads in 1.35, PodGroups since."""

from msgspec import field

from gpupoold.api.records.schedulers import GangSizes, Group, Scheduler
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.schedulers.wire import Count, Integration

KUBERNETES = Integration()


class _Gang(Wire):
    min_count: Count = 0


class _Policy(Wire):
    gang: _Gang = field(default_factory=_Gang)


class _Level(Wire):
    key: str = ""


class _Constraints(Wire):
    topology: tuple[_Level, ...] = ()


class _GroupSpec(Wire):
    scheduling_policy: _Policy = field(default_factory=_Policy)
    scheduling_constraints: _Constraints = field(default_factory=_Constraints)


@KUBERNETES.watch("scheduling.k8s.io", "podgroups", "v1", "v1beta1", "v1alpha3", "v1alpha2")
def _group(meta: Meta, spec: _GroupSpec, _: Wire) -> Group:
    minimum = spec.scheduling_policy.gang.min_count
    key = next((level.key for level in spec.scheduling_constraints.topology), "")
    return Group(Scheduler.KUBERNETES, "PodGroup", meta.namespace, meta.name, minimum, topology=key)


class _NamedPolicy(Wire):
    name: str = ""
    policy: _Policy = field(default_factory=_Policy)


class _WorkloadSpec(Wire):
    pod_groups: tuple[_NamedPolicy, ...] = ()


@KUBERNETES.watch("scheduling.k8s.io", "workloads", "v1alpha1")
def _workload(meta: Meta, spec: _WorkloadSpec, _: Wire) -> GangSizes:
    minimums = {each.name: each.policy.gang.min_count for each in spec.pod_groups}
    return GangSizes(f"{meta.namespace}/{meta.name}", minimums)
