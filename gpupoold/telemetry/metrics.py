"""OpenTelemetry metrics, read in Prometheus' format."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

Samples = Callable[[], Iterable[tuple[float, Mapping[str, str]]]]


@attrs.frozen
class _Gauge:
    name: str
    description: str
    samples: Samples

    def collect(self) -> Iterable[Metric]:
        family = Metric(self.name, self.description, "gauge")
        for value, labels in self.samples():
            family.add_sample(self.name, dict(labels), value)
        return [family]


class Counter:
    """OpenTelemetry sees it only at a scrape. Its own counters took a tenth of a request's CPU."""

    def __init__(self) -> None:
        self._totals: dict[frozenset[tuple[str, str]], float] = {}

    def add(self, amount: float, labels: Mapping[str, str]) -> None:
        key = frozenset(labels.items())
        self._totals[key] = self._totals.get(key, 0) + amount

    def samples(self) -> list[tuple[float, Mapping[str, str]]]:
        return [(total, dict(labels)) for labels, total in self._totals.items()]


class Metrics:
    """One component's metrics. The exporter adds `_total` to the name of a counter."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        reader = PrometheusMetricReader(
            disable_target_info=True, scope_info_enabled=False, registry=self._registry
        )
        self._meter = MeterProvider(
            [reader], exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
        ).get_meter("gpupoold")
        self._gauges: dict[str, _Gauge] = {}

    def counter(self, name: str, description: str, outcomes: Iterable[str] = ()) -> Counter:
        """Each outcome starts at 0, since Prometheus sees no increase in what appears at 1."""
        counter = Counter()
        self.gauge(name, description, counter.samples, total=True)
        for outcome in outcomes:
            counter.add(0, {"outcome": outcome})
        return counter

    def histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        create = self._meter.create_histogram
        return create(name, description=description, explicit_bucket_boundaries_advisory=buckets)

    def gauge(self, name: str, description: str, samples: Samples, *, total: bool = False) -> None:
        """Calls `samples` at each scrape. A `total` only grows, and is exported as a counter."""
        callbacks = [lambda _: [Observation(*sample) for sample in samples()]]
        if total:
            self._meter.create_observable_counter(name, callbacks, description=description)
        else:
            self._meter.create_observable_gauge(name, callbacks, description=description)
            self._gauges[name] = _Gauge(name, description, samples)

    def render(self, only: Collection[str] = ()) -> bytes:
        """With `only`, just those gauges: a whole page takes too long to be read every second."""
        chosen = (generate_latest(each) for name, each in self._gauges.items() if name in only)
        return b"".join(chosen) if only else generate_latest(self._registry)
