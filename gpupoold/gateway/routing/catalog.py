"""Which models exist, whether or not anything serves them just now, and which are asked for."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from gpupoold.api import Json
from gpupoold.api.gateway_report import HUNG_SECONDS, IDLE_SECONDS, IN_FLIGHT, LONGEST_IDLE
from gpupoold.api.resources.serving import Serving
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.routing.unavailable import no_replica
from gpupoold.gateway.routing.upstream import Upstream

# With an older operator, or no right to read pools, a hub's models are known only from their
# borrowers. We then remember them over a closed weekend.
_REMEMBERED = 4 * 24 * 3600


class Status(NamedTuple):
    """What the operator has written in one workload or pool."""

    created: int  # when that object was, in Unix time
    servings: Mapping[str, Collection[Serving]]  # by the model's name


class Catalog:
    def __init__(
        self,
        listed: Collection[str],
        replicas_of: Callable[[str], Collection[Upstream]],
        metrics: GatewayMetrics,
    ) -> None:
        """The settings name the `listed` models."""
        self.informed = False  # the operator's statuses can be read, so they name every model
        self._listed = listed
        self._replicas_of = replicas_of
        self._metrics = metrics
        self._served: set[str] = set()
        self._declared = Counter[str]()
        self._statuses: dict[str, Status] = {}  # by UID
        self._last_seen: dict[str, float] = {}
        self._running = Counter[str]()  # requests
        self._last_request: dict[str, float] = {}  # when it ended
        for model in listed:
            metrics.add_model(model)
        metrics.gauge(IDLE_SECONDS, "Since a model's last admitted request ended.", self._idle)
        metrics.gauge(HUNG_SECONDS, "Since a replica was found to generate nothing.", self._hung)
        metrics.gauge(IN_FLIGHT, "A model's open requests, but for batch work.", self._in_flight)

    def knows(self, model: str) -> bool:
        if model in self._declared or model in self._listed:
            return True
        if self.informed:  # a deleted model is gone as soon as its borrowers begin to drain
            return any(not each.draining for each in self._replicas_of(model))
        remembered = self._last_seen.get(model, -math.inf) > time.time() - _REMEMBERED
        return remembered or model in self._served

    def models(self) -> list[str]:
        named = {*self._served, *self._listed, *self._declared, *self._last_seen}
        return sorted(filter(self.knows, named))

    def describe(self, models: list[str]) -> list[Json]:
        """As in /v1/models. Nothing in it is this gateway's own, so all gateways agree."""
        created, lengths = dict[str, int](), dict[str, int]()
        for status in self._statuses.values():
            for model, servings in status.servings.items():
                created[model] = min(status.created, created.get(model, status.created))
                for length in filter(None, (each.max_model_len for each in servings)):
                    lengths[model] = min(length, lengths.get(model, length))
        return [
            {
                "id": model,
                "object": "model",
                "created": created.get(model, 0),
                "owned_by": "gpupoold",
                "max_model_len": lengths.get(model),
            }
            for model in models
        ]

    @contextmanager
    def requested(self, model: str) -> Iterator[None]:
        """Surrounds each request that is admitted, which so wakes its model or keeps it awake."""
        self._running[model] += 1
        try:
            yield
        finally:
            self._running[model] -= 1
            if not self._running[model]:
                del self._running[model]
                if self.knows(model):  # we keep nothing for a name that is made up
                    self._last_request[model] = time.monotonic()

    def unavailable(self, model: str) -> RequestError:
        servings = (s for each in self._statuses.values() for s in each.servings.get(model, ()))
        return no_replica(servings, time.time())

    def workload_changed(self, old: Collection[str] | None, new: Collection[str] | None) -> None:
        """Takes the names that it declared, and those that it declares now."""
        for model in new or ():
            self._announce(model)
            self._declared[model] += 1
        for model in old or ():
            self._declared[model] -= 1
            if not self._declared[model]:
                del self._declared[model]
                self._last_request.pop(model, None)

    def status_changed(self, uid: str, status: Status | None) -> None:
        if status:
            self._statuses[uid], self._last_seen, self.informed = status, {}, True
        else:
            self._statuses.pop(uid, None)

    def served(self, model: str) -> None:
        """It has a borrower."""
        self._announce(model)
        self._served.add(model)

    def unserved(self, models: Collection[str]) -> None:
        """Their last borrower has gone."""
        self._served.difference_update(models)
        if not self.informed:
            self._last_seen = {m: at for m, at in self._last_seen.items() if self.knows(m)}
            self._last_seen |= dict.fromkeys(models, time.time())
        self._last_request = {m: at for m, at in self._last_request.items() if self.knows(m)}

    def _announce(self, model: str) -> None:
        """Only once, since a borrower may have hundreds of names and streams wait meanwhile."""
        if not (model in self._served or self.knows(model)):
            self._metrics.add_model(model)

    def _idle(self) -> Iterator[tuple[float, dict[str, str]]]:
        now = time.monotonic()
        for model in self.models():
            last = now if model in self._running else self._last_request.get(model, -math.inf)
            yield min(now - last, LONGEST_IDLE), {"model": model}

    def _in_flight(self) -> Iterator[tuple[float, dict[str, str]]]:
        return ((n, {"model": model}) for model, n in self._running.items() if self.knows(model))

    def _hung(self) -> Iterator[tuple[float, dict[str, str]]]:
        now = time.monotonic()
        for replica in {each for model in self._served for each in self._replicas_of(model)}:
            if replica.hung_since is not None:
                yield now - replica.hung_since, {"borrower": replica.name}
