from collections.abc import Callable

import attrs


@attrs.define(eq=False)
class Upstream:
    """A server that takes requests: a replica (a borrower's engine) or a fallback."""

    name: str
    url: str  # of the API, with its /v1
    is_replica: bool = True
    model: str | None = None  # its own name for the model, if that differs
    continues: bool = True  # it has vLLM's extensions, so it can continue a stream
    key: Callable[[], str] = str
    ready: bool = True
    draining: bool = False
    gone: bool = False
    reachable: bool = True  # cleared by a failed connection or probe, set again by a probe
    suspect_until: float = 0  # after a failure, any other upstream is preferred until then
    load: int = 0  # this gateway's open requests to it, weighted by size
    last_used: float = 0

    @property
    def evacuating(self) -> bool:
        """Whether its requests should move as soon as they can."""
        return self.draining or not self.reachable

    @property
    def in_service(self) -> bool:
        return self.ready and not self.evacuating
