"""Reads Kueue's Workloads and ResourceFlavors."""

from typing import Annotated

from msgspec import field

from gpupoold.api.records import Toleration
from gpupoold.api.records import kueue as keys
from gpupoold.api.records.demand import PodSet, TopologyRequest
from gpupoold.api.records.kueue import Flavor
from gpupoold.api.records.schedulers import Group, Scheduler
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.schedulers.wire import Count, Integration, PodSets, Template, count
from gpupoold.objects.shapes import equalities

KUEUE = Integration(
    [keys.KUEUE_WORKLOAD, keys.KUEUE_GROUP, *keys.KUEUE_TOPOLOGY], {keys.KUEUE_GROUP_SIZE: count}
)
_VERSIONS = "v1", "v1beta2", "v1beta1"
_MAX_MESSAGE = 2000


class _TopologyRequest(Wire):
    required: str = ""
    pod_set_group_name: str = ""


class _PodSet(Wire):
    name: str = "main"
    count: Count = 1
    min_count: Count | None = None
    template: Template = field(default_factory=Template)
    topology_request: _TopologyRequest = field(default_factory=_TopologyRequest)

    @property
    def topology(self) -> TopologyRequest | None:
        asked = self.topology_request
        name = asked.pod_set_group_name or self.name
        return TopologyRequest(asked.required, name) if asked.required else None


class _Spec(Wire):
    pod_sets: Annotated[tuple[_PodSet, ...], PodSets] = ()
    priority: int = 0
    active: bool = True


class _Status(Wire):
    conditions: tuple[Condition, ...] = ()
    reclaimable_pods: tuple[_PodSet, ...] = ()


@KUEUE.watch("kueue.x-k8s.io", "workloads", *_VERSIONS)
def _workload(meta: Meta, spec: _Spec, status: _Status) -> Group | None:
    holding = {each.type for each in status.conditions if each.status == "True"}
    if holding & {"Finished", "PodsReady"} or not spec.active or meta.deletion_timestamp:
        return None
    quota = next((each for each in status.conditions if each.type == "QuotaReserved"), Condition())
    done = {each.name: each.count for each in status.reclaimable_pods}
    templates = {
        each.name: PodSet(each.template.shape(meta.namespace), pods, topology=each.topology)
        for each in spec.pod_sets
        if (pods := min(each.min_count or each.count, each.count - done.get(each.name, 0))) > 0
    }
    return Group(
        Scheduler.KUEUE,
        "Workload",
        meta.namespace,
        meta.name,
        minimum=sum(each.count for each in templates.values()),
        templates=templates,
        priority=spec.priority,
        phase="Admitted" if "QuotaReserved" in holding else "Pending",
        reasons=(quota.reason,),
        message=quota.message[:_MAX_MESSAGE],
    )


class _FlavorSpec(Wire):
    topology_name: str = ""
    node_labels: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


@KUEUE.watch("kueue.x-k8s.io", "resourceflavors", *_VERSIONS)
def _flavor(meta: Meta, spec: _FlavorSpec, _: Wire) -> Flavor | None:
    flavor = Flavor(meta.name, spec.topology_name, equalities(spec.node_labels), spec.tolerations)
    return flavor if flavor.topology else None
