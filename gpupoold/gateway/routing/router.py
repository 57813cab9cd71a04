"""Knows the models and their upstreams, and chooses one for a request."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress

from gpupoold.api.records import Borrower
from gpupoold.gateway.protocols.base import InferenceRequest
from gpupoold.gateway.routing.upstream import Upstream

# A hub's models are known only from their borrowers, so we remember them over a closed weekend.
_REMEMBERED = 4 * 24 * 3600


class Router:
    def __init__(
        self, fallbacks: Mapping[str, list[Upstream]], on_model: Callable[[str], None]
    ) -> None:
        self.fallbacks = fallbacks
        self.on_change: Callable[[str], None] = lambda _: None
        self._on_model = on_model
        self._replicas: defaultdict[str, dict[str, Upstream]] = defaultdict(dict)  # by model, UID
        self._declared = Counter[str]()
        self._last_seen: dict[str, float] = {}
        self._waiters: dict[str, asyncio.Event] = {}
        for model in fallbacks:
            on_model(model)

    def pick(
        self, request: InferenceRequest, avoid: Container[Upstream], *, resumes: bool, local: bool
    ) -> Upstream | None:
        """The least loaded replica, or else a fallback unless the request must stay `local`."""
        now = time.monotonic()
        replicas = self._replicas.get(request.model, {}).values()
        able = (each for each in replicas if each.continues) if resumes else replicas
        if ready := [each for each in able if each.in_service and each not in avoid]:
            return min(ready, key=lambda u: (u.suspect_until > now, u.load, u.last_used))
        fallbacks = [
            fallback
            for fallback in self.fallbacks.get(request.model, ())
            if not local and fallback not in avoid and (fallback.continues or not resumes)
        ]
        return min(fallbacks, key=lambda each: each.suspect_until > now, default=None)

    def knows(self, model: str) -> bool:
        return (
            model in self._replicas
            or model in self.fallbacks
            or model in self._declared
            or self._last_seen.get(model, -_REMEMBERED) > time.time() - _REMEMBERED
        )

    def models(self) -> list[str]:
        named = {*self._replicas, *self.fallbacks, *self._declared, *self._last_seen}
        return sorted(filter(self.knows, named))

    def replicas(self) -> Iterator[tuple[str, Upstream]]:
        for model, replicas in self._replicas.items():
            yield from ((model, replica) for replica in replicas.values())

    async def wait_for_change(self, model: str, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if not self.knows(model):  # a client can make up names, so we keep nothing for it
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

    def workload_changed(self, old: Collection[str] | None, new: Collection[str] | None) -> None:
        """Takes the names that it declared, and those that it declares now."""
        for model in new or ():
            self._announce(model)
            self._declared[model] += 1
        for model in old or ():
            self._declared[model] -= 1
            if not self._declared[model]:
                del self._declared[model]

    def borrower_changed(self, old: Borrower | None, new: Borrower | None) -> None:
        if old and (not new or new.served_names != old.served_names):
            self._remove(old)
        if new and new.served_names:
            # One record under all its names, which so share its load and its health.
            known = self._replicas.get(next(iter(new.served_names)), {}).get(new.uid)
            replica = known or Upstream(new.name, "", served_names=new.served_names)
            replica.url = f"http://{new.address}/v1"
            replica.continues, replica.health_path = new.traits.continues, new.traits.health_path
            replica.ready = new.ready and bool(new.address)
            replica.draining = new.deleting or new.preempted or new.failed
            for model in new.served_names:
                self._announce(model)
                self._replicas[model][new.uid] = replica
            self.replica_changed(replica)

    def _announce(self, model: str) -> None:
        """Only once, since a borrower may have hundreds of names and streams wait meanwhile."""
        if not self.knows(model):
            self._on_model(model)

    def _remove(self, borrower: Borrower) -> None:
        unserved = []
        for model in borrower.served_names:
            replica = self._replicas[model].pop(borrower.uid)
            replica.draining = replica.gone = True
            if not self._replicas[model]:
                del self._replicas[model]
                unserved.append(model)
        if unserved:
            self._last_seen = {m: at for m, at in self._last_seen.items() if self.knows(m)}
            self._last_seen |= dict.fromkeys(unserved, time.time())
        for model in borrower.served_names:
            self.notify(model)
