"""Spreads work over turns of the event loop, so that a burst of it does not pause the streams.

A cost is an upper estimate, in units of one JSON value decoded and checked: about a microsecond.
"""

import asyncio
import heapq
from itertools import count

TURN = 16_000  # the cost that one turn takes on
TOKEN = 200  # what costs no more than this never waits, since waiting would cost about as much
READ = 1000  # of one read of a body, which may be compressed or come in a thousand HTTP chunks


def cost_of_copying(size: int) -> int:
    return size // 256


class FairQueue:
    """Small work goes ahead of large, but that is not put off for ever."""

    def __init__(self) -> None:
        self._served = 0.0  # the cost that each waiter would have had by now, if all shared alike
        self._arrivals = count()
        self._waiting: list[tuple[float, int, int, asyncio.Future[None]]] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def join(self, cost: int) -> asyncio.Future[None]:
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (self._served + cost, next(self._arrivals), cost, admitted))
        return admitted

    def admit_next(self) -> int | None:
        """Returns its cost, or None if nobody is waiting."""
        while self._waiting:
            _, _, cost, admitted = heapq.heappop(self._waiting)
            if not admitted.cancelled():
                admitted.set_result(None)
                self._served += cost / (len(self._waiting) + 1)
                return cost
        return None


class Pacer:
    def __init__(self) -> None:
        self._left = TURN
        self._queue = FairQueue()

    async def admit(self, cost: int) -> None:
        """Await this just before the work. It waits only if earlier work has filled the turn."""
        if self._left > 0 or cost <= TOKEN:
            self._left -= cost
            return
        if not self._queue:
            asyncio.get_running_loop().call_soon(self._next_turn)
        await self._queue.join(cost)

    def _next_turn(self) -> None:
        self._left = TURN
        while self._left > 0 and (cost := self._queue.admit_next()) is not None:
            self._left -= cost
        if self._queue:
            asyncio.get_running_loop().call_soon(self._next_turn)
