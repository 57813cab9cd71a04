"""Picks the queued Workloads that Kueue would admit if its topologies had the room.

Kueue's own word is not enough. It says nothing of the Workloads behind a like one, or behind the
head of a StrictFIFO queue, and of the others only what it found in the last flavor that it tried.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from gpupoold.api.records.demand import Quota
from gpupoold.api.records.kueue import ClusterQueue, Verdict, Workload
from gpupoold.api.records.schedulers import Scheduler, Shared
from gpupoold.policy.demand.kueue import flavors
from gpupoold.policy.demand.kueue.flavors import Choice, FlavorsByPodSet
from gpupoold.policy.demand.kueue.queues import Member, Queues
from gpupoold.policy.demand.kueue.quota import Left, Quotas
from gpupoold.policy.demand.reshape import devices

# Those that the quota has enough for may fit no node. So this many more kinds of Workload are
# picked from next in line, and as many of the smallest. A cohort's queues share the number.
SPARE, _FEWEST_SPARE = 16, 2
# Likewise for those that Kueue has found no room for, among the queues that have a backlog. Each
# admission in the cohort costs a look at all that are picked, and every reclaim waits for that.
SPARE_WITHOUT_ROOM, _FEWEST_WITHOUT_ROOM = 256, 4


@attrs.frozen
class Assignment(Shared):
    """The flavors that a queued Workload has the quota for. Named NAMESPACE/NAME."""

    scheduler = Scheduler.KUEUE
    flavors: FlavorsByPodSet
    verdict: Verdict  # on it, or on one that it waits behind
    quotas: tuple[Quota, ...] = ()
    victims: frozenset[str] = frozenset()  # the Workloads that Kueue may preempt for it
    after: str = ""  # the one before it in a StrictFIFO queue


def as_told(queues: Queues, workload: Workload) -> Assignment:
    """Without its ClusterQueue, there is only Kueue's word to go by."""
    return Assignment(_name(workload), flavors.from_message(queues, workload), workload.verdict)


class _Kind(NamedTuple):
    """Like Workloads. Kueue judges one of them for all, and so does this."""

    judged: Workload
    choices: list[Choice]
    devices: int  # in one pod, at most


class Assigner:
    """For one ClusterQueue, until the configuration changes."""

    def __init__(self, queues: Queues, member: Member) -> None:
        assert isinstance(member.record, ClusterQueue)
        self._queues, self._member, self._queue = queues, member, member.record
        self._workloads: Sequence[Workload] = ()
        self._kinds: dict[int, _Kind] = {}  # by scheduling hash, in the order of their first
        self._smallest: list[int] = []
        self._oldest: dict[int, Workload] = {}  # by priority
        self._spare = max(SPARE // sum(1 for _ in member.root.cluster_queues()), _FEWEST_SPARE)

    def line_up(self, workloads: Sequence[Workload]) -> None:
        """Takes the queue's Workloads in order, and works out all that quota has no part in."""
        if not (self._queue.active and flavors.in_topology(self._queues, self._queue.flavors)):
            return
        judged: dict[int, Workload] = {}
        for each in workloads:
            if each.verdict > judged.setdefault(each.scheduling_hash, each).verdict:
                judged[each.scheduling_hash] = each
        kinds = self._kinds = {key: self._kind(each) for key, each in judged.items()}
        self._smallest = heapq.nsmallest(self._spare, kinds, key=lambda key: kinds[key].devices)
        self._oldest = {each.priority: each for each in reversed(workloads)}
        self._workloads = workloads

    def assign(self, quotas: Quotas, backlogs: int) -> Iterator[Assignment]:
        """`backlogs` is how many queues of its cohort have Workloads waiting."""
        without_room = max(SPARE_WITHOUT_ROOM // backlogs, _FEWEST_WITHOUT_ROOM)
        found, strict = self._by_kind(quotas, without_room), self._queue.strict_fifo
        taken = defaultdict[int, Counter[str]](Counter)  # by its kind, or by all if it is strict
        blocked, ahead, after = False, Verdict.NONE, ""
        for workload in self._workloads if found else ():
            assignment = found.get(key := workload.scheduling_hash)
            if not (assignment and _take(assignment.quotas, taken[0 if strict else key])):
                blocked = strict
            elif not blocked or workload.verdict is not Verdict.NONE:  # it may be Kueue's head
                after = "" if workload.verdict is Verdict.NO_ROOM else after
                ahead = max(ahead, assignment.verdict) if strict else assignment.verdict
                if any(flavors.in_topology(self._queues, f) for f in assignment.flavors.values()):
                    yield attrs.evolve(assignment, name=_name(workload), verdict=ahead, after=after)
                    after = _name(workload) if strict else ""

    def _by_kind(self, quotas: Quotas, without_room: int) -> dict[int, Assignment]:
        found, spare, taken = {}, 0, Counter[str]()
        lefts: dict[int, Left] = {}  # by priority
        for key, kind in self._kinds.items():
            told = kind.judged.verdict is Verdict.NO_ROOM
            if spare >= (without_room if told else self._spare) and key not in self._smallest:
                continue
            if (priority := kind.judged.priority) not in lefts:
                lefts[priority] = Left(quotas, self._member, self._queue, self._oldest[priority])
            if assignment := self._assignment(kind, lefts[priority], quotas):
                found[key] = assignment
                spare += not _take(assignment.quotas, taken)
        return found

    def _kind(self, judged: Workload) -> _Kind:
        if (known := self._kinds.get(judged.scheduling_hash)) and known.judged is judged:
            return known
        most = max(sum(devices(each.shape.requests).values()) for each in judged.templates.values())
        return _Kind(judged, flavors.choices(self._queues, self._queue, judged), most)

    def _assignment(self, kind: _Kind, left: Left, quotas: Quotas) -> Assignment | None:
        chosen, verdict = flavors.within_quota(kind.choices, left), kind.judged.verdict
        if chosen is None and kind.judged.replaces and verdict is Verdict.NO_ROOM:
            return as_told(self._queues, kind.judged)  # Kueue charges it only the difference
        if chosen is None or verdict is Verdict.UNCOVERED:
            return None
        limits = flavors.quotas_of(chosen, left, quotas, self._member)
        return Assignment("", flavors.placing(self._queues, chosen), verdict, limits, left.victims)


def _name(workload: Workload) -> str:
    return f"{workload.namespace}/{workload.name}"


def _take(quotas: tuple[Quota, ...], taken: Counter[str]) -> bool:
    """Adds to what is taken, unless that would be too much."""
    if any(taken[each.name] + each.asked > each.left for each in quotas):
        return False
    for each in quotas:
        taken[each.name] += each.asked
    return True
