"""Kueue. With topologies it counts borrowers' room as taken, and never lets the pods out."""

import re
from collections.abc import Mapping

import attrs

from gpupoold.api.records import Tenant, schedulers
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.api.records.schedulers import Flavor, Group, Scheduler, Shared
from gpupoold.policy.demand.gangs import ALONE, Job, Membership, Outcome, at_least, unborn
from gpupoold.policy.demand.reshape import as_admitted, on_any

_LINGER = 15.0  # it looks at freed room in batches, ten seconds apart
_NO_FIT = re.compile(r'topology "([^"]+)" (?:doesn\'t allow|allows) to fit')
_NO_QUOTA = re.compile(r"quota for \S+ in flavor ([\w.-]*\w)")


def membership(pod: Tenant) -> Membership | None:
    labels, notes = pod.shape.labels, pod.annotations
    name = (
        notes.get(schedulers.KUEUE_WORKLOAD)
        or notes.get(schedulers.KUEUE_GROUP)
        or labels.get(schedulers.KUEUE_GROUP)
    )
    return (
        Membership(Scheduler.KUEUE, name, labels.get("kueue.x-k8s.io/podset", "")) if name else None
    )


def places(pod: Tenant) -> bool:
    return any(key in pod.annotations for key in schedulers.KUEUE_TOPOLOGY)


def demand(job: Job, shared: Mapping[str, Shared]) -> Outcome:
    workload = job.objects.get("Workload")
    outcome: Outcome
    if workload and _lacks_room(workload) and not job.pods:
        outcome = unborn(job, workload, _templates(workload, shared), urgent=True)
    elif workload and job.demanding and _starting(job, workload):
        outcome = unborn(job, workload, _templates(workload, shared), urgent=False)
    elif job.held and job.pods < int(job.annotations.get(schedulers.KUEUE_GROUP_SIZE, 0)):
        return None
    elif job.demanding or schedulers.KUEUE_GROUP_SIZE in job.annotations:
        outcome = at_least(job, job.pods, {}, urgent=job.stranded > 0)
    else:
        return ALONE if job.pods else None
    return attrs.evolve(outcome, linger=_LINGER) if isinstance(outcome, Demand) else outcome


def _lacks_room(workload: Group) -> bool:
    # Before 0.19 every wait has the reason Pending, and only the message tells them apart.
    by_message = "Pending" in workload.reasons and bool(_NO_FIT.search(workload.message))
    by_reason = "TopologyPlacementFailed" in workload.reasons
    return workload.phase == "Pending" and (by_reason or by_message)


def _starting(job: Job, workload: Group) -> bool:
    """Each pod is pinned to a node that Kueue saw free, so templates do until one is refused."""
    # Its pods can be seen before the admission that they follow from.
    admitted = workload.phase == "Admitted" or _lacks_room(workload)
    return admitted and (job.pods < workload.minimum or not job.refused)


def _templates(workload: Group, shared: Mapping[str, Shared]) -> dict[str, PodSet]:
    """Admission adds a flavor's selector and tolerations. The message hints at which flavor."""
    topologies = _NO_FIT.findall(workload.message)
    exhausted = _NO_QUOTA.findall(workload.message)
    flavors = [
        flavor
        for name, flavor in sorted(shared.items())
        if isinstance(flavor, Flavor)
        and name not in exhausted
        and (flavor.topology in topologies or not topologies)
    ]
    tolerations = tuple(each for flavor in flavors for each in flavor.tolerations)
    templates = {}
    for role, members in workload.templates.items():
        shape = as_admitted(members.shape)
        if flavors:
            shape = attrs.evolve(shape, tolerations=shape.tolerations + tolerations)
            shape = on_any(shape, (flavor.node_selector for flavor in flavors))
        templates[role] = attrs.evolve(members, shape=shape)
    return templates
