"""Which models exist, whether or not anything serves them just now."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import aiohttp

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.routing.upstream import Upstream

# A hub's models are known only from their borrowers, so we remember them over a closed weekend.
_REMEMBERED = 4 * 24 * 3600


class Catalog:
    def __init__(
        self,
        listed: Collection[str],
        replicas_of: Callable[[str], Collection[Upstream]],
        metrics: GatewayMetrics,
    ) -> None:
        """The settings name the `listed` models."""
        self._listed = listed
        self._replicas_of = replicas_of
        self._metrics = metrics
        self._served: set[str] = set()
        self._declared = Counter[str]()
        self._last_seen: dict[str, float] = {}
        self._started = int(time.time())
        for model in listed:
            metrics.add_model(model)

    def knows(self, model: str) -> bool:
        return (
            model in self._served
            or model in self._listed
            or model in self._declared
            or self._last_seen.get(model, -_REMEMBERED) > time.time() - _REMEMBERED
        )

    def models(self) -> list[str]:
        named = {*self._served, *self._listed, *self._declared, *self._last_seen}
        return sorted(filter(self.knows, named))

    async def describe(self, models: list[str], session: aiohttp.ClientSession) -> list[Json]:
        """As in /v1/models."""
        card = {"object": "model", "created": self._started, "owned_by": "gpupoold"}
        return [{"id": model, **card} for model in models]

    @contextmanager
    def requested(self, model: str) -> Iterator[None]:
        """Surrounds each request that is admitted."""
        yield

    def unavailable(self, model: str) -> RequestError:
        message = "No replica of this model can take the request just now."
        return RequestError(503, "no_replica", message, retry_after=5)

    def workload_changed(self, old: Collection[str] | None, new: Collection[str] | None) -> None:
        """Takes the names that it declared, and those that it declares now."""
        for model in new or ():
            self._announce(model)
            self._declared[model] += 1
        for model in old or ():
            self._declared[model] -= 1
            if not self._declared[model]:
                del self._declared[model]

    def served(self, model: str) -> None:
        """It has a borrower."""
        self._announce(model)
        self._served.add(model)

    def unserved(self, models: Collection[str]) -> None:
        """Their last borrower has gone."""
        self._served.difference_update(models)
        self._last_seen = {m: at for m, at in self._last_seen.items() if self.knows(m)}
        self._last_seen |= dict.fromkeys(models, time.time())

    def _announce(self, model: str) -> None:
        """Only once, since a borrower may have hundreds of names and streams wait meanwhile."""
        if not self.knows(model):
            self._metrics.add_model(model)
