"""A job's pods, and the demand of those that must start together."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Final, Literal, NamedTuple, TypeVar

import attrs

from gpupoold.api.records import Labels, Tenant, Toleration
from gpupoold.api.records.demand import MAX_POD_SETS, Demand, PodSet, TopologyRequest
from gpupoold.api.records.origins import Origin
from gpupoold.api.records.schedulers import Group, Scheduler, Shared
from gpupoold.policy.demand.quotas import Limit, within
from gpupoold.policy.demand.reshape import devices, tolerating, with_labels

# The job needs no more pods at once, so each that waits is a demand of its own.
PER_POD: Final = "per pod"
_MOST_VALUES = 4  # of a label that tells a large gang's roles apart, and not its pods
JobDemand = Demand | Literal["per pod"] | None
Near = Mapping[str, TopologyRequest]  # for the roles that have one of their own
_APART: Near = {}
S = TypeVar("S", bound=Shared)


class PodSignature(NamedTuple):
    """What interchangeable pods of a job have in common."""

    role: str
    priority: int
    pod: PodSet
    per_card: int  # how many of them share a card


class SharedObjects:
    """The schedulers' queues and the like: `shared[Queue]` has each Queue by name."""

    def __init__(self) -> None:
        self.taken_over: set[str] = set()  # UIDs of the borrowers that YuniKorn schedules
        self._by_class: dict[type, dict[str, Any]] = {}

    def __getitem__(self, kind: type[S]) -> dict[str, S]:
        return self._by_class.setdefault(kind, {})


@attrs.define
class Job:
    """Counts pods by signature, so that a large gang costs no more to judge than a small one."""

    key: str
    scheduler: Scheduler
    namespace: str
    name: str
    shared: SharedObjects
    objects: dict[str, Group] = attrs.Factory(dict)  # by kind
    unbound: dict[str, Tenant] = attrs.Factory(dict)  # by UID
    pending: Counter[PodSignature] = attrs.Factory(Counter)  # pods that wait only for room
    placed: Counter[str] = attrs.Factory(Counter)  # bound or nominated pods, by role
    nodes: Counter[str] = attrs.Factory(Counter)  # the same pods, by node
    allocated: Counter[str] = attrs.Factory(Counter)  # their requests, under Volcano
    held: int = 0  # pods that are gated, or wait for quota
    refused: int = 0  # pending pods that their scheduler has turned down
    urgent: int = 0  # those of them that it will not preempt for either
    outcome: JobDemand = None  # the last one
    limits: tuple[Limit, ...] = ()  # the last ones
    # These two outlast its objects and its pods' waiting, for the record of its wait.
    origin: Origin = attrs.Factory(Origin)
    members: dict[str, Origin] = attrs.Factory(dict)  # the first of those pods, by name

    @property
    def title(self) -> str:
        return f"{self.scheduler} job {self.namespace}/{self.name}"

    @property
    def pods(self) -> int:
        return self.pending.total() + self.placed.total()

    @property
    def sample(self) -> Tenant | None:
        return next(reversed(self.unbound.values()), None)

    @property
    def annotations(self) -> Labels:
        return self.sample.annotations if self.sample else {}

    @property
    def has_demand(self) -> bool:
        return isinstance(self.outcome, Demand)


def job_key(scheduler: Scheduler, namespace: str, name: str) -> str:
    return f"{scheduler}/{namespace}/{name}"


def from_pod_group(job: Job) -> JobDemand:
    if group := job.objects.get("PodGroup"):
        return from_group(job, group, urgent=False)
    # With no readable PodGroup, all of its pods count as one gang once `patience` has passed.
    return from_pods(job, job.pods + job.held, urgent=False)


def from_group(job: Job, group: Group, *, urgent: bool, near: Near = _APART) -> JobDemand:
    # Any one pod can start alone, so the others need not wait for its drain before their own.
    if group.minimum <= 1 < job.pending.total() and not (group.roles or group.topology or near):
        return PER_POD
    up_to = partial(from_pods, job, group=group, urgent=urgent or job.refused > 0, near=near)
    outcome = up_to(group.minimum)
    if outcome != PER_POD or not (group.topology and job.pending):
        return outcome
    # Further pods must stay in the group's domain: all of them if they fit, or else one more.
    one, every = up_to(job.placed.total() + 1), up_to(job.pods)
    if isinstance(one, Demand) and isinstance(every, Demand) and within(job.limits, every):
        return attrs.evolve(one, preferred=(every.pod_sets,))
    return one


def from_pods(
    job: Job, minimum: int, group: Group | None = None, *, urgent: bool, near: Near = _APART
) -> JobDemand:
    """The pending pods that bring the job to its minimum, or None if there are too few."""
    pending = job.pending if len(job.pending) <= MAX_POD_SETS else _merged(job.pending)
    if len(pending) > MAX_POD_SETS:
        return PER_POD if job.pods >= minimum else None
    kinds = sorted(pending, key=_scheduling_order)
    taken = Counter[PodSignature]()

    def take(count: int, among: Iterable[PodSignature]) -> bool:
        for kind in among:
            if (more := min(count, pending[kind] - taken[kind])) > 0:
                taken[kind] += more
                count -= more
        return count <= 0

    for role, count in group.roles.items() if group else ():
        if not take(count - job.placed[role], (kind for kind in kinds if kind.role == role)):
            return None
    if not take(minimum - job.placed.total() - taken.total(), kinds):
        return None
    key = group and group.topology
    topology = TopologyRequest(key, node=next(iter(job.nodes), "")) if key else None
    pod_sets = [
        attrs.evolve(
            _pod_set(kind, taken[kind], job.placed[kind.role]),
            topology=near.get(kind.role, topology),
        )
        for kind in kinds
        if taken[kind]
    ]
    # Some schedulers wrap each replica of a Deployment in a group of its own.
    lone = job.sample.waiting if job.sample and job.pods == 1 else None
    owner = lone.owner if lone else ""
    return from_pod_sets(
        job, pod_sets, max((kind.priority for kind in kinds), default=0), urgent, owner
    )


def _merged(pending: Counter[PodSignature]) -> Counter[PodSignature]:
    """Without the labels that differ between many pods, as an index does."""
    labels = {label for kind in pending for label in kind.pod.shape.labels.items()}
    values = Counter(key for key, _ in labels)
    kept = {key for key, count in values.items() if count <= _MOST_VALUES}
    merged = Counter[PodSignature]()
    for kind, count in pending.items():
        merged[kind._replace(pod=with_labels(kind.pod, kept))] += count
    return merged


def from_templates(
    job: Job, templates: Mapping[str, PodSet], priority: int, urgent: bool
) -> JobDemand:
    """The demand of a job whose pods may not exist yet, less those that have their room."""
    unknown = sum(count for role, count in job.placed.items() if role not in templates)
    pod_sets = []
    for role, each in templates.items():
        left = max(each.count - job.placed[role], 0)
        if left > unknown:
            # Clusters add these to a pod that asks for devices.
            added = (Toleration(name, "Exists") for name in devices(each.shape.requests))
            shape = tolerating(each.shape, added)
            pod_sets.append(attrs.evolve(each, shape=shape, count=left - unknown))
        unknown = max(unknown - left, 0)
    return from_pod_sets(job, pod_sets, priority, urgent)


def from_pod_sets(
    job: Job, pod_sets: Sequence[PodSet], priority: int, urgent: bool, owner: str = ""
) -> JobDemand:
    if not pod_sets:
        return PER_POD
    demand = Demand(job.key, job.title, owner or job.key, tuple(pod_sets), urgent)
    return attrs.evolve(demand, priority=priority, refused=job.refused > 0)


def _scheduling_order(kind: PodSignature) -> tuple[bool, int, int, str, int]:
    shape = kind.pod.shape
    unbound = bool(shape.volumes and shape.volumes.unbound)
    # The hash only keeps the order, and so the demand, the same whichever pod changed last.
    return unbound, -kind.priority, sum(devices(shape.requests).values()), kind.role, hash(kind)


def _pod_set(kind: PodSignature, count: int, placed: int) -> PodSet:
    """Fractions fill the card that the job's others are on, and then one card after another."""
    if kind.per_card == 1:
        return attrs.evolve(kind.pod, count=count)
    shape, held = kind.pod.shape, devices(kind.pod.shape.requests)
    cards = math.ceil((placed + count) / kind.per_card) - math.ceil(placed / kind.per_card)
    sharers = math.ceil(count / cards) if cards else 1
    requests = {name: n * sharers for name, n in shape.requests.items() if name not in held}
    shape = attrs.evolve(shape, requests=requests | held if cards else requests)
    return attrs.evolve(kind.pod, shape=shape, count=cards or count)
