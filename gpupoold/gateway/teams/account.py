"""What one team has used of its limits. It has no I/O and no clock.

A rate is a leaky bucket: use adds to a count, which falls by the limit each minute. A request's
tokens are known only at its end, so until then an estimate of its prompt is reserved.
"""

import math

import attrs

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.settings import Team

# Between two syncs a gateway takes this part of what is left, at most, without asking the others.
_OWN_PART = 1 / 16


@attrs.define
class RateLimited(RequestError):
    reason: str = ""  # for the metrics


@attrs.frozen
class Others:
    """What the other gateways hold."""

    open: int = 0
    reserved: int = 0
    claimed: int = 0  # requests that they are about to admit


@attrs.define(eq=False)
class Account:
    name: str
    team: Team
    at: float  # when the two rates were last brought up to date
    requests: float = 0
    tokens: float = 0
    open: int = 0
    reserved: int = 0
    # The rest matters only while limits are shared.
    others: Others = Others()
    asking: int = 0  # requests that wait for a sync
    unsent_requests: int = 0
    unsent_tokens: int = 0
    synced_at: float = -math.inf

    @property
    def idle(self) -> bool:
        return not (self.open or self.asking or self.requests or self.tokens)

    def advance(self, now: float) -> None:
        minutes, self.at = (now - self.at) / 60, now
        self.requests = _leaked(self.requests, self.team.requests_per_minute, minutes)
        self.tokens = _leaked(self.tokens, self.team.tokens_per_minute, minutes)

    def take(self, estimate: int, kept: float = 0) -> None:
        """Admits a request, or raises with the longest wait of the limits that it is past.

        It leaves the part `kept` of each limit to other requests.
        """
        team, waits = self.team, []
        requests, tokens, slots = self._left()
        requests -= int(kept * (team.requests_per_minute or 0))
        slots -= int(kept * (team.max_requests or 0))
        if (limit := team.requests_per_minute) and requests < 1:
            waits.append((60 * (1 - requests) / limit, limit, "requests_per_minute"))
        # A prompt above the whole limit would never fit, so it needs only all of the limit.
        wanted = (estimate or 1) + kept * (team.tokens_per_minute or 0)
        if (limit := team.tokens_per_minute) and tokens < (needed := min(wanted, limit)):
            waits.append((60 * (needed - tokens) / limit, limit, "tokens_per_minute"))
        if (limit := team.max_requests) and slots < 1:
            waits.append((1, limit, "max_requests"))
        if waits:
            wait, limit, reason = max(waits)
            what = "requests in flight" if reason == "max_requests" else reason.replace("_", " ")
            seconds = math.ceil(wait)
            message = f"Your team is at its limit of {limit} {what}. Try again in {seconds} s."
            raise RateLimited(429, "rate_limit_exceeded", message, None, seconds, reason=reason)
        self.requests += 1
        self.unsent_requests += 1
        self.open += 1
        self.reserved += estimate

    def give_back(self) -> None:
        """A request that was taken is not to count."""
        self.requests = max(0, self.requests - 1)
        self.unsent_requests -= 1

    def settle(self, estimate: int, tokens: int) -> None:
        self.open -= 1
        self.reserved -= estimate
        self.tokens += tokens
        self.unsent_tokens += tokens

    def has_plenty(self, estimate: int) -> bool:
        """Whether a request would fit even if every other gateway had taken its own part."""
        requests, tokens, slots = self._left()
        taken = self.unsent_requests + 1
        spent = self.unsent_tokens + taken * estimate
        return taken <= min(requests, slots) * _OWN_PART and spent <= tokens * _OWN_PART

    def headers(self) -> dict[str, str]:
        """As OpenAI sends them."""
        requests, tokens, _ = self._left()
        headers = {}
        for unit, limit, left in (
            ("requests", self.team.requests_per_minute, requests),
            ("tokens", self.team.tokens_per_minute, tokens),
        ):
            if limit:
                headers[f"x-ratelimit-limit-{unit}"] = str(limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(left)))
                headers[f"x-ratelimit-reset-{unit}"] = _duration(60 * (limit - left) / limit)
        return headers

    def _left(self) -> tuple[float, float, float]:
        team, others = self.team, self.others
        return (
            (team.requests_per_minute or math.inf) - self.requests - others.claimed,
            (team.tokens_per_minute or math.inf) - self.tokens - self.reserved - others.reserved,
            (team.max_requests or math.inf) - self.open - others.open - others.claimed,
        )


def _leaked(count: float, limit: int | None, minutes: float) -> float:
    return max(0, count - limit * minutes) if limit else 0


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{math.ceil(seconds * 1000)}ms" if seconds > 0 else "0s"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
