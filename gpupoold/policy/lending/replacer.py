"""Replaces each workload's outdated borrowers one at a time, the new one first where it can.

The replica that is started above `replicas` is a surge. `limits` drains the old one for it.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.start import Start, Workload
from gpupoold.policy.lending.desired import Wanted
from gpupoold.policy.lending.outdated import HURRY, Replacement, due_replacements, enabled
from gpupoold.policy.lending.placement import Candidate, Placer
from gpupoold.policy.lending.rollout import TRIES, Replicas
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.spread import only_node
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.ledger import Drain

# Between two moves of a workload to a second node, or a tenant who comes and goes there would
# find a new borrower in the way each time.
_BETWEEN_MOVES = 600.0

Step = Drain | tuple[Workload, Candidate]


class Replacer:
    """It comes after every workload that is short has had its turn, and uses what is left."""

    def __init__(
        self,
        snapshot: Snapshot,
        placer: Placer,
        replicas: Mapping[str, Replicas],
        surges: Iterable[Borrower],
        starts: Iterable[Start],
        displace_batch_work: Callable[[Workload], object],
    ) -> None:
        self._displace_batch_work = displace_batch_work
        self.wake = math.inf
        self._snapshot, self._placer, self._replicas = snapshot, placer, replicas
        self._health = snapshot.health
        drains = [each for each in snapshot.ledger.drains.values() if not each.stuck]
        self._leaving = {each.borrower.workload for each in drains}
        # Pools in which a GPU is on loan to a surge, and those in which a workload is down.
        self._surging = {each.pool for each in surges}
        self._down = {d.borrower.pool for d in drains if d.reason is DrainReason.SPEC_CHANGED}
        down = {
            name
            for name, wanted in snapshot.desired.wanted.items()
            if not (replicas[name].ready or self._health.failures(wanted.workload))
        }
        live = snapshot.ledger.replicas
        self._down |= {each.pool for name in down for each, _ in live.of(name).kinds()}
        self._down |= {each.pool.name for each in starts if each.workload.name in down}

    def next_step(self, wanted: Wanted) -> Step | None:
        """A surge to start, or else a borrower to drain so that its successor can have a place."""
        name = wanted.workload.name
        replicas = self._replicas[name]
        starting = replicas.updated > replicas.updated_ready or replicas.count > wanted.replicas
        # A pod that may yet be refused must not pass for one whose drain frees room in a quota.
        if starting or replicas.unseen or name in self._leaving:
            return None
        promoting = False  # the next replica that is missing would get the present spec
        for each in due_replacements(self._snapshot, wanted):
            if each.cause.why is Why.SPEC_CHANGED:
                promoting = not self._health.failures(each.successor)
            elif each.old.ready and replicas.ready < replicas.count:
                return None
            # Replicas that it lacks only for batch work are no reason to go without a surge.
            has_no_spare = replicas.ready <= wanted.needed <= replicas.count
            full = replicas.count == wanted.replicas or has_no_spare
            if full and each.old.ready and self._may_surge(each, replicas):
                if place := self._place(each, replicas):
                    return self._surge(each, place)
                if self._awaits_room(each):
                    return None
            follows = each.successor is wanted.workload or not promoting
            if follows and self._may_drain(each, replicas, full):
                return self._drain(each)
        failures = self._health.failures(wanted.workload)
        halted = bool(failures and failures.overrun) and replicas.updated < enabled(wanted)
        self._health.quotas.set_halted(wanted.workload, halted)
        return None

    def _may_surge(self, replacement: Replacement, replicas: Replicas) -> bool:
        old, cause, successor, *_ = replacement
        failures, at = self._health.failures(successor), -math.inf
        if cause.why is Why.SPREAD:  # nothing is wrong, so this is not worth many tries
            if failures and failures.overrun:
                return False
            at = self._health.moved.get(successor.name, -math.inf) + _BETWEEN_MOVES
            at = max(at, failures.displace_at) if failures else at
        elif failures:
            # A refused pod costs nothing, so those are tried for as long as it takes.
            hopeless = failures.times >= TRIES and not (failures.refused or replicas.updated_ready)
            if hopeless and old.revision != successor.revision:
                return False
            at = failures.retry_at
        return self._has_come(at)

    def _place(self, replacement: Replacement, replicas: Replicas) -> Candidate | None:
        old, cause, successor, *_ = replacement
        if replacement.off_card:
            return self._placer.find(successor, off_card=replacement.off_card)
        if cause.why is Why.SPREAD:
            return self._placer.find(successor, apart_from=old.node)
        return self._placer.find_beside(successor, only_node(replicas.nodes, old), replacing=old)

    def _surge(self, replacement: Replacement, place: Candidate) -> Step | None:
        name = replacement.successor.name
        if place.awaits_turn or self._health.quotas.is_kept_from(name):
            return None
        if replacement.cause.why is Why.SPREAD:
            self._health.moved[name] = self._snapshot.now
        self._placer.take(replacement.successor, place)
        self._surging.add(place.pool.name)
        return replacement.successor, place

    def _awaits_room(self, replacement: Replacement) -> bool:
        """Whether a GPU will be free in moments, once a drain ends or a tenant is placed."""
        if replacement.cause.why is Why.SPREAD:
            return False
        successor = replacement.successor
        return bool(
            self._placer.find(successor, after_drains=True) or self._displace_batch_work(successor)
        )

    def _may_drain(self, replacement: Replacement, replicas: Replicas, full: bool) -> bool:
        old, cause, successor, *_ = replacement
        last = old.ready and replicas.ready == 1
        if cause.why is Why.SPREAD or (last and self._waits_its_turn(replacement)):
            return False
        # A model that has never started is judged by the one before it.
        specs = successor, self._snapshot.desired.wanted[successor.name].stable or successor
        if old.ready and any(self._snapshot.too_late(s, old.pool, old.grace) for s in specs):
            return False
        failures = self._health.failures(successor)
        if failures and not failures.overrun:
            # A surge has failed. Its next try takes an old replica's place only if it has to.
            retries = cause.why is Why.SPEC_CHANGED and failures.times < TRIES
            if last or not (retries and full and self._has_come(failures.retry_at)):
                return False
        place = self._placer.in_place_of(successor, old)
        if place:
            (shortage := self._placer.shortage(place, after_drains=True)).take(old)
        if not (place and shortage.is_met()):
            place = self._placer.find_without(successor, old)
        return bool(place and self._quota_allows(replacement, place, last))

    def _waits_its_turn(self, replacement: Replacement) -> bool:
        """A workload's last replica waits for the GPU that another's surge will give back.

        An edit of the pool concerns all of its workloads, which then go down one after another.
        """
        old, cause, _, slack, _ = replacement
        of_pool = cause.why in (Why.GRACE_SHORTENED, Why.CLOSE_CHANGED)
        busy = old.pool in self._surging or (of_pool and old.pool in self._down)
        return busy and slack > HURRY

    def _quota_allows(self, replacement: Replacement, place: Candidate, last: bool) -> bool:
        """Whether the successor will be admitted once the old one is gone, for all we can tell."""
        old, _, successor, *_ = replacement
        quotas, failures = self._health.quotas, self._health.failures(successor)
        had, needs = old.shape.requests, place.size.shape.requests
        stable = self._snapshot.desired.wanted[successor.name].stable or successor
        alike = stable.qos is successor.qos and all(n <= had.get(r, 0) for r, n in needs.items())
        risky = last and not alike and old.revision != successor.revision
        if not (overrun := failures and failures.overrun):
            return not risky or self._has_come(quotas.ask(successor, self._snapshot.now))
        # A refusal names only the first quota, and another may count what this one does not.
        if risky or quotas.is_kept_for(successor.name) or quotas.was_tried(successor, overrun):
            return False
        return overrun.is_ended_by(had, needs)

    def _drain(self, replacement: Replacement) -> Drain:
        old, cause, successor, *_ = replacement
        failures = self._health.failures(successor)
        overrun = failures.overrun if failures else None
        self._health.quotas.keep(old, successor, overrun, self._snapshot.now)
        self._down.add(old.pool)
        return Drain(old, cause)

    def _has_come(self, time: float) -> bool:
        if self._snapshot.now < time:
            self.wake = min(self.wake, time)
        return self._snapshot.now >= time
