"""The operator's core, less the work whose result nobody would see."""

import math
from collections.abc import Iterator

from gpupoold.policy.core import Core, Step


class SimulatedCore(Core):
    prefetches = False
    simulated = True
    _due = -math.inf  # when the last plan asked for the next

    def lend(self, now: float, wall: float, suffixes: Iterator[str]) -> Step:
        """The operator plans after every change, mostly so that status follows."""
        self.catch_up(now)
        if now < self._due and not self._might_act():
            return Step([], min(self._due, self.observed.inventory.deadlines.next))
        self._replan()
        step = super().lend(now, wall, suffixes)
        self._due = self.leadership.plan_at
        return step

    def _might_act(self) -> bool:
        """Whether a plan could start or drain a borrower, other than at a time that it named."""
        lead, inventory = self.leadership, self.observed.inventory
        wanted, replicas = lead.desired.wanted, self.ledger.replicas
        counts = [(len(replicas.of(name).all), each.replicas) for name, each in wanted.items()]
        is_short = any(count < most for count, most in counts)
        if inventory.misplacing or (is_short and len(wanted) > 1):  # one may displace another
            return True
        if any(count > most for count, most in counts):
            return True
        may_move = any(
            len(each.nodes) == 1 < len(each.all) for each in replicas.by_workload.values()
        )
        for name, pool in inventory.pools.items():
            gpus = pool.gpus
            if pool.overfull or gpus.lent > pool.limit:
                return True
            has_room = gpus.free and not lead.availability[name].blocked and pool.lendable() > 0
            if has_room and (is_short or may_move):
                return True
        return False
