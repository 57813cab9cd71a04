"""What a Workload or its pods need."""

from collections.abc import Iterator, Sequence
from itertools import chain

import attrs

from gpupoold.api.names import HOSTNAME
from gpupoold.api.records import Tenant
from gpupoold.api.records import kueue as keys
from gpupoold.api.records.demand import Demand, PodSet, TopologyRequest
from gpupoold.api.records.kueue import Flavor, PodSetRequest, Verdict, Workload
from gpupoold.api.records.schedulers import Scheduler
from gpupoold.policy.demand.gangs import PER_POD, Job, JobDemand, from_pods, from_templates, job_key
from gpupoold.policy.demand.kueue.assignments import Assignment
from gpupoold.policy.demand.kueue.flavors import FlavorsByPodSet
from gpupoold.policy.demand.kueue.queues import Queues
from gpupoold.policy.demand.reshape import devices, on_any, tolerating

_LINGER = 15.0  # it looks at freed room in batches, ten seconds apart
_MOST_SLICES = 16  # of a Workload that are placed one by one: each is a pod set to the search
_MOST_FLAVORS = 8  # that are each searched alone


def job_of(pod: Tenant) -> tuple[str | None, str]:
    labels, notes = pod.shape.labels, pod.annotations
    name = notes.get(keys.KUEUE_WORKLOAD) or notes.get(keys.KUEUE_GROUP)
    return name or labels.get(keys.KUEUE_GROUP), labels.get("kueue.x-k8s.io/podset", "")


def key_of(workload: str) -> str:
    """Of the job of a Workload that is named NAMESPACE/NAME."""
    return job_key(Scheduler.KUEUE, *workload.split("/", 1))


def places(pod: Tenant) -> bool:
    return not keys.KUEUE_TOPOLOGY.isdisjoint(pod.annotations)


def demand(job: Job) -> JobDemand:
    workload = job.objects.get("Workload")
    outcome = (isinstance(workload, Workload) and _from_workload(job, workload)) or _from_pods(job)
    return attrs.evolve(outcome, linger=_LINGER) if isinstance(outcome, Demand) else outcome


def _from_pods(job: Job) -> JobDemand:
    if job.held and job.pods < int(job.annotations.get(keys.KUEUE_GROUP_SIZE, 0)):
        return None
    if job.has_demand or keys.KUEUE_GROUP_SIZE in job.annotations:
        return from_pods(job, job.pods, urgent=job.urgent > 0)
    return PER_POD if job.pods else None


def _from_workload(job: Job, workload: Workload) -> JobDemand:
    """A job is sized by its templates until all of its pods exist and one is refused."""
    admission = workload.admission
    assignment = job.shared[Assignment].get(f"{job.namespace}/{job.name}")
    if assignment and not job.pods:
        return _queued(job, workload, assignment)
    if admission and admission.delayed and not job.pods:
        return _queued(job, workload, Assignment("", admission.flavors, Verdict.NO_FLAVOR))
    # Its pods can be seen before the admission that they follow from.
    source = admission or assignment
    starting = job.has_demand and (job.pods < workload.minimum or not job.refused)
    if not (source and workload.templates and starting):
        return None
    templates = _templates(job, workload, source.flavors)
    outcome = from_templates(job, templates, workload.priority, urgent=False)
    if assignment and isinstance(outcome, Demand):  # until then, its rivals still hold their room
        return attrs.evolve(outcome, quotas=assignment.quotas)
    return outcome


def _queued(job: Job, workload: Workload, assignment: Assignment) -> JobDemand:
    def on(flavors: FlavorsByPodSet) -> JobDemand:
        templates = _templates(job, workload, flavors)
        most = _MOST_SLICES // max(len(templates), 1)
        pod_sets = {
            f"{role}/{index}": part
            for role, each in templates.items()
            for index, part in enumerate(_slices(each, workload.requests[role], most))
        }
        return from_templates(job, pod_sets, workload.priority, urgent=verdict is Verdict.NO_ROOM)

    verdict = assignment.verdict
    if not isinstance(outcome := on(assignment.flavors), Demand):
        return None
    narrower = map(on, _one_by_one(workload, assignment.flavors))
    preferred = tuple(each.pod_sets for each in narrower if isinstance(each, Demand))
    if victims := assignment.victims:  # a drain comes before an eviction
        preferred += (outcome.pod_sets,)
        evicting = tuple(attrs.evolve(each, preempts=victims) for each in outcome.pod_sets)
        outcome = attrs.evolve(outcome, pod_sets=evicting)
    return attrs.evolve(
        outcome,
        preferred=preferred,
        refused=verdict is not Verdict.NONE,
        quotas=assignment.quotas,
        after=assignment.after and key_of(assignment.after),
    )


def _one_by_one(workload: Workload, assigned: FlavorsByPodSet) -> Iterator[FlavorsByPodSet]:
    """A pod set has one topology request. If that is its own, it cannot keep it in one flavor."""
    open_ = {
        role: flavors
        for role, flavors in assigned.items()
        if len(flavors) > 1 and role in workload.templates and workload.templates[role].topology
    }
    for name in [*dict.fromkeys(chain(*open_.values()))][:_MOST_FLAVORS]:
        yield {**assigned, **{role: (name,) for role, flavors in open_.items() if name in flavors}}


def _templates(job: Job, workload: Workload, assigned: FlavorsByPodSet) -> dict[str, PodSet]:
    """Admission adds a flavor's selector and tolerations."""
    queues = Queues(job.shared)
    templates = {}
    for role, each in workload.templates.items():
        flavors = [
            queues.flavors[name] for name in assigned.get(role, ()) if name in queues.flavors
        ]
        shape = tolerating(each.shape, (t for flavor in flavors for t in flavor.tolerations))
        selectors = [queues.nodes_of(flavor) for flavor in flavors]
        # A queued Workload gets one of the flavors, and an admitted one has all of them.
        shape = on_any(shape, [sum(selectors, ())] if workload.admission and flavors else selectors)
        count, topology = each.count, each.topology
        if not (
            devices(shape.requests) or shape.claims or any(flavor.topology for flavor in flavors)
        ):
            count = 0  # Kueue seeks no room for it, and its nodes may be started on demand
        elif not (topology or workload.admission) and (key := _telling_label(flavors)):
            topology = TopologyRequest(key, workload.requests[role].group)
        templates[role] = attrs.evolve(each, shape=shape, count=count, topology=topology)
    return templates


def _telling_label(flavors: Sequence[Flavor]) -> str:
    """The label that best tells the flavors apart, which keeps a pod set within one of them."""
    labels = [each.node_labels for each in flavors]
    common = (key for key in sorted(labels[0] if labels else ()) if all(key in e for e in labels))
    values = {key: len({each[key] for each in labels}) for key in common}
    return max((key for key in values if values[key] > 1), key=values.__getitem__, default="")


def _slices(pod_set: PodSet, request: PodSetRequest, most: int) -> Iterator[PodSet]:
    """A pod set can be held to one domain, so slices in wider ones are pod sets of their own."""
    level, size, shape = request.slice_level, request.slice_size, pod_set.shape
    count = pod_set.count // size if level and size > 1 else 0
    required = pod_set.topology and pod_set.topology.key in (request.levels or ())
    if count and level == HOSTNAME:
        requests = {name: amount * size for name, amount in shape.requests.items()}
        yield attrs.evolve(pod_set, shape=attrs.evolve(shape, requests=requests), count=count)
    elif 0 < count <= most and not required:
        for index in range(count):
            topology = TopologyRequest(level, f"{request.group}/{index}")
            yield attrs.evolve(pod_set, count=size, topology=topology)
    else:
        yield pod_set
