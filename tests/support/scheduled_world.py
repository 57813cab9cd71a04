"""A `World` whose GPUs are all lent, and whose tenants come as the objects of their schedulers."""

from collections import Counter

from tests.support.feed import key_of, read
from tests.support.world import World


class ScheduledWorld(World):
    def __init__(self, labels=(), **nodes):
        """`labels` are those of each node that has any."""
        super().__init__()
        self._records = {}
        for name, gpus in nodes.items():
            self.node(name, gpus, labels=dict(labels).get(name, {}))
        self.pool().workload("chat", sum(nodes.values())).settle()

    def put(self, *objects):
        for made in objects:
            self._store(made, read(made))
        return self

    def delete(self, *objects):
        for made in objects:
            self._store(made, None)
        return self

    def drained(self):
        """How many borrowers have been drained on each node, once `patience` has passed."""
        self.think()
        self.think(after=4)
        return Counter(drain.borrower.node for drain in self.drains)

    def _store(self, made, new):
        old, self._records[key_of(made)] = self._records.get(key_of(made)), new
        self.observe(old, new)
