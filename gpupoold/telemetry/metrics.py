"""OpenTelemetry metrics, read in Prometheus' format."""

from collections.abc import Callable, Iterable, Mapping

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

Samples = Callable[[], Iterable[tuple[float, Mapping[str, str]]]]


class Metrics:
    """One component's metrics. The exporter adds `_total` to the name of a counter."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        reader = PrometheusMetricReader(
            disable_target_info=True, scope_info_enabled=False, registry=self._registry
        )
        self.meter = MeterProvider(
            [reader], exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
        ).get_meter("gpupoold")

    def gauge(self, name: str, description: str, samples: Samples) -> None:
        """Adds a gauge that calls `samples` for its values and labels at each scrape."""
        self.meter.create_observable_gauge(
            name,
            [lambda _: [Observation(value, labels) for value, labels in samples()]],
            description=description,
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)
