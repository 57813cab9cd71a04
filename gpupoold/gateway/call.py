"""What the server and the proxy tell each other about one request, besides its body."""

import attrs


@attrs.define
class Call:
    engine_headers: dict[str, str] = attrs.field(factory=dict)  # for replicas only
    response_headers: dict[str, str] = attrs.field(factory=dict)
    priority: int = 0  # as vLLM takes it: lower goes first
    moves: int = 0  # how often it went on to another upstream
