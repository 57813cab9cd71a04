"""Shares the idle GPUs among the workloads: starts, displacements and replacements."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain

from gpupoold.api.records import Borrower
from gpupoold.api.start import Start, Workload
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.lending.outdated import batch_replicas, find_surge
from gpupoold.policy.lending.placement import Candidate, Placer
from gpupoold.policy.lending.replacer import Replacer
from gpupoold.policy.lending.rollout import Replicas, has_recovered, is_rolled_out, next_revision
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.spread import only_node, sparing_two_nodes
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.victims import in_victim_order, select_victims
from gpupoold.policy.state.ledger import Drain

_IN_FLIGHT = 32  # starts that the watch has not shown yet; it also bounds the work of one plan


class Plan:
    """Gives one replica at a time to the highest QoS, and within it to whoever has fewest GPUs.

    A workload whose room is still draining takes its turn all the same, so that nobody later in
    the order gets that room first. That is what keeps a displacement from being undone.
    Replicas for batch work get what is free after that, and yield it to anybody.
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
        self._surging: set[str] = set()  # those that get a surge, which `_replicas` does not count
        live = snapshot.ledger.replicas
        unseen = sum(not each.uid for each in live.unsettled.values())
        self._replicas = {
            name: Replicas.of(live.of(name), wanted.workload.revision)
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
        self._surges = {  # by name, those that still start above their workload's `replicas`
            surge.new.name: surge.new
            for name, wanted in self._wanted.items()
            if (surge := find_surge(snapshot, wanted, self._replicas[name].borrowers))
            and not surge.new.ready
        }
        self.for_batch = batch_replicas(snapshot)
        self._loans = self.for_batch | self._surges
        for each in self._loans.values():  # it is only on loan, so it is no part of a fair share
            self._replicas[each.workload].gpus -= each.fraction
        snapshot.health.quotas.review(snapshot.ledger.drains, snapshot.now)
        self._most = _IN_FLIGHT - unseen
        snapshot.set_aside.keep_only("replicas", set(filter(self._could_use_more, self._wanted)))
        if self._add_replicas(self._is_short, self._add_replica):
            self._replace_outdated()
            self._add_replicas(self._wants_more_for_batch, self._add_for_batch)
        self.wake = min(self.wake, self._placer.wake)

    def _add_replicas(self, wants: Callable[[str], bool], add: Callable[[str], bool]) -> bool:
        """Returns whether every workload has had all of its turns."""
        turns = sorted(map(self._turn, filter(wants, self._wanted)))
        while turns and len(self.starts) + len(self.drains) < self._most:
            *_, name = heapq.heappop(turns)
            with self._snapshot.set_aside.guard("replicas", name, f"workload {name}"):
                if add(name) and wants(name):
                    heapq.heappush(turns, self._turn(name))
        return not turns

    def _replace_outdated(self) -> None:
        snapshot, surges = self._snapshot, self._surges.values()
        replacer = Replacer(
            snapshot, self._placer, self._replicas, surges, self.starts, self._displace_batch_work
        )
        snapshot.set_aside.keep_only("rollout", self._wanted)
        for name, wanted in self._wanted.items():
            if name not in self._changing and len(self.starts) + len(self.drains) < self._most:
                with snapshot.set_aside.guard("rollout", name, f"workload {name}"):
                    match replacer.next_step(wanted):
                        case Drain() as drain:
                            self.drains[drain.borrower.name] = drain
                        case (successor, place):
                            self._start(successor, place)
                            self._surging.add(name)
        self.wake = min(self.wake, replacer.wake)

    def _start(self, workload: Workload, place: Candidate) -> None:
        self.starts.append(place.start(self._snapshot, workload, next(self._suffixes)))

    def _is_short(self, name: str) -> bool:
        return self._replicas[name].count < self._wanted[name].needed

    def _could_use_more(self, name: str) -> bool:
        return self._replicas[name].count < self._wanted[name].replicas

    def _wants_more_for_batch(self, name: str) -> bool:
        return self._could_use_more(name) and not (self._is_short(name) or name in self._surging)

    def _turn(self, name: str) -> tuple[int, float, tuple[bool, int], str]:
        wanted, packing = self._wanted[name], (False, 0)
        if wanted.workload.spec.shares_card:
            # 1. those with several replicas, while two cards have room  2. the largest
            packing = wanted.replicas < 2, -(wanted.workload.spec.vram_limit or 0)
        return -self._priority(name), self._replicas[name].gpus, packing, name

    def _next_revision(self, name: str) -> Workload | Cause:
        snapshot, wanted = self._snapshot, self._wanted[name]
        for revision in filter(None, (wanted.workload, wanted.stable)):
            if failures := snapshot.health.failures(revision):
                ahead = (t for t in (failures.retry_at, failures.displace_at) if t > snapshot.now)
                self.wake = min(self.wake, next(ahead, math.inf))
        return next_revision(snapshot, wanted, self._replicas[name])

    def _add_for_batch(self, name: str) -> bool:
        if isinstance(workload := self._next_revision(name), Cause):
            return False
        place = self._placer.find_beside(workload, only_node(self._replicas[name].nodes))
        if not place or place.awaits_turn:
            return False
        self._start(workload, place)
        self._take(workload, place)
        return True

    def _add_replica(self, name: str) -> bool:
        placer, workload = self._placer, self._next_revision(name)
        if isinstance(workload, Cause):
            self.unplaced[name] = workload
            return False
        crowded = only_node(self._replicas[name].nodes)
        if (place := placer.find_beside(workload, crowded)) and place.awaits_turn:
            self.unplaced[name] = Why.AWAITING_TURN()
        elif place:
            self._start(workload, place)
        elif place := (
            placer.find_beside(workload, crowded, after_drains=True)
            or self._displace(workload, crowded)
        ):
            self.unplaced[name] = Why.AWAITING_DRAIN()
        else:
            self.unplaced[name] = placer.why_not(workload)
            return False
        self._take(workload, place)
        return True

    def _take(self, workload: Workload, place: Candidate) -> None:
        wanted, replicas = self._wanted[workload.name], self._replicas[workload.name]
        self._placer.take(workload, place)
        self._changing.add(workload.name)
        replicas.count += 1
        replicas.nodes[place.node.name] += 1
        replicas.gpus += place.size.fraction
        replicas.updated += workload is wanted.workload

    def _may_displace(self, workload: Workload) -> bool:
        failures = self._snapshot.health.failures(workload)
        return not (failures and self._snapshot.now < failures.displace_at)

    def _displace_batch_work(self, workload: Workload) -> Candidate | None:
        """For a surge, which would have had that GPU if there were no batch work."""
        if not self._may_displace(workload):
            return None
        others = (each for each in self._batch_order() if each.workload != workload.name)
        return self._take_room(workload, others)

    def _displace(self, workload: Workload, crowded: str) -> Candidate | None:
        """Takes room from a loan, a lower QoS, or an equal that would still have as many GPUs."""
        if not self._may_displace(workload):
            return None
        mine, priority = self._replicas[workload.name], self._priority(workload.name)
        # One replica must show that it works before more borrowers pay for it.
        proven = mine.ready or not mine.count
        least = 1.0  # that it gains
        if workload.spec.shares_card:
            least = min((each.fraction for each in mine.borrowers if each.share), default=0)
        yielding = {
            name: theirs
            for name, theirs in self._replicas.items()
            if proven
            and (level := self._priority(name)) <= priority
            and theirs is not mine
            and theirs.gpus > (mine.gpus + least if level == priority else 0)
        }
        order = self._victim_order if yielding else []
        if crowded:
            order = sorted(order, key=lambda each: (each.priority, each.node == crowded))
        yielders = (each for each in order if each.workload in yielding)
        surges = (each for name, each in self._surges.items() if name not in self.for_batch)
        return self._take_room(workload, chain(self._batch_order(), surges, yielders))

    def _batch_order(self) -> list[Borrower]:
        """First those on the node that a replica would get if there were no batch work."""
        staying = [each for name, each in self.for_batch.items() if name not in self.drains]
        lent = Counter[str]()
        for each in staying:
            lent[each.node] += math.ceil(each.fraction)
        return sorted(staying, key=lambda each: self._placer.rank_without(each, lent[each.node]))

    def _take_room(self, workload: Workload, order: Iterable[Borrower]) -> Candidate | None:
        mine, priority = self._replicas[workload.name], self._priority(workload.name)
        by_node = defaultdict[str, list[Borrower]](list)
        for borrower in self._card_by_card(workload, order):
            if borrower.name in self.drains:
                continue
            if not (place := self._placer.in_place_of(workload, borrower)):
                continue
            here = by_node[borrower.node]
            if borrower.name not in self._loans and self._priority(borrower.workload) == priority:
                theirs = (each for each in (borrower, *here) if each.workload == borrower.workload)
                loss = sum(map(self._share, theirs))
                if self._replicas[borrower.workload].gpus - loss < mine.gpus + place.size.fraction:
                    continue
            here.append(borrower)
            shortage = self._placer.shortage(place, after_drains=True)
            victims = select_victims(shortage, here)
            if shortage.is_met():
                for victim in victims:
                    self.drains[victim.name] = Drain(victim, Why.DISPLACED(workload.name))
                    self._placer.free(victim)
                    self._changing.add(victim.workload)
                    self._replicas[victim.workload].gpus -= self._share(victim)
                return place
        return None

    def _card_by_card(self, workload: Workload, order: Iterable[Borrower]) -> Iterator[Borrower]:
        """Those of a card that it cannot join come together, and only if all of them yield."""
        cards = defaultdict[str, list[Borrower]](list)
        for each in order:
            if not each.share or each.share.isolation == workload.spec.isolation:
                yield each
            elif each.name not in self.drains:
                cards[each.claim].append(each)
                if len(cards[each.claim]) == self._placer.holders(each.claim):
                    yield from cards[each.claim]

    def _share(self, borrower: Borrower) -> float:
        return 0 if borrower.name in self._loans else borrower.fraction

    def _priority(self, name: str) -> int:
        return self._wanted[name].workload.qos.priority

    @cached_property
    def _victim_order(self) -> list[Borrower]:
        live = self._snapshot.ledger.live
        others = [each for name, each in live.items() if name not in self._loans]
        return sparing_two_nodes(in_victim_order(others))
