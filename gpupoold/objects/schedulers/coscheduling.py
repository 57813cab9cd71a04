"""Reads the PodGroups of the coscheduling plugin."""

from gpupoold.api.records.schedulers import Group, Scheduler
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.schedulers.wire import Count, Integration, read_totals
from gpupoold.objects.shapes import Quantities

COSCHEDULING = Integration()


class _Spec(Wire):
    min_member: Count = 0
    min_resources: Quantities | None = None


class _Status(Wire):
    succeeded: Count = 0


@COSCHEDULING.watch("scheduling.x-k8s.io", "podgroups", "v1alpha1")
def _group(meta: Meta, spec: _Spec, status: _Status) -> Group:
    minimum = max(spec.min_member - status.succeeded, 0)
    return Group(
        Scheduler.COSCHEDULING,
        "PodGroup",
        meta.namespace,
        meta.name,
        minimum,
        resources=read_totals(spec.min_resources or {}),
    )
