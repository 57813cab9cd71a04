from collections.abc import Callable, Mapping
from hashlib import blake2b

import attrs

from gpupoold.gateway.routing.occupancy import Occupancy

_BYTES_PER_LOAD = 16 << 10  # a prompt of this size weighs as much as one more request


def load_of(size: int) -> int:
    return 1 + size // _BYTES_PER_LOAD


@attrs.define(eq=False)
class Upstream:
    """A server that takes requests: a replica (a borrower's engine) or a fallback."""

    name: str
    url: str  # of the API, with its /v1
    is_replica: bool = True
    model: str | None = None  # its own name for the model, if that differs
    # A replica's: each name that clients ask for, and the engine's for it.
    served_names: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    continues: bool = True  # it has vLLM's extensions, so it can continue a stream
    takes_priority: bool = False  # the gateway sets the priority of its requests
    weights: str = ""  # where they come from; a begun stream moves only to the same
    tokenizer: str = ""  # equal where token ids mean the same; empty if that is not known
    health_path: str = "/health"
    load_gauges: tuple[str, ...] = ()
    key: Callable[[], str] = str
    ready: bool = True
    draining: bool = False
    gone: bool = False
    reachable: bool = True  # cleared by a failed connection or probe, set again by a probe
    heard: bool = False  # it has sent output since the monitor last looked
    silent: bool = False  # it has yet to answer a probe for one token, so others are preferred
    hung_since: float | None = None  # it passes its health check, and generates nothing
    suspect_until: float = 0  # after a failure, any other upstream is preferred until then
    load: int = 0  # this gateway's open interactive requests to it, weighted by size
    occupancy: Occupancy = attrs.field(factory=Occupancy)
    last_used: float = 0
    cards: int = 1
    card_tflops: float = 0  # of each, if that is known
    sent: float = 0  # the load that this gateway gave it of late
    due: float = 0  # its share of all load over that time
    seed: int = attrs.field(init=False)  # for hashing, the same on every gateway

    @seed.default
    def _seed(self) -> int:
        return int.from_bytes(blake2b(self.name.encode(), digest_size=8).digest())

    def url_of(self, route: str) -> str:
        """A route is below /v1, unless it begins with a slash."""
        base, mark, query = self.url.partition("?")
        base = base.rstrip("/")
        path = base.removesuffix("/v1") + route if route.startswith("/") else f"{base}/{route}"
        return path + mark + query

    def own_name(self, model: str) -> str | None:
        """What to ask it for in place of the client's `model`, if that differs."""
        own = self.model or self.served_names.get(model)
        return None if own == model else own

    @property
    def hung(self) -> bool:
        return self.hung_since is not None

    def is_suspect(self, now: float) -> bool:
        return self.silent or self.suspect_until > now

    @property
    def evacuating(self) -> bool:
        """Whether its requests should move as soon as they can."""
        return self.draining or not self.reachable or self.hung_since is not None

    @property
    def in_service(self) -> bool:
        return self.ready and not self.evacuating
