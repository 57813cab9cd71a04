"""When to search again for tenants at whose room no one node can hint."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from gpupoold.policy.deadlines import Deadlines

T = TypeVar("T")

_SHORTEST = 2.0  # seconds between two searches for the same
_INTERVAL = 0.05  # between two searches for one namespace


class Polls(Generic[T]):
    """Each is due once after its last search, and only if something has changed since."""

    def __init__(self) -> None:
        self.deadlines = Deadlines[str]()  # by namespace
        self._unchanged: dict[T, tuple[str, float]] = {}  # each one's namespace and earliest time
        self._queues: dict[str, OrderedDict[T, float]] = {}  # the others, by namespace

    def is_unchanged(self, item: T) -> bool:
        return item in self._unchanged

    def add(self, item: T, namespace: str, now: float) -> None:
        self.discard(item, namespace)
        self._unchanged[item] = namespace, now + _SHORTEST

    def discard(self, item: T, namespace: str) -> None:
        self._unchanged.pop(item, None)
        if queue := self._queues.get(namespace):
            queue.pop(item, None)

    def something_changed(self) -> None:
        for item, (namespace, earliest) in self._unchanged.items():
            if namespace not in self._queues:
                self._queues[namespace] = OrderedDict()
                self.deadlines.set(namespace, earliest)
            self._queues[namespace][item] = earliest
        self._unchanged.clear()

    def due(self, now: float) -> Iterator[T]:
        for namespace in self.deadlines.due(now):
            queue = self._queues[namespace]
            if not queue:
                del self._queues[namespace]
            elif (earliest := next(iter(queue.values()))) > now:
                self.deadlines.set(namespace, earliest)
            else:
                self.deadlines.set(namespace, now + _INTERVAL)
                yield queue.popitem(last=False)[0]
