"""What the dialects have in common: a job's pods, and the demand of those that start together."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

import attrs

from gpupoold.api.records import Labels, Resources, Tenant
from gpupoold.api.records.demand import Demand, PodSet, TopologyRequest
from gpupoold.api.records.schedulers import Group, Scheduler


class Alone(Enum):
    ALONE = "the job needs no more pods at once, so each that waits is a demand of its own"


ALONE = Alone.ALONE
Outcome = Demand | Alone | None


class Membership(NamedTuple):
    scheduler: Scheduler
    name: str
    role: str = ""


class Seat(NamedTuple):
    """What interchangeable pods of a job have in common."""

    role: str
    priority: int
    pod: PodSet
    per_card: int = 1  # how many of them share a card


@attrs.define
class Job:
    """Tallies, so that a gang of any size costs no more to judge than its few kinds of pod."""

    key: str
    scheduler: Scheduler
    namespace: str
    name: str
    objects: dict[str, Group] = attrs.field(factory=dict)  # by kind
    unbound: dict[str, Tenant] = attrs.field(factory=dict)  # by UID
    ready: Counter[Seat] = attrs.field(factory=Counter)  # pods that wait for nothing but room
    placed: Counter[str] = attrs.field(factory=Counter)  # bound or nominated pods, by role
    nodes: Counter[str] = attrs.field(factory=Counter)  # the same pods, by node
    held: int = 0  # pods that are gated, or wait for quota
    refused: int = 0  # ready pods that their scheduler has turned down
    stranded: int = 0  # those of them that it will not preempt for either
    outcome: Outcome = None  # the last one

    @property
    def pods(self) -> int:
        return self.ready.total() + self.placed.total()

    @property
    def sample(self) -> Tenant | None:
        return next(reversed(self.unbound.values()), None)

    @property
    def annotations(self) -> Labels:
        return self.sample.annotations if self.sample else {}

    @property
    def demanding(self) -> bool:
        return isinstance(self.outcome, Demand)


def gang(job: Job, group: Group | None, *, urgent: bool) -> Outcome:
    """The pods that the job lacks to reach its group's minimum."""
    if group:
        return at_least(job, group.minimum, group.roles, urgent=urgent, together=group.together)
    # The group may be on its way, or unreadable. It gets a few seconds, and then every pod counts.
    return at_least(job, job.pods + job.held, {}, urgent=False)


def at_least(
    job: Job, minimum: int, roles: Mapping[str, int], *, urgent: bool, together: str = ""
) -> Outcome:
    seats = sorted(job.ready, key=_scheduling_order)
    taken = Counter[Seat]()

    def take(count: int, among: Iterable[Seat]) -> bool:
        for seat in among:
            if (more := min(count, job.ready[seat] - taken[seat])) > 0:
                taken[seat] += more
                count -= more
        return count <= 0

    complete = all(
        take(count - job.placed[role], (seat for seat in seats if seat.role == role))
        for role, count in roles.items()
    ) and take(minimum - job.placed.total() - taken.total(), seats)
    if not complete:
        return None
    if not taken:
        return ALONE
    tie = TopologyRequest(together, node=next(iter(job.nodes), "")) if together else None
    members = tuple(
        attrs.evolve(_members(seat, taken[seat], job.placed[seat.role]), topology=tie)
        for seat in seats
        if taken[seat]
    )
    # Some schedulers wrap each replica of a Deployment in a group of its own.
    lone = job.sample.waiting if job.sample and job.pods == 1 else None
    return _demand(job, members, seats[0].priority, urgent, lone.owner if lone else "")


def unborn(job: Job, group: Group, templates: Mapping[str, PodSet], *, urgent: bool) -> Outcome:
    """The job's demand by its templates, less the pods that already have their room."""
    strays = sum(count for role, count in job.placed.items() if role not in templates)
    members = []
    for role, each in templates.items():
        left = max(each.count - job.placed[role], 0)
        if left > strays:
            members.append(attrs.evolve(each, count=left - strays))
        strays = max(strays - left, 0)
    if not members:
        return ALONE
    return _demand(job, tuple(members), group.priority, urgent)


def devices(requests: Resources) -> dict[str, int]:
    return {name: amount for name, amount in requests.items() if "/" in name}


def _demand(
    job: Job, members: tuple[PodSet, ...], priority: int, urgent: bool, owner: str = ""
) -> Demand:
    name = f"{job.scheduler} job {job.namespace}/{job.name}"
    family = owner or job.key
    return Demand(job.key, name, family, members, urgent, priority=priority)


def _scheduling_order(seat: Seat) -> tuple[int, int, str, int]:
    # The hash only keeps the order, and so the demand, the same whichever pod changed last.
    return -seat.priority, sum(devices(seat.pod.shape.requests).values()), seat.role, hash(seat)


def _members(seat: Seat, count: int, placed: int) -> PodSet:
    """Fractions fill the card that their fellows are on, and then one card after another."""
    if seat.per_card == 1:
        return attrs.evolve(seat.pod, count=count)
    shape, held = seat.pod.shape, devices(seat.pod.shape.requests)
    cards = math.ceil((placed + count) / seat.per_card) - math.ceil(placed / seat.per_card)
    sharers = math.ceil(count / cards) if cards else 1
    requests = {name: n * sharers for name, n in shape.requests.items() if name not in held}
    shape = attrs.evolve(shape, requests=requests | held if cards else requests)
    return attrs.evolve(seat.pod, shape=shape, count=cards or count)
