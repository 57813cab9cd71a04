"""Whether some claims can all be allocated at once from a node's available devices."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpupoold.policy.devices.node import NodeDevices, each_of

_STEPS = 1000  # of one answer


class Ask(NamedTuple):
    amount: int
    among: int


# One way to meet a claim: a subrequest is chosen for each request, and a value for each constraint.
Way = tuple[Ask, ...]
Ways = tuple[Way, ...]


class _TooHard(Exception):
    pass


class Allocator:
    """All of its answers together take a bounded number of steps."""

    def __init__(self, steps: int = 10 * _STEPS) -> None:
        self._steps = steps
        self._stop_at = 0
        self._answers: dict[tuple[object, ...], bool | None] = {}

    def fits(self, node: NodeDevices, claims: tuple[Ways, ...], available: int) -> bool | None:
        """None if finding out would take too long."""
        if (key := (claims, available, node.partitions and node)) not in self._answers:
            self._stop_at = max(0, self._steps - _STEPS)
            try:
                self._answers[key] = self._choose(node, claims, available, ())
            except _TooHard:
                self._answers[key] = None
        return self._answers[key]

    def _step(self) -> None:
        if self._steps <= self._stop_at:
            raise _TooHard
        self._steps -= 1

    def _choose(
        self, node: NodeDevices, claims: Sequence[Ways], available: int, chosen: Way, first: int = 0
    ) -> bool:
        """Only a choice is a step, so that plain claims are answered whatever came before."""
        while claims and len(claims[0]) == 1:
            chosen, claims, first = chosen + claims[0][0], claims[1:], 0
        if not _has_matching(chosen, available):
            return False
        if not claims:
            parts = any(each.among & node.partitions for each in chosen)
            return not parts or self._assign(node, chosen, available)
        ways, rest = claims[0], claims[1:]
        for at in range(first, len(ways)):
            self._step()
            same = bool(rest) and rest[0] == ways  # so their order makes no difference
            if self._choose(node, rest, available, chosen + ways[at], at if same else 0):
                return True
        return False

    def _assign(self, node: NodeDevices, asks: Way, available: int) -> bool:
        """Tries devices one by one, since each uses up counters that others need."""
        slots = sorted(each.among for each in asks for _ in range(each.amount))

        def fill(at: int, free: int, left: Counter[tuple[str, str]], after: int) -> bool:
            if at == len(slots):
                return True
            same = at + 1 < len(slots) and slots[at + 1] == slots[at]
            for bit in each_of(slots[at] & free & -after):
                consumes = node.devices[bit.bit_length() - 1].consumes
                if all(left[name] >= amount for name, amount in consumes.items()):
                    if at:
                        self._step()
                    if fill(at + 1, free ^ bit, left - Counter(consumes), bit if same else 1):
                        return True
            return False

        return fill(0, available, node.counters_left(node.all & ~available), 1)


def _has_matching(asks: Way, available: int) -> bool:
    """Whether each ask can have devices of its own, counters aside."""
    if sum(each.amount for each in asks) > available.bit_count():
        return False
    slots = [each.among & available for each in asks for _ in range(each.amount)]
    holder: dict[int, int] = {}  # by device
    taken = seen = 0

    def place(slot: int) -> bool:
        nonlocal taken, seen
        free = slots[slot] & ~taken
        for bit in each_of(free & -free or slots[slot]):
            if not bit & seen:
                seen |= bit
                if free or place(holder[bit]):
                    holder[bit], taken = slot, taken | bit
                    return True
        return False

    for slot in range(len(slots)):
        seen = 0
        if not place(slot):
            return False
    return True
