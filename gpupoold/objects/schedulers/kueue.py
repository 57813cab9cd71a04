"""Turns Kueue's Workloads and ResourceFlavors into records."""

import msgspec

from gpupoold.api.records import Toleration
from gpupoold.api.records.demand import TopologyRequest
from gpupoold.api.records.schedulers import Flavor, Group, Scheduler
from gpupoold.kube.wire import Condition, Wire
from gpupoold.objects.schedulers.wire import Count, SchedulerWire, Template, Unread
from gpupoold.objects.shapes import equalities

_MAX_MESSAGE = 2000


class _TopologyRequest(Wire):
    required: str = ""
    pod_set_group_name: str = ""


class _PodSet(Wire):
    name: str = "main"
    count: Count = 1
    min_count: Count | None = None
    template: Template = msgspec.field(default_factory=Template)
    topology_request: _TopologyRequest = msgspec.field(default_factory=_TopologyRequest)

    @property
    def together(self) -> TopologyRequest | None:
        asked = self.topology_request
        name = asked.pod_set_group_name or self.name
        return TopologyRequest(asked.required, name) if asked.required else None


class _KueueSpec(Wire):
    pod_sets: tuple[_PodSet, ...] = ()
    priority: int = 0
    active: bool = True


class _KueueStatus(Wire):
    conditions: tuple[Condition, ...] = ()
    reclaimable_pods: tuple[_PodSet, ...] = ()


KueueWorkload = SchedulerWire[_KueueSpec, _KueueStatus]


def read_kueue_workload(workload: KueueWorkload) -> Group | None:
    meta = workload.metadata
    spec, status = workload.spec or _KueueSpec(), workload.status or _KueueStatus()
    holding = {each.type for each in status.conditions if each.status == "True"}
    if holding & {"Finished", "PodsReady"} or not spec.active or meta.deletion_timestamp:
        return None
    quota = next((each for each in status.conditions if each.type == "QuotaReserved"), Condition())
    done = {each.name: each.count for each in status.reclaimable_pods}
    templates = {
        each.name: each.template.members(meta.namespace, count, each.together)
        for each in spec.pod_sets
        if (count := min(each.min_count or each.count, each.count - done.get(each.name, 0))) > 0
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


KueueFlavor = SchedulerWire[_FlavorSpec, Unread]


def read_kueue_flavor(flavor: KueueFlavor) -> Flavor | None:
    spec = flavor.spec
    if not spec or not spec.topology_name:
        return None
    selector = equalities(spec.node_labels)
    return Flavor(flavor.metadata.name, spec.topology_name, selector, spec.tolerations)
