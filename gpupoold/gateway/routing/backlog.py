"""How much batch work waits for each model, as its requests say. The operator reads it."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpupoold.api.gateway_report import BATCH_BACKLOG
from gpupoold.gateway.metrics import GatewayMetrics

_REMEMBERED = 30.0  # seconds; the batch service tries a model that has no replica far more often
_LARGEST_COUNTS = 5.0  # seconds, so that another client's small number hides no backlog


class Backlogs:
    def __init__(self, metrics: GatewayMetrics) -> None:
        self._told: dict[str, tuple[int, float]] = {}  # the count, and when it was given
        self._open = Counter[str]()
        self._ended: dict[str, float] = {}
        metrics.gauge(BATCH_BACKLOG, "Batch requests that are left to run.", self._samples)

    def models(self) -> list[str]:
        since = time.monotonic() - _REMEMBERED
        for model in [m for m in self._told if not self._open[m] and self._ended[m] < since]:
            del self._told[model], self._open[model], self._ended[model]
        return list(self._told)

    @contextmanager
    def reported(self, model: str, count: int) -> Iterator[None]:
        """Surrounds each batch request, whether or not there is room for it."""
        (before, at), now = self._told.get(model, (0, -math.inf)), time.monotonic()
        if count >= before or now - at > _LARGEST_COUNTS:
            self._told[model] = count, now
        self._open[model] += 1
        try:
            yield
        finally:
            self._open[model] -= 1
            self._ended[model] = time.monotonic()

    def _samples(self) -> list[tuple[float, dict[str, str]]]:
        return [(self._told[model][0], {"model": model}) for model in self.models()]
