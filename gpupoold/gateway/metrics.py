"""The gateway's metrics. No label takes its value from a client."""

from enum import StrEnum

from gpupoold.telemetry.metrics import Metrics

UNKNOWN_MODEL = "unknown"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Outcome(StrEnum):
    COMPLETED = "completed"
    RETRIED = "retried"  # and then completed
    CONTINUED = "continued"  # and then completed
    TRUNCATED = "truncated"
    REFUSED = "refused"
    FAILED = "failed"
    CANCELLED = "cancelled"


class GatewayMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.requests = self.counter(
            "gpupoold_gateway_requests", "Requests that have ended, by how."
        )
        self.unavailable = self.counter(
            "gpupoold_gateway_unavailable", "Requests that were answered 503, by the error's code."
        )
        self._tokens = self.counter(
            "gpupoold_gateway_tokens", "Tokens as in usage, counted once across moves."
        )
        self.first_token = self.histogram(
            "gpupoold_gateway_time_to_first_token_seconds",
            "From a streamed request's arrival to its first event.",
            _BUCKETS,
        )
        self._add_codes(UNKNOWN_MODEL, "identity_provider_unavailable")

    def add_model(self, model: str) -> None:
        """Starts each series at 0, since Prometheus sees no increase in one that appears at 1."""
        for outcome in Outcome:
            self.requests.add(0, {"model": model, "outcome": outcome.value})
        self._add_codes(model)

    def _add_codes(self, model: str, *more: str) -> None:
        for code in ("no_replica", "overloaded", *more):
            self.unavailable.add(0, {"model": model, "code": code})

    def count_tokens(self, key: str, model: str, prompt: int, completion: int) -> None:
        for kind, count in (("prompt", prompt), ("completion", completion)):
            if count > 0:
                self._tokens.add(count, {"key": key, "model": model, "kind": kind})
