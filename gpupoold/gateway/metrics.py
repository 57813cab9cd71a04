"""The gateway's metrics. No label takes its value from a client."""

from enum import StrEnum

from gpupoold.telemetry.metrics import Counter, Metrics

UNKNOWN_MODEL = "unknown"
NO_TEAM = "none"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REFUSALS = ("model_not_found", "invalid_request")
_REFUSALS_WITHOUT_A_KEY = ("invalid_api_key", "unknown_url")
_REFUSALS_OF_A_TEAM = (
    "model_not_allowed",
    "requests_per_minute",
    "tokens_per_minute",
    "max_requests",
)


class Outcome(StrEnum):
    COMPLETED = "completed"
    RETRIED = "retried"  # and then completed
    CONTINUED = "continued"  # and then completed
    TRUNCATED = "truncated"
    REFUSED = "refused"
    FAILED = "failed"
    CANCELLED = "cancelled"


DEFERRED = "deferred"  # a batch request that is to be sent again


class GatewayMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.requests = self.counter(
            "gpupoold_gateway_requests", "Requests that have ended, by how."
        )
        self.batch_requests = self.counter(
            "gpupoold_gateway_batch_requests", "Batch requests that have ended, by how."
        )
        self.unavailable = self.counter(
            "gpupoold_gateway_unavailable", "Requests that were answered 503, by the error's code."
        )
        self._tokens = self.counter(
            "gpupoold_gateway_tokens", "Tokens as in usage, counted once across moves."
        )
        self.team_requests = self.counter(
            "gpupoold_gateway_team_requests", "A team's requests that have ended, by how."
        )
        self._team_tokens = self.counter(
            "gpupoold_gateway_team_tokens", "Tokens that a team was charged for."
        )
        self._refused = self.counter(
            "gpupoold_gateway_refused", "Requests that were answered 4xx, by the reason."
        )
        self.first_token = self.histogram(
            "gpupoold_gateway_time_to_first_token_seconds",
            "From a streamed request's arrival to its first event.",
            _BUCKETS,
        )
        self._add_codes(UNKNOWN_MODEL, "identity_provider_unavailable")
        for reason in _REFUSALS + _REFUSALS_WITHOUT_A_KEY:
            self._refused.add(0, {"team": NO_TEAM, "reason": reason})

    def add_team(self, team: str) -> None:
        for reason in _REFUSALS + _REFUSALS_OF_A_TEAM:
            self._refused.add(0, {"team": team, "reason": reason})

    def count_refusal(self, team: str, reason: str) -> None:
        """The reason may be an engine's code, which could be anything."""
        known = reason in _REFUSALS + _REFUSALS_WITHOUT_A_KEY + _REFUSALS_OF_A_TEAM
        self._refused.add(1, {"team": team, "reason": reason if known else "invalid_request"})

    def add_model(self, model: str) -> None:
        """Starts each series at 0, since Prometheus sees no increase in one that appears at 1."""
        for outcome in Outcome:
            self.requests.add(0, {"model": model, "outcome": outcome.value})
        self._add_codes(model)

    def _add_codes(self, model: str, *more: str) -> None:
        for code in ("no_replica", "overloaded", *more):
            self.unavailable.add(0, {"model": model, "code": code})

    def count_tokens(self, key: str, model: str, prompt: int, completion: int) -> None:
        _add_tokens(self._tokens, {"key": key, "model": model}, prompt, completion)

    def count_team_tokens(self, team: str, model: str, prompt: int, completion: int) -> None:
        _add_tokens(self._team_tokens, {"team": team, "model": model}, prompt, completion)


def _add_tokens(counter: Counter, labels: dict[str, str], prompt: int, completion: int) -> None:
    for kind, count in (("prompt", prompt), ("completion", completion)):
        if count > 0:
            counter.add(count, {**labels, "kind": kind})
