"""How long an upstream may be idle before a request moves, and before it is given up.

An idle request may only be queued or in a long prefill. So a short wait moves a request only if
it loses nothing by moving. Giving up takes other evidence, or ten times as long.
"""

from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.routing.upstream import Upstream

# An engine should get through this much in each stall timeout. At the default of 10 s that is
# about 1,000 prompt tokens, or 5 generated ones, a second: far slower than any GPU.
_PROMPT_BYTES = 40_000
_TOKENS = 50
_DEFAULT_MAX_TOKENS = 2000
_QUEUE = 3  # stall timeouts that a request may spend in an engine's queue
_IN_TRANSIT = 1.0  # seconds for the last bytes of an engine that has exited


def first_token_timeout(request: InferenceRequest, stall: float) -> float:
    stalls = _QUEUE + request.body.size / _PROMPT_BYTES
    if request.generates_silently:
        stalls += (request.max_tokens or _DEFAULT_MAX_TOKENS) / _TOKENS
    return stall * stalls


def give_up_timeout(upstream: Upstream, move_after: float, stall: float, has_token: bool) -> float:
    if upstream.gone or (upstream.hung and upstream.draining):
        return min(_IN_TRANSIT, stall)
    if upstream.reachable:
        return 10 * move_after
    if not upstream.draining:
        return _QUEUE * stall
    # It has had its SIGTERM. Unlike vLLM, many servers then stop listening and yet finish.
    if not upstream.continues:
        return move_after
    return min(_IN_TRANSIT, stall) if has_token else stall
