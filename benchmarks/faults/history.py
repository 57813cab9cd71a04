"""Everything that the checker is given: what was stored, what was asked, what clients got."""

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

import attrs

from benchmarks.faults.world import Pod, World
from gpupoold.api.names import DrainReason
from tests.support.audit import Write

KEPT_FOR_NEXT_TRY = 120  # seconds for which the operator keeps a rejected pod's room
_STALE_READ = 30.0  # no create follows its read by this much, even across a freeze


@attrs.frozen
class Read:
    """An operator asked the API server for a pool. The answer was no older than `revision`."""

    user: str
    pool: str
    at: float
    revision: int


@attrs.frozen
class Fault:
    kind: str
    began: float
    ended: float
    hit: bool


@attrs.frozen
class Calm:
    """The end of a spell without faults. Both operators had heard of everything before `since`."""

    since: int
    revision: int
    at: float
    seconds: float = 0
    uncounted: int = 0  # requests that clients saw cut short, and the gateway's metrics lack


@attrs.frozen
class Doubt:
    """A spell in which the operators could not lend, and knew it, or were both down."""

    kind: str
    began: float
    ended: float
    revision: int  # at its end
    operators_down: bool = False
    tenant: str = ""  # that came during it
    slow: frozenset[str] = frozenset()  # borrowers in its way that leave only by force


class Ending(StrEnum):
    COMPLETE = "complete"
    CUT_SHORT = "cut short"  # cleanly, and with the right text so far
    REFUSED = "refused"  # with 503 and Retry-After
    UNANSWERED = "unanswered"
    BROKEN = "broken"
    GARBLED = "garbled"


@attrs.frozen
class Request:
    began: float
    ended: float
    workload: str
    ending: Ending
    detail: str = ""


@attrs.frozen
class Rejection:
    """A kubelet failed a tenant's pod for lack of room."""

    pod: Pod
    at: float
    revision: int


@attrs.frozen
class Change:
    before: World
    after: World
    pod: Pod


@attrs.define
class History:
    """Times are Unix times, all from this machine's clock."""

    worlds: list[World] = attrs.Factory(lambda: [World()])
    writes: list[Write] = attrs.Factory(list)  # the audit log
    operators: frozenset[str] = frozenset()  # their users
    hub: bool = False  # whether one assigns the replicas
    reads: list[Read] = attrs.Factory(list)
    posts: list[tuple[str, float, Pod]] = attrs.Factory(list)  # creates, as each operator sent them
    serving: dict[str, float] = attrs.Factory(dict)  # when each borrower first took a request
    rejections: list[Rejection] = attrs.Factory(list)
    requests: list[Request] = attrs.Factory(list)
    faults: list[Fault] = attrs.Factory(list)
    calms: list[Calm] = attrs.Factory(list)
    doubts: list[Doubt] = attrs.Factory(list)

    def between(self, first: int, last: int) -> list[World]:
        """Every state of the cluster from one revision to another, both included."""
        start, end = (
            bisect.bisect_right(self.worlds, each, key=lambda world: world.revision)
            for each in (first, last)
        )
        return self.worlds[max(min(start, end) - 1, 0) : end]

    def at(self, revision: int) -> World:
        return self.between(revision, revision)[0]

    def last_calm(self, revision: int) -> Calm:
        earlier = (calm for calm in reversed(self.calms) if calm.revision <= revision)
        return next(earlier, Calm(0, 0, -math.inf))

    def changes(self) -> Iterator[Change]:
        """Each new state of a pod. One that goes without a grace period ends as deleting too."""
        for before, after in itertools.pairwise(self.worlds):
            for name in after.pods.keys() | before.pods.keys():
                pod = after.pods.get(name) or attrs.evolve(before.pods[name], deleting=True)
                if pod != before.pods.get(name):
                    yield Change(before, after, pod)

    def first(self, verb: str) -> dict[str, Write]:
        """By pod, the first create or delete that was granted, whoever asked."""
        writes = (
            w for w in self.writes if (w.verb, w.resource, w.subresource) == (verb, "pods", "")
        )
        granted = sorted((w for w in writes if w.granted), key=lambda w: -w.received)
        return {write.name: write for write in granted}

    def last_read(self, create: Write, pool: str) -> Read | None:
        own = (r for r in reversed(self.reads) if (r.user, r.pool) == (create.user, pool))
        return next((r for r in own if 0 <= create.received - r.at < _STALE_READ), None)

    def sent(self, user: str, began: float, ended: float) -> list[Pod]:
        return [pod for who, at, pod in self.posts if who == user and began <= at <= ended]

    def lost_creates(self, user: str, began: float, ended: float) -> list[Pod]:
        """Those that the operator sent then, and that the API server has no record of."""
        logged = {w.name for w in self.writes if (w.verb, w.resource) == ("create", "pods")}
        return [pod for pod in self.sent(user, began, ended) if pod.name not in logged]

    def abandoned(self, at: float, revision: int) -> Iterator[Pod]:
        """The pods that were rejected shortly before then, and had no next try."""
        for rejection in self.rejections:
            # The operator may have heard of it late.
            if 0 <= at - rejection.at < KEPT_FOR_NEXT_TRY + _STALE_READ:
                then, *later = self.between(rejection.revision, revision)
                new = (pod for w in later for pod in w.tenants if pod.name not in then.pods)
                if not any(pod.job and pod.job == rejection.pod.job for pod in new):
                    yield rejection.pod

    def reasons(self) -> dict[str, tuple[str, str]]:
        """The reason of each drain's Event, if the operator wrote one, and its pod or job."""
        deletes, found = self.first("delete"), {}
        jobs = {change.pod.name: change.pod.job for change in self.changes()}
        sent = Counter()
        for write in self.writes:
            if write.verb == "delete" and (write.request or {}).get("gracePeriodSeconds") != 0:
                sent[write.user, write.name] += 1
            if write.resource == "events" and write.user in self.operators and write.request:
                reason, message = write.request["reason"], write.request["message"]
                drain = deletes.get(message.partition(" ")[0])
                ours = reason in set(DrainReason) and drain and drain.user == write.user
                # After a second delete, it may tell of what was decided in a later term as leader.
                if ours and sent[write.user, drain.name] == 1:
                    tenant = "".join(re.findall(r": for .*?default/([\w-]+)", message))
                    found.setdefault(drain.name, (reason, jobs.get(tenant) or tenant))
        return found

    def during(self, began: float, ended: float) -> set[str]:
        """The kinds of fault that overlapped a span of time."""
        return {f.kind for f in self.faults if f.hit and f.began <= ended and began <= f.ended}


@attrs.frozen
class Violation:
    promise: int
    what: str


@attrs.define
class Verdict:
    violations: list[Violation] = attrs.Factory(list)
    allowances: Counter[str] = attrs.Factory(Counter)  # what passed only by one, for each
    judged: Counter[str] = attrs.Factory(Counter)

    def broke(self, promise: int, what: str) -> None:
        self.violations.append(Violation(promise, what))
