"""Shares the idle GPUs among the workloads: starts, displacements and replacements."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.start import Start, Workload
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.placement import Placer, Spot
from gpupoold.policy.lending.rollout import Replicas, is_rolled_out, next_revision, plan_replacement
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.reclaim.victims import in_victim_order
from gpupoold.policy.state.ledger import Drain

AWAITING_DRAIN = "waiting for a drain to end, or for a tenant to be placed"
_IN_FLIGHT = 32  # starts that the watch has not shown yet; it also bounds the work of one plan


@attrs.frozen
class Plan:
    starts: list[Start]
    drains: list[Drain]
    unplaced: dict[str, str]  # why each workload that is short of replicas gets no more
    rolled_out: list[Workload]  # those that no earlier revision need be kept for
    wake: float  # monotonic


def plan_lending(
    snapshot: Snapshot, sizer: Sizer, protected: Protected, suffixes: Iterator[str]
) -> Plan:
    """The drains of `plan_departures` must be in the ledger already."""
    return _Planner(snapshot, Placer(snapshot, sizer, protected), suffixes).plan()


class _Planner:
    """Gives one replica at a time to the highest QoS, and within it to whoever has fewest GPUs.

    A workload whose room is still draining takes its turn all the same, so that nobody later in
    the order gets that room first. That is what keeps a displacement from being undone.
    """

    def __init__(self, snapshot: Snapshot, placer: Placer, suffixes: Iterator[str]) -> None:
        self._snapshot = snapshot
        self._wanted = snapshot.desired.wanted
        self._placer = placer
        self._suffixes = suffixes
        self._starts: list[Start] = []
        self._drains: dict[str, Drain] = {}
        self._unplaced: dict[str, str] = {}
        self._moving: set[str] = set()  # workloads that gain or lose a replica
        self._wake = math.inf
        self._allowance = _IN_FLIGHT
        borrowers = defaultdict(list)
        for borrower in snapshot.ledger.live.values():
            borrowers[borrower.workload].append(borrower)
            self._allowance -= not borrower.uid
        self._replicas = {
            name: Replicas.of(borrowers[name], wanted.workload.revision)
            for name, wanted in self._wanted.items()
        }

    def plan(self) -> Plan:
        rolled_out = [
            w.workload
            for w in self._wanted.values()
            if is_rolled_out(w, self._replicas[w.workload.name])
        ]
        turns = sorted(self._turn(name) for name in self._wanted if self._is_short(name))
        while turns and len(self._starts) + len(self._drains) < self._allowance:
            *_, name = heapq.heappop(turns)
            if self._add_replica(name) and self._is_short(name):
                heapq.heappush(turns, self._turn(name))
        self._moving |= {
            drain.borrower.workload
            for drain in self._snapshot.ledger.drains.values()
            if drain.reason is DrainReason.SPEC_CHANGED
        }
        for name, wanted in self._wanted.items():
            if name not in self._moving and not turns:
                drain = plan_replacement(self._snapshot, wanted, self._replicas[name], self._placer)
                if drain:
                    self._drains[drain.borrower.name] = drain
        wake = min(self._wake, self._placer.wake)
        return Plan(self._starts, list(self._drains.values()), self._unplaced, rolled_out, wake)

    def _is_short(self, name: str) -> bool:
        return self._replicas[name].count < self._wanted[name].replicas

    def _turn(self, name: str) -> tuple[int, int, str]:
        return -self._wanted[name].workload.qos.priority, self._replicas[name].gpus, name

    def _add_replica(self, name: str) -> bool:
        snapshot, placer = self._snapshot, self._placer
        wanted, replicas = self._wanted[name], self._replicas[name]
        for revision in filter(None, (wanted.workload, wanted.stable)):
            if failures := snapshot.health.failures(revision):
                ahead = (t for t in (failures.retry_at, failures.displace_at) if t > snapshot.now)
                self._wake = min(self._wake, next(ahead, math.inf))
        workload = next_revision(snapshot, wanted, replicas)
        if isinstance(workload, str):
            self._unplaced[name] = workload
            return False
        if spot := placer.find(workload):
            closes_at = snapshot.availability[spot.view.pool.name].closes_at
            pod = f"{name[:52].rstrip('.-')}-{next(self._suffixes)}"
            node = spot.site.info.name
            self._starts.append(Start(pod, workload, spot.view.pool, node, spot.size, closes_at))
        elif spot := placer.find(workload, after_drains=True) or self._displace(workload):
            self._unplaced[name] = AWAITING_DRAIN
        else:
            self._unplaced[name] = placer.why_not(workload)
            return False
        placer.take(spot)
        self._moving.add(name)
        replicas.count += 1
        replicas.gpus += spot.size.gpus
        replicas.updated += workload is wanted.workload
        return True

    def _displace(self, workload: Workload) -> Spot | None:
        """Takes room from a lower QoS, or from an equal that would still have as many GPUs."""
        mine = self._replicas[workload.name]
        failures = self._snapshot.health.failures(workload)
        if failures and self._snapshot.now < failures.displace_at:
            return None
        if mine.count and not mine.ready:
            return None  # one replica shows that it works before more borrowers pay for it
        priority = workload.qos.priority
        if not any(
            other.gpus > (0 if (level := self._priority(name)) < priority else mine.gpus + 1)
            and level <= priority
            for name, other in self._replicas.items()
        ):
            return None
        chosen: dict[str, list[Borrower]] = defaultdict(list)
        for borrower in self._victim_order:
            theirs = self._replicas.get(borrower.workload)
            if not theirs or borrower.name in self._drains or theirs is mine:
                continue
            if (rank := self._priority(borrower.workload)) > priority:
                continue
            if rank == priority and theirs.gpus <= mine.gpus + 1:
                continue
            if not (spot := self._placer.in_place_of(workload, borrower)):
                continue
            victims = chosen[borrower.node]
            loss = sum(b.gpus for b in (borrower, *victims) if b.workload == borrower.workload)
            if rank == priority and theirs.gpus - loss < mine.gpus + spot.size.gpus:
                continue
            victims.append(borrower)
            if self._placer.fits(spot, victims):
                self._evict(spot, victims, workload)
                return spot
        return None

    def _evict(self, spot: Spot, victims: list[Borrower], workload: Workload) -> None:
        for borrower in victims[::-1]:
            if self._placer.fits(spot, rest := [b for b in victims if b is not borrower]):
                victims = rest
        for borrower in victims:
            detail = f"for workload {workload.name}"
            self._drains[borrower.name] = Drain(borrower, DrainReason.DISPLACED, detail)
            self._placer.free(borrower)
            self._moving.add(borrower.workload)
            self._replicas[borrower.workload].gpus -= borrower.gpus

    def _priority(self, name: str) -> int:
        return self._wanted[name].workload.qos.priority

    @cached_property
    def _victim_order(self) -> list[Borrower]:
        return in_victim_order(self._snapshot.ledger.live.values())
