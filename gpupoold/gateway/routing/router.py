"""Knows each model's upstreams, and chooses one for a request."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress

from gpupoold.api.records import Borrower
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.routing import balance
from gpupoold.gateway.routing.backlog import Backlogs
from gpupoold.gateway.routing.catalog import Catalog
from gpupoold.gateway.routing.conversations import Conversations
from gpupoold.gateway.routing.upstream import Upstream, load_of

# Batch requests that a quiet replica takes beyond its room, to keep a common prefix in one cache.
_FOR_A_PREFIX = 16


class Router:
    def __init__(self, fallbacks: Mapping[str, list[Upstream]], metrics: GatewayMetrics) -> None:
        self.fallbacks = fallbacks
        self.on_change: Callable[[str], None] = lambda _: None
        self._replicas: defaultdict[str, dict[str, Upstream]] = defaultdict(dict)  # by model, UID
        self._waiters: dict[str, asyncio.Event] = {}
        self._conversations = Conversations()
        self.catalog = Catalog(fallbacks.keys(), self.replicas_of, metrics)
        self.backlogs = Backlogs(metrics)

    def pick(
        self, request: InferenceRequest, avoid: Container[Upstream], *, resumes: bool, local: bool
    ) -> Upstream | None:
        """A replica, or else a fallback unless the request must stay `local`."""
        now = time.monotonic()
        replicas = self.replicas_of(request.model)
        able = (each for each in replicas if each.continues) if resumes else replicas
        if ready := [each for each in able if each.in_service and each not in avoid]:
            trusted = [each for each in ready if not each.is_suspect(now)]
            return self._choose(request, trusted or ready, first=not avoid)
        fallbacks = [
            fallback
            for fallback in self.fallbacks.get(request.model, ())
            if not local and fallback not in avoid and (fallback.continues or not resumes)
        ]
        return min(fallbacks, key=lambda each: each.suspect_until > now, default=None)

    def pick_spare(self, request: InferenceRequest, limit: int) -> Upstream | None:
        """A replica for a batch request, if any has room for one."""
        now = time.monotonic()
        ready = [each for each in self.replicas_of(request.model) if each.in_service]
        rooms = {
            each: each.occupancy.room(limit, now) for each in ready if not each.is_suspect(now)
        }
        if not rooms or rooms[roomiest := max(rooms, key=rooms.__getitem__)] < 1:
            return None
        if not request.prefix or len(rooms) == 1:
            return roomiest
        able = [r for r, n in rooms.items() if n + _FOR_A_PREFIX * r.occupancy.is_quiet(now) >= 1]
        return balance.by_key(able, balance.shares_of(able), request.prefix[0], request.body.size)

    def _choose(self, request: InferenceRequest, replicas: list[Upstream], first: bool) -> Upstream:
        """Only a request's `first` choice is sure to be taken, so only that is recorded."""
        if len(replicas) == 1:
            return replicas[0]
        shares, size = balance.shares_of(replicas), request.body.size
        if not request.prefix:
            return balance.least_loaded(replicas, shares)
        chosen = balance.by_key(replicas, shares, self._conversations.key_of(request.prefix), size)
        if first:
            balance.record(replicas, shares, chosen, load_of(size))
        return chosen

    def replicas_of(self, model: str) -> Collection[Upstream]:
        return self._replicas.get(model, {}).values()

    def replicas(self) -> Iterator[tuple[str, Upstream]]:
        for model, replicas in self._replicas.items():
            yield from ((model, replica) for replica in replicas.values())

    async def wait_for_change(self, model: str, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if not self.catalog.knows(model):  # we keep nothing for a name that is made up
                    await asyncio.Future()
                await self._waiters.setdefault(model, asyncio.Event()).wait()

    def notify(self, model: str) -> None:
        """Tells the model's requests that one of its replicas has changed."""
        if waiter := self._waiters.pop(model, None):
            waiter.set()
        self.on_change(model)

    def replica_changed(self, replica: Upstream) -> None:
        for model in replica.served_names:
            self.notify(model)

    def borrower_changed(self, old: Borrower | None, new: Borrower | None) -> None:
        if old and (not new or new.served_names != old.served_names):
            self._remove(old)
        if new and new.served_names:
            # One record under all its names, which so share its load and its health.
            known = self._replicas.get(next(iter(new.served_names)), {}).get(new.uid)
            replica = known or Upstream(new.name, "", served_names=new.served_names)
            replica.url = f"http://{new.address}/v1"
            replica.continues, replica.health_path = new.traits.continues, new.traits.health_path
            replica.takes_priority = new.traits.takes_priority
            replica.load_gauges = new.traits.load_gauges
            replica.weights, replica.tokenizer = new.model, new.traits.tokenizer
            replica.cards, replica.card_tflops = max(1, new.gpus), new.traits.card_tflops
            replica.ready = new.ready and bool(new.address)
            replica.draining = new.deleting or new.preempted or new.failed
            for model in new.served_names:
                self.catalog.served(model)
                self._replicas[model][new.uid] = replica
            self.replica_changed(replica)

    def _remove(self, borrower: Borrower) -> None:
        unserved = []
        for model in borrower.served_names:
            replica = self._replicas[model].pop(borrower.uid)
            replica.draining = replica.gone = True
            if not self._replicas[model]:
                del self._replicas[model]
                unserved.append(model)
        if unserved:
            self.catalog.unserved(unserved)
        for model in borrower.served_names:
            self.notify(model)
