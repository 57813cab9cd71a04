"""Shares the idle GPUs among the workloads: starts, displacements and replacements."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.start import Start, Workload
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.placement import Candidate, Placer
from gpupoold.policy.lending.rollout import (
    Replicas,
    has_recovered,
    is_rolled_out,
    next_revision,
    plan_replacement,
)
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import in_victim_order, select_victims
from gpupoold.policy.state.ledger import Drain

_IN_FLIGHT = 32  # starts that the watch has not shown yet; it also bounds the work of one plan


class Plan:
    """Gives one replica at a time to the highest QoS, and within it to whoever has fewest GPUs.

    A workload whose room is still draining takes its turn all the same, so that nobody later in
    the order gets that room first. That is what keeps a displacement from being undone.
    """

    def __init__(self, snapshot: Snapshot, protected: Protected, suffixes: Iterator[str]) -> None:
        """The drains of `enforce_limits` must be in the ledger already."""
        self.starts: list[Start] = []
        self.drains: dict[str, Drain] = {}
        self.unplaced: dict[str, Cause] = {}  # why each workload that is short gets no more
        self.wake = math.inf
        self._snapshot = snapshot
        self._wanted = snapshot.desired.wanted
        self._placer = Placer(snapshot, protected)
        self._suffixes = suffixes
        self._changing: set[str] = set()  # workloads that gain or lose a replica
        borrowers, unseen = defaultdict(list), 0
        for borrower in snapshot.ledger.live.values():
            borrowers[borrower.workload].append(borrower)
            unseen += not borrower.uid
        self._replicas = {
            name: Replicas.of(borrowers[name], wanted.workload.revision)
            for name, wanted in self._wanted.items()
        }
        self.rolled_out = {  # no earlier revision need be kept for these
            name: wanted.workload
            for name, wanted in self._wanted.items()
            if is_rolled_out(wanted, self._replicas[name])
        }
        self.recovered = [  # from their last error
            name
            for name, error in snapshot.health.errors.items()
            if (wanted := self._wanted.get(name))
            and has_recovered(wanted, self._replicas[name], error.borrower.revision)
        ]
        if self._add_replicas(_IN_FLIGHT - unseen):
            self._replace_outdated()
        self.wake = min(self.wake, self._placer.wake)

    def _add_replicas(self, most: int) -> bool:
        """Returns whether every workload has had all of its turns."""
        set_aside, short = self._snapshot.set_aside, set(filter(self._is_short, self._wanted))
        set_aside.keep_only("replicas", short)
        turns = sorted(map(self._turn, short))
        while turns and len(self.starts) + len(self.drains) < most:
            *_, name = heapq.heappop(turns)
            with set_aside.guard("replicas", name, f"workload {name}"):
                if self._add_replica(name) and self._is_short(name):
                    heapq.heappush(turns, self._turn(name))
        return not turns

    def _replace_outdated(self) -> None:
        snapshot = self._snapshot
        for drain in snapshot.ledger.drains.values():
            if drain.reason is DrainReason.SPEC_CHANGED:
                self._changing.add(drain.borrower.workload)
        snapshot.set_aside.keep_only("rollout", self._wanted)
        for name, wanted in self._wanted.items():
            if name not in self._changing:
                with snapshot.set_aside.guard("rollout", name, f"workload {name}"):
                    if old := plan_replacement(
                        snapshot, wanted, self._replicas[name], self._placer
                    ):
                        self.drains[old.borrower.name] = old

    def _is_short(self, name: str) -> bool:
        return self._replicas[name].count < self._wanted[name].replicas

    def _turn(self, name: str) -> tuple[int, int, str]:
        return -self._priority(name), self._replicas[name].gpus, name

    def _add_replica(self, name: str) -> bool:
        snapshot, placer = self._snapshot, self._placer
        wanted, replicas = self._wanted[name], self._replicas[name]
        for revision in filter(None, (wanted.workload, wanted.stable)):
            if failures := snapshot.health.failures(revision):
                ahead = (t for t in (failures.retry_at, failures.displace_at) if t > snapshot.now)
                self.wake = min(self.wake, next(ahead, math.inf))
        workload = next_revision(snapshot, wanted, replicas)
        if isinstance(workload, Cause):
            self.unplaced[name] = workload
            return False
        if place := placer.find(workload):
            self.starts.append(place.start(snapshot, workload, next(self._suffixes)))
        elif place := placer.find(workload, after_drains=True) or self._displace(workload):
            self.unplaced[name] = Why.AWAITING_DRAIN()
        else:
            self.unplaced[name] = placer.why_not(workload)
            return False
        placer.take(place)
        self._changing.add(name)
        replicas.count += 1
        replicas.gpus += place.size.gpus
        replicas.updated += workload is wanted.workload
        return True

    def _displace(self, workload: Workload) -> Candidate | None:
        """Takes room from a lower QoS, or from an equal that would still have as many GPUs."""
        mine, priority = self._replicas[workload.name], workload.qos.priority
        failures = self._snapshot.health.failures(workload)
        if failures and self._snapshot.now < failures.displace_at:
            return None
        if mine.count and not mine.ready:
            return None  # one replica must show that it works before more borrowers pay for it
        yielding = {
            name: theirs
            for name, theirs in self._replicas.items()
            if (level := self._priority(name)) <= priority
            and theirs is not mine
            and theirs.gpus > (mine.gpus + 1 if level == priority else 0)
        }
        by_node = defaultdict[str, list[Borrower]](list)
        for borrower in self._victim_order if yielding else ():
            if borrower.workload not in yielding or borrower.name in self.drains:
                continue
            if not (place := self._placer.in_place_of(workload, borrower)):
                continue
            here = by_node[borrower.node]
            loss = sum(b.gpus for b in (borrower, *here) if b.workload == borrower.workload)
            poorer = yielding[borrower.workload].gpus - loss < mine.gpus + place.size.gpus
            if poorer and self._priority(borrower.workload) == priority:
                continue
            here.append(borrower)
            shortage = self._placer.shortage(place, after_drains=True)
            victims = select_victims(shortage, here)
            if shortage.is_met():
                for victim in victims:
                    self.drains[victim.name] = Drain(victim, Why.DISPLACED(workload.name))
                    self._placer.free(victim)
                    self._changing.add(victim.workload)
                    self._replicas[victim.workload].gpus -= victim.gpus
                return place
        return None

    def _priority(self, name: str) -> int:
        return self._wanted[name].workload.qos.priority

    @cached_property
    def _victim_order(self) -> list[Borrower]:
        return in_victim_order(self._snapshot.ledger.live.values())
