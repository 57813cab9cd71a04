"""Reads Kueue's queues, flavors and topologies, and declares all that is watched of Kueue."""

from typing import Annotated

import msgspec
from msgspec import field

from gpupoold.api.records import Taint, Toleration
from gpupoold.api.records import kueue as keys
from gpupoold.api.records.kueue import (
    ClusterQueue,
    Cohort,
    Flavor,
    FlavorResource,
    LocalQueue,
    ResourceGroup,
    ResourceQuota,
    Topology,
)
from gpupoold.kube.wire import Condition, Meta, Wire
from gpupoold.objects.schedulers.kueue_workloads import read_workload
from gpupoold.objects.schedulers.wire import Integration, count
from gpupoold.objects.shapes import read_resources

KUEUE = Integration(
    [keys.KUEUE_WORKLOAD, keys.KUEUE_GROUP, *keys.KUEUE_TOPOLOGY], {keys.KUEUE_GROUP_SIZE: count}
)
_GROUP, _VERSIONS = "kueue.x-k8s.io", ("v1", "v1beta2", "v1beta1")
_Few = msgspec.Meta(max_length=64)  # Kueue's own schemas allow none of these lists more
_Quantity = str | int | float

KUEUE.watch(_GROUP, "workloads", *_VERSIONS)(read_workload)


class _FlavorSpec(Wire):
    topology_name: str = ""
    node_labels: Annotated[dict[str, str], _Few] = {}
    node_taints: Annotated[tuple[Taint, ...], _Few] = ()
    tolerations: Annotated[tuple[Toleration, ...], _Few] = ()


@KUEUE.watch(_GROUP, "resourceflavors", *_VERSIONS)
def _flavor(meta: Meta, spec: _FlavorSpec, _: Wire) -> Flavor:
    taints = spec.node_taints
    return Flavor(meta.name, spec.topology_name, spec.node_labels, taints, spec.tolerations)


class _Level(Wire):
    node_label: str = ""


class _TopologySpec(Wire):
    levels: Annotated[tuple[_Level, ...], _Few] = ()


@KUEUE.watch(_GROUP, "topologies", *_VERSIONS)
def _topology(meta: Meta, spec: _TopologySpec, _: Wire) -> Topology:
    return Topology(meta.name, tuple(each.node_label for each in spec.levels))


class _LocalQueueSpec(Wire):
    cluster_queue: str = ""
    stop_policy: str = "None"


@KUEUE.watch(_GROUP, "localqueues", *_VERSIONS)
def _local_queue(meta: Meta, spec: _LocalQueueSpec, _: Wire) -> LocalQueue:
    name = f"{meta.namespace}/{meta.name}"
    return LocalQueue(name, spec.cluster_queue, stopped=spec.stop_policy != "None")


class _ResourceQuota(Wire):
    name: str = ""
    nominal_quota: _Quantity = 0
    borrowing_limit: _Quantity | None = None
    lending_limit: _Quantity | None = None

    def read(self) -> ResourceQuota:
        def amount(quantity: _Quantity) -> int:
            return read_resources({self.name: quantity}).get(self.name, 0)

        limits = self.borrowing_limit, self.lending_limit
        borrowing, lending = (None if each is None else amount(each) for each in limits)
        return ResourceQuota(amount(self.nominal_quota), borrowing, lending)


class _FlavorQuotas(Wire):
    name: str = ""
    resources: Annotated[tuple[_ResourceQuota, ...], _Few] = ()


class _ResourceGroup(Wire):
    covered_resources: Annotated[tuple[str, ...], _Few] = ()
    flavors: Annotated[tuple[_FlavorQuotas, ...], _Few] = ()


class _QuotasSpec(Wire):
    resource_groups: Annotated[tuple[_ResourceGroup, ...], _Few] = ()

    @property
    def quotas(self) -> dict[FlavorResource, ResourceQuota]:
        flavors = (flavor for group in self.resource_groups for flavor in group.flavors)
        return {(f.name, each.name): each.read() for f in flavors for each in f.resources}


class _CohortSpec(_QuotasSpec):
    parent_name: str = ""


@KUEUE.watch(_GROUP, "cohorts", *_VERSIONS)
def _cohort(meta: Meta, spec: _CohortSpec, _: Wire) -> Cohort:
    return Cohort(meta.name, spec.parent_name, spec.quotas)


class _BorrowWithinCohort(Wire):
    policy: str = "Never"


class _Preemption(Wire):
    within_cluster_queue: str = "Never"
    reclaim_within_cohort: str = "Never"
    borrow_within_cohort: _BorrowWithinCohort = field(default_factory=_BorrowWithinCohort)


class _ClusterQueueSpec(_QuotasSpec):
    cohort_name: str = ""
    cohort: str = ""  # its name in v1beta1
    queueing_strategy: str = ""
    stop_policy: str = "None"
    preemption: _Preemption = field(default_factory=_Preemption)


class _ClusterQueueStatus(Wire):
    conditions: tuple[Condition, ...] = ()


@KUEUE.watch(_GROUP, "clusterqueues", *_VERSIONS)
def _cluster_queue(
    meta: Meta, spec: _ClusterQueueSpec, status: _ClusterQueueStatus
) -> ClusterQueue:
    inactive = any((each.type, each.status) == ("Active", "False") for each in status.conditions)
    return ClusterQueue(
        meta.name,
        spec.cohort_name or spec.cohort,
        spec.quotas,
        tuple(
            ResourceGroup(frozenset(each.covered_resources), tuple(f.name for f in each.flavors))
            for each in spec.resource_groups
        ),
        active=spec.stop_policy == "None" and not inactive,
        strict_fifo=spec.queueing_strategy == "StrictFIFO",
        within_cluster_queue=spec.preemption.within_cluster_queue.removeprefix("Never"),
        reclaim_within_cohort=spec.preemption.reclaim_within_cohort.removeprefix("Never"),
        borrow_within_cohort=spec.preemption.borrow_within_cohort.policy.removeprefix("Never"),
    )
