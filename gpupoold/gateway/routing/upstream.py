from collections.abc import Callable, Mapping

import attrs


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
    health_path: str = "/health"
    key: Callable[[], str] = str
    ready: bool = True
    draining: bool = False
    gone: bool = False
    reachable: bool = True  # cleared by a failed connection or probe, set again by a probe
    heard: bool = False  # it has sent output since the monitor last looked
    silent: bool = False  # it has yet to answer a probe for one token, so others are preferred
    hung_since: float | None = None  # it passes its health check, and generates nothing
    suspect_until: float = 0  # after a failure, any other upstream is preferred until then
    load: int = 0  # this gateway's open requests to it, weighted by size
    last_used: float = 0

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

    @property
    def evacuating(self) -> bool:
        """Whether its requests should move as soon as they can."""
        return self.draining or not self.reachable or self.hung_since is not None

    @property
    def in_service(self) -> bool:
        return self.ready and not self.evacuating
