"""Finds the start of a prompt that stands for its conversation.

That is the shortest one that is not common to many conversations. A prompt does not say where its
template or its examples end, so we learn where prompts part ways. Gateways that see the same kind
of traffic learn the same.
"""

from collections import OrderedDict
from itertools import pairwise

from gpupoold.gateway.protocols.prefix import CHECKSUM_BITS, Prefix

_BRANCHES = 8  # that make a start common; an edited message or a second try makes only one
_MAX_COMMON = 4096
_MAX_RECENT = 1 << 15  # starts in each of two generations: those of about a thousand requests


class Conversations:
    def __init__(self) -> None:
        self._common = OrderedDict[int, None]()  # the least recently used first
        self._next: dict[int, tuple[int, ...]] = {}  # what last followed a start, then its branches
        self._older: dict[int, tuple[int, ...]] = {}

    def key_of(self, prefix: Prefix) -> int:
        """Also learns from it. Asking twice teaches nothing more."""
        at = 0
        if shared := self._common.keys() & prefix:
            at = max(map(prefix.index, shared))
            self._common.move_to_end(prefix[at])
            at = min(at + 1, len(prefix) - 1)
        if len(self._next) > _MAX_RECENT:
            self._older, self._next = self._next, {}
        for start, longer in pairwise(prefix[at:]):
            known = self._next.get(start) or self._older.get(start)
            if known and known[0] != longer:
                known = self._branch(start, longer, known)
            self._next[start] = known or (longer,)
        return prefix[at]

    def _branch(self, start: int, longer: int, known: tuple[int, ...]) -> tuple[int, ...]:
        last, *branches = known
        # What is longer than the last may be the next turn of the same conversation.
        if longer >> CHECKSUM_BITS <= last >> CHECKSUM_BITS and longer not in branches:
            branches.append(longer)
        if len(branches) < _BRANCHES:
            return longer, *branches
        self._common[start] = None
        if len(self._common) > _MAX_COMMON:
            self._common.popitem(last=False)
        return (longer,)
