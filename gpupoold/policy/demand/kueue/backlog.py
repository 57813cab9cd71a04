"""Keeps Kueue's queued Workloads in order, and knows which queues an event calls to judge again."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import attrs

from gpupoold.api.records.kueue import ClusterQueue, LocalQueue, Verdict, Workload
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.policy.demand.gangs import SharedObjects
from gpupoold.policy.demand.kueue.assignments import Assigner, Assignment, as_told
from gpupoold.policy.demand.kueue.queues import Member, Queues
from gpupoold.policy.demand.kueue.quota import Quotas, Usage
from gpupoold.policy.demand.stale import Stale
from gpupoold.policy.state.set_aside import SetAside

# Only so many of a queue's first Workloads are looked at, and as many of those that Kueue found
# no room for. So an event costs the same behind a backlog of any length.
WINDOW = 256
_AT_ONCE = 4  # of the queues that can wait, in one refresh
_ORDER = attrgetter("order")


class Changes(NamedTuple):
    """The names of some assignments."""

    came_or_went: list[str]
    changed: list[str]


@attrs.define
class _Line:
    """The Workloads of one LocalQueue, in order."""

    pending: list[Workload] = attrs.Factory(list)
    without_room: list[Workload] = attrs.Factory(list)  # a part of those


class Backlog:
    """Keeps `shared[Assignment]` up to date. Events only mark queues; `refresh` does the work."""

    def __init__(self, shared: SharedObjects, set_aside: SetAside) -> None:
        self.queues = Queues(shared)
        self._shared = shared
        self._set_aside = set_aside
        self._cohorts_known = True
        self._lines: dict[str, _Line] = {}  # by LocalQueue
        self._usage: dict[str, Usage] = {}  # by ClusterQueue
        self._stale: set[str] = set()  # LocalQueues
        self._stale_usage: set[str] = set()
        # The rest is by the queue that a line is judged in: its ClusterQueue, or else itself.
        # Their names never clash, since only a LocalQueue's has a slash.
        self._judged_in: dict[str, str] = {}
        self._lines_of = defaultdict[str, set[str]](set)
        self._assigners: dict[str, Assigner] = {}
        self._lined_up: set[str] = set()  # whose assigners have their present Workloads
        self._later = Stale()
        self._picked: dict[str, list[Assignment]] = {}
        self._published: dict[str, dict[str, Assignment]] = {}

    @property
    def is_behind(self) -> bool:
        return bool(self._later)

    def changed(self, record: SchedulerObject, step: int) -> None:
        """Takes in one of Kueue's objects that came (1) or went (-1)."""
        if isinstance(record, LocalQueue):
            self._stale.add(record.name)
        elif not isinstance(record, Workload):
            self._reconfigure()
        elif record.admission:
            name = record.admission.cluster_queue
            usage = self._usage.setdefault(name, Usage())
            (usage.add if step > 0 else usage.remove)(record)
            if not usage.workloads:
                del self._usage[name]
            self._stale_usage.add(name)
        elif record.templates and not record.held:
            self._line_up(record, step)

    def set_forbidden(self, resources: Container[str]) -> None:
        """A cohort's own quota can be most of what its queues have."""
        if self._cohorts_known != (known := "cohorts.kueue.x-k8s.io" not in resources):
            self._cohorts_known = known
            self._reconfigure()

    def _reconfigure(self) -> None:
        self.queues = Queues(self._shared)
        self._assigners.clear()
        self._stale.update(self._lines)

    def _line_up(self, workload: Workload, step: int) -> None:
        line = self._lines.setdefault(workload.queue, _Line())
        for each in (line.pending, line.without_room)[: 1 + (workload.verdict is Verdict.NO_ROOM)]:
            index = bisect_left(each, workload.order, key=_ORDER)
            if step > 0:
                each.insert(index, workload)
            else:
                del each[each.index(workload, index)]
            if index < WINDOW:
                self._stale.add(workload.queue)
        if not line.pending:
            del self._lines[workload.queue]

    def refresh(self, *, all_queues: bool) -> Changes:
        if not (self._stale or self._stale_usage or self._later):
            return Changes([], [])
        members = self.queues.members
        stale = {queue for line in self._stale for queue in self._rejoin(line)}
        self._lined_up -= stale
        for root in {members[name].root for name in self._stale_usage if name in members}:
            stale.update(each.name for each in root.cluster_queues() if each.name in self._lines_of)
        self._stale, self._stale_usage = set(), set()
        # An assignment that is out of date can cost a drain. One that is late costs a moment.
        self._later.add(stale - self._picked.keys())
        stale &= self._picked.keys()
        stale.update(self._later.take(None if all_queues else _AT_ONCE))
        trees = {members[name].root for name in stale if name in members}
        quotas = {root: Quotas(root, self._usage) for root in trees}
        for name in stale:
            self._picked.pop(name, None)
            with self._set_aside.guard("job", name, f"Kueue queue {name}"):
                member = members.get(name)
                if found := self._pick(member, quotas[member.root]) if member else self._told(name):
                    self._picked[name] = found
        groups = [[each.name for each in root.cluster_queues()] for root in trees]
        return self._publish(groups + [[name] for name in stale if name not in members])

    def _rejoin(self, line: str) -> Iterator[str]:
        """Yields the queue that the line was judged in, and the one that it is judged in now."""
        if before := self._judged_in.pop(line, None):
            self._lines_of[before].remove(line)
            if not self._lines_of[before]:
                del self._lines_of[before]
            yield before
        local = self._shared[LocalQueue].get(line)
        if line in self._lines and not (local and local.stopped):
            queue = self._shared[ClusterQueue].get(local.cluster_queue) if local else None
            name = queue.name if queue and self._can_reckon(queue) else line
            self._judged_in[line] = name
            self._lines_of[name].add(line)
            yield name

    def _can_reckon(self, queue: ClusterQueue) -> bool:
        known = queue.flavors <= self.queues.flavors.keys()
        return not queue.active or (known and (self._cohorts_known or not queue.parent))

    def _told(self, name: str) -> list[Assignment]:
        line = self._lines[name] if self._judged_in.get(name) == name else _Line()
        return [as_told(self.queues, each) for each in line.without_room[:WINDOW]]

    def _pick(self, member: Member, quotas: Quotas) -> list[Assignment]:
        name = member.record.name
        assigner = self._assigners.pop(name, None) or Assigner(self.queues, member)
        if not (lines := [self._lines[line] for line in self._lines_of.get(name, ())]):
            return []
        self._assigners[name] = assigner
        if name not in self._lined_up:
            first = _first([each.pending for each in lines])
            without_room = _first([each.without_room for each in lines])
            assigner.line_up(first + [w for w in without_room if w.order > first[-1].order])
            self._lined_up.add(name)
        backlogs = sum(each.name in self._lines_of for each in quotas.root.cluster_queues())
        return list(assigner.assign(quotas, backlogs))

    def _publish(self, groups: list[list[str]]) -> Changes:
        """Each group is the queues of one cohort.

        A quota that has enough for all is left out, or every admission would change every demand.
        """
        old, new = dict[str, Assignment](), dict[str, Assignment]()
        for names in groups:
            quotas = [
                q for name in names for each in self._picked.get(name, ()) for q in each.quotas
            ]
            asked = Counter[str]()
            for quota in quotas:
                asked[quota.name] += quota.asked
            scarce = {quota.name for quota in quotas if asked[quota.name] > quota.left}
            for name in names:
                old |= self._published.pop(name, {})
                for each in self._picked.get(name, ()):
                    kept = tuple(quota for quota in each.quotas if quota.name in scarce)
                    new[each.name] = attrs.evolve(each, quotas=kept)
                    self._published.setdefault(name, {})[each.name] = new[each.name]
        assignments = self._shared[Assignment]
        for name in old.keys() - new.keys():
            assignments.pop(name, None)
        assignments |= new
        both = [name for name in new if name in old]
        came_or_went = [*(name for name in new if name not in old), *(old.keys() - new.keys())]
        return Changes(came_or_went, [n for n in both if _stated(old[n]) != _stated(new[n])])


def _stated(assignment: Assignment) -> tuple[Assignment, list[int]]:
    return assignment, [each.left for each in assignment.quotas]


def _first(lines: list[list[Workload]]) -> list[Workload]:
    return list(islice(heapq.merge(*lines, key=_ORDER), WINDOW))
