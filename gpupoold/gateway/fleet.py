"""Which models there are, where each can be served just now, and which place is best."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress

from gpupoold.api.records import Borrower
from gpupoold.gateway.targets import Target

# A model from a remote control plane shows only in its borrowers. This outlasts a closed weekend.
_REMEMBERED = 4 * 24 * 3600


class Fleet:
    def __init__(
        self, fallbacks: Mapping[str, list[Target]], on_model: Callable[[str], None]
    ) -> None:
        self.on_change: Callable[[str], None] = lambda _: None
        self._fallbacks = fallbacks
        self._on_model = on_model
        self._replicas: defaultdict[str, dict[str, Target]] = defaultdict(dict)  # by model and UID
        self._declared = Counter[str]()
        self._last_seen: dict[str, float] = {}
        self._arrivals: dict[str, asyncio.Event] = {}
        self._turns = itertools.count(1)
        for model in fallbacks:
            on_model(model)

    def knows(self, model: str) -> bool:
        return (
            model in self._replicas
            or model in self._fallbacks
            or model in self._declared
            or self._last_seen.get(model, -_REMEMBERED) > time.time() - _REMEMBERED
        )

    def models(self) -> list[str]:
        named = {*self._replicas, *self._fallbacks, *self._declared, *self._last_seen}
        return sorted(filter(self.knows, named))

    def replicas(self) -> Iterator[tuple[str, Target]]:
        for model, replicas in self._replicas.items():
            yield from ((model, replica) for replica in replicas.values())

    def pick(
        self, model: str, avoid: Container[Target], *, continuing: bool, local: bool
    ) -> Target | None:
        now = time.monotonic()
        if ready := [
            replica
            for replica in self._replicas.get(model, {}).values()
            if replica.ready and not replica.leaving and replica not in avoid
        ]:
            return min(ready, key=lambda each: (each.suspect_until > now, each.work, each.turn))
        fallbacks = [
            fallback
            for fallback in self._fallbacks.get(model, ())
            if not local and fallback not in avoid and (fallback.continues or not continuing)
        ]
        return min(fallbacks, key=lambda each: each.suspect_until > now, default=None)

    def has_fallbacks(self, model: str) -> bool:
        return bool(self._fallbacks.get(model))

    def chosen(self, target: Target) -> None:
        target.turn = next(self._turns)

    async def await_change(self, model: str, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if not self.knows(model):  # its name is the client's, so nothing is kept under it
                    await asyncio.Future()
                await self._arrivals.setdefault(model, asyncio.Event()).wait()

    def changed(self, model: str) -> None:
        if arrival := self._arrivals.pop(model, None):
            arrival.set()
        self.on_change(model)

    def declaration_changed(self, old: str | None, new: str | None) -> None:
        """Takes the model that a workload names."""
        self._declared += Counter([new] if new else [])
        self._declared -= Counter([old] if old else [])
        if new:
            self._on_model(new)

    def borrower_changed(self, old: Borrower | None, new: Borrower | None) -> None:
        if old and old.model and (not new or new.model != old.model):
            replica = self._replicas[old.model].pop(old.uid)
            replica.draining = replica.gone = True
            if not self._replicas[old.model]:
                del self._replicas[old.model]
                self._last_seen = {m: at for m, at in self._last_seen.items() if self.knows(m)}
                self._last_seen[old.model] = time.time()
            self.changed(old.model)
        if new and new.model:
            replica = self._replicas[new.model].setdefault(new.uid, Target(new.name, ""))
            replica.url = f"http://{new.address}/v1"
            replica.ready = new.ready and bool(new.address)
            replica.draining = new.deleting or new.preempted or new.failed
            self._on_model(new.model)
            self.changed(new.model)
