"""The order in which waiting tenants are decided for."""

import heapq
from collections import Counter
from collections.abc import Iterator

from gpupoold.policy.indexes import tally
from gpupoold.policy.reclaim.states import WaitingTenant

_TURN = 16  # tenants of one owner, or of one namespace, before the others have their turn


class TenantQueue:
    """By priority and then by age, except that a backlog waits only behind itself."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, float, float, str]] = []
        self._queued: dict[str, tuple[str, str]] = {}  # each key's owner and namespace
        self._owners, self._namespaces = Counter[str](), Counter[str]()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def __iter__(self) -> Iterator[str]:
        return iter(self._queued)

    def add(self, tenant: WaitingTenant) -> None:
        demand = tenant.demand
        if demand.key not in self._queued:
            owner, namespace = self._queued[demand.key] = demand.owner, demand.namespace
            turns = self._owners[owner] // _TURN, self._namespaces[namespace] // _TURN
            age = tenant.since, demand.created
            heapq.heappush(self._heap, (*turns, -demand.priority, *age, demand.key))
            self._count(owner, namespace, 1)

    def pop(self) -> str:
        *_, key = heapq.heappop(self._heap)
        self._count(*self._queued.pop(key), -1)
        return key

    def _count(self, owner: str, namespace: str, change: int) -> None:
        tally(self._owners, owner, change)
        tally(self._namespaces, namespace, change)
