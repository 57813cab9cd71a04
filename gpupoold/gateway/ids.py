"""The headers that tie a request to its lines in logs, and to a trace."""

import re
import secrets
from collections.abc import Mapping

from gpupoold.gateway.call import Call

# An engine repeats the id in its log and in every event, so it must be short and plain.
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")


def new_call(headers: Mapping[str, str]) -> Call:
    """A header that is malformed counts as absent, since a proxy may have added it."""
    if _REQUEST_ID.fullmatch(given := headers.get("X-Request-Id", "")):
        # vLLM aborts some requests by this id, so no client may choose another's.
        own, for_engines = given, f"{given}-{secrets.token_hex(6)}"
    else:
        own = for_engines = secrets.token_hex(16)
    # Anthropic's clients read only the second of these.
    call = Call({"X-Request-Id": for_engines}, {"X-Request-Id": own, "Request-Id": own}, id=own)
    if trace := _TRACEPARENT.fullmatch(headers.get("traceparent", "")):
        call.engine_headers["traceparent"], call.trace_id = trace[0], trace[1]
        if _TRACESTATE.fullmatch(state := headers.get("tracestate", "")):
            call.engine_headers["tracestate"] = state
    return call
