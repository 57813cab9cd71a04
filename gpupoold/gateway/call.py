"""What the server and the proxy tell each other about one request, besides its body."""

import time

import attrs

from gpupoold.gateway.metrics import NO_TEAM, UNKNOWN_MODEL, Outcome

# It marks a batch request, and holds how many are left for that model, this one included.
BATCH_HEADER = "X-Gpupoold-Batch"
BATCH_PRIORITY = 2**31 - 1  # the last that vLLM's 32 bits can hold


@attrs.define
class Call:
    engine_headers: dict[str, str] = attrs.field(factory=dict)  # for replicas only
    response_headers: dict[str, str] = attrs.field(factory=dict)
    priority: int = 0  # as vLLM takes it: lower goes first
    backlog: int = 0  # from BATCH_HEADER, so 0 for an interactive request
    moves: int = 0  # how often it went on to another upstream
    team: str = ""  # whose share of the gateway's own limits it takes
    # The rest is for the log, the metrics and the team's account.
    id: str = ""
    trace_id: str | None = None
    arrived: float = attrs.field(factory=time.monotonic)
    team_name: str | None = None
    team_label: str = NO_TEAM
    model: str = UNKNOWN_MODEL
    refusal: str = ""  # if it says more than the error's code
    deferred: bool = False  # it is batch work for which there is no room just now
    outcome: Outcome | None = None
    first_byte_after: float | None = None
    tokens: tuple[int, int] = (0, 0)  # of the prompt and of the completion
