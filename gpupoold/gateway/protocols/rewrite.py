"""Makes the client's events: without what only the gateway asked for, and all as one stream's."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gpupoold.api import Json
from gpupoold.gateway.protocols.answer import Answer
from gpupoold.gateway.protocols.chunks import NO_PROMPT_IDS, Event, Fields
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.seam import says_something

# Within a string these quotes would be escaped, so only the fields themselves match.
_IDS = re.compile(rb'"token_ids":\s*+\[[\d,\s]*+\]')
_ONLY_FOR_ITS_IDS = b'"delta":{},"logprobs":null,"finish_reason":null'


def rewrite(
    event: Event, changed: Mapping[str, Any], request: InferenceRequest, continues: Answer | None
) -> bytes:
    """A frame, or nothing if the client would not have had this event from one engine."""
    data, first = event.data, event.choices[0]
    if not request.wants_ids and len(event.choices) == 1 and _ONLY_FOR_ITS_IDS in data:
        return b""
    fields: dict[str, Any] = dict(event.fields)
    if continues and continues.begun and event.choices_without_role:
        if not says_something(first):
            return b""
        fields["choices"] = event.choices_without_role
    if continues and continues.index:
        (choice,) = msgspec.json.decode(fields["choices"], type=list[Fields])
        fields["choices"] = [{**choice, "index": continues.index}]
    if continues or not changed.keys().isdisjoint(fields):
        data = encode({k: v for k, v in (fields | dict(changed)).items() if v is not None})
    if not request.wants_ids:
        data = _IDS.sub(b'"token_ids":null', data)
    elif event.prompt_ids and not (continues and continues.begun):
        data = data.replace(NO_PROMPT_IDS, b'"prompt_token_ids":[%b]' % event.prompt_ids, 1)
    return frame(data)


def own_event(identity: Json, index: int, said: Json, **ending: str | None) -> bytes:
    choice = {"index": index, **said, "logprobs": None, **ending}
    return frame(encode({**identity, "choices": [choice]}))


def usage_of(prompt: int, completion: int, reasoning: int | None) -> Json:
    usage: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if reasoning is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return usage


def frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % data.replace(b"\n", b" ")
