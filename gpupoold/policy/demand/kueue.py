"""Kueue. With topologies, it counts borrowers' room as used, so jobs stay queued."""

import re

import attrs

from gpupoold.api.records import Tenant
from gpupoold.api.records import kueue as keys
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.records.kueue import Flavor
from gpupoold.api.records.schedulers import Group
from gpupoold.policy.demand.gangs import PER_POD, Job, JobDemand, from_pods, from_templates
from gpupoold.policy.demand.reshape import on_any, tolerating

_LINGER = 15.0  # it looks at freed room in batches, ten seconds apart
_NO_FIT = re.compile(r'topology "([^"]+)" (?:doesn\'t allow|allows) to fit')
_NO_QUOTA = re.compile(r"quota for \S+ in flavor ([\w.-]*\w)")


def job_of(pod: Tenant) -> tuple[str | None, str]:
    labels, notes = pod.shape.labels, pod.annotations
    name = notes.get(keys.KUEUE_WORKLOAD) or notes.get(keys.KUEUE_GROUP)
    return name or labels.get(keys.KUEUE_GROUP), labels.get("kueue.x-k8s.io/podset", "")


def places(pod: Tenant) -> bool:
    return not keys.KUEUE_TOPOLOGY.isdisjoint(pod.annotations)


def demand(job: Job) -> JobDemand:
    workload = job.objects.get("Workload")
    queued = workload is not None and _lacks_room(workload) and not job.pods
    if workload and (queued or (job.has_demand and _starting(job, workload))):
        outcome = from_templates(job, _templates(job, workload), workload.priority, urgent=queued)
    elif job.held and job.pods < int(job.annotations.get(keys.KUEUE_GROUP_SIZE, 0)):
        return None
    elif job.has_demand or keys.KUEUE_GROUP_SIZE in job.annotations:
        outcome = from_pods(job, job.pods, urgent=job.urgent > 0)
    else:
        return PER_POD if job.pods else None
    return attrs.evolve(outcome, linger=_LINGER) if isinstance(outcome, Demand) else outcome


def _lacks_room(workload: Group) -> bool:
    # Before 0.19 every wait has the reason Pending, and only the message tells them apart.
    by_message = "Pending" in workload.reasons and bool(_NO_FIT.search(workload.message))
    by_reason = "TopologyPlacementFailed" in workload.reasons
    return workload.phase == "Pending" and (by_reason or by_message)


def _starting(job: Job, workload: Group) -> bool:
    """Whether to go on sizing the job by its templates: until all pods exist and one is refused."""
    # Its pods can be seen before the admission that they follow from.
    admitted = workload.phase == "Admitted" or _lacks_room(workload)
    return admitted and (job.pods < workload.minimum or not job.refused)


def _templates(job: Job, workload: Group) -> dict[str, PodSet]:
    """Admission adds a flavor's selector and tolerations. The message hints at which flavor."""
    topologies = _NO_FIT.findall(workload.message)
    exhausted = _NO_QUOTA.findall(workload.message)
    flavors = [
        flavor
        for name, flavor in sorted(job.shared[Flavor].items())
        if name not in exhausted and (flavor.topology in topologies or not topologies)
    ]
    tolerations = [each for flavor in flavors for each in flavor.tolerations]
    selectors = [flavor.node_selector for flavor in flavors]
    return {
        role: attrs.evolve(each, shape=on_any(tolerating(each.shape, tolerations), selectors))
        for role, each in workload.templates.items()
    }
