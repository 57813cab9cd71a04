"""OpenAI's Responses API, as requests for chat."""

from collections.abc import Iterator

from gpupoold.api import Json
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.translated.conversation import Conversation, Part, image
from gpupoold.gateway.protocols.translated.fields import Fields
from gpupoold.gateway.protocols.translated.protocol import NO_BUILT_IN_TOOLS, NO_FILES, Translated
from gpupoold.gateway.protocols.translated.responses_reply import ResponseReply
from gpupoold.gateway.protocols.translated.responses_tools import Tool, read_tools
from gpupoold.gateway.protocols.translation import Translation

_STATELESS = (
    "the gateway stores no responses, since a replica can be taken back at any moment. "
    "Send the whole conversation in input, with store set to false"
)
_NO_LOGPROBS = "only /v1/chat/completions gives log probabilities"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "the gateway stores no responses. Use stream for a long answer",
    "prompt": "the gateway stores no prompts. Send instructions",
    "context_management": "the gateway does not shorten a conversation",
    "moderation": "the gateway moderates nothing",
    "top_logprobs": _NO_LOGPROBS,
}
_TRANSLATED = (
    "input instructions max_output_tokens parallel_tool_calls reasoning text tool_choice tools"
)
_IGNORED = (
    "client_metadata include max_tool_calls metadata prompt_cache_options prompt_cache_retention "
    "service_tier store stream_options truncation"
)


class Responses(Translated):
    path = "/v1/responses"
    own_fields = {*_REFUSED, *_TRANSLATED.split(), *_IGNORED.split()}

    def translate(self, body: Fields, allow_remote_media: bool) -> tuple[Json, Translation]:
        body.refuse(_REFUSED)
        body.object("prompt_cache_options").refuse({"prewarm": "set max_output_tokens to 1"})
        if "message.output_text.logprobs" in (body.get("include", list) or ()):
            raise body.invalid("include", f"cannot have logprobs: {_NO_LOGPROBS}")
        chat, tools = read_tools(body)
        chat |= _messages(body, allow_remote_media) | _format(body.object("text"))
        if (most := body.get("max_output_tokens", int)) is not None:
            if most < 1:
                raise body.invalid("max_output_tokens", "must be at least 1")
            chat["max_completion_tokens"] = most
        if effort := body.object("reasoning").get("effort", str):
            chat["reasoning_effort"] = effort
        if body.get("stream", bool):
            chat["stream_options"] = {"include_usage": True}
        return chat, ResponseReply(body.values, tools)


def _format(text: Fields) -> Json:
    chat, given = text.present("verbosity"), text.object("format")
    kind = given.one_of("type", "text", "json_object", "json_schema", default="text")
    if kind != "text":
        chat["response_format"] = {"type": kind}
    if kind == "json_schema":
        schema = {"name": given.required("name"), "schema": given.required("schema", dict)}
        chat["response_format"]["json_schema"] = schema | given.present("description", "strict")
    return chat


def _messages(body: Fields, allow_remote_media: bool) -> Json:
    conversation, incomplete = Conversation(), False
    if instructions := body.get("instructions", str):
        conversation.say("system", [instructions])
    given = body.values.get("input")
    if isinstance(given, str):
        conversation.say("user", [given])
    elif isinstance(given, list) and given:
        for item in body.each("input"):
            _add(item, conversation, allow_remote_media)
            incomplete = item.get("status", str) in ("incomplete", "in_progress")
    else:
        raise body.invalid("input", "must be a string, or a list of at least one item")
    chat = conversation.as_chat(continued=incomplete)
    if not chat["messages"]:
        raise body.invalid("input", "has nothing that the model can read")
    return chat


def _add(item: Fields, conversation: Conversation, allow_remote_media: bool) -> None:
    is_reference = item.values.keys() <= {"id", "type"} and "id" in item.values
    match item.get("type", str) or ("item_reference" if is_reference else "message"):
        case "message":
            role = item.one_of("role", "user", "assistant", "system", "developer")
            parts = _parts(item, "content", allow_remote_media)
            conversation.say("system" if role == "developer" else role, parts)
        case "reasoning":  # its encrypted_content is only for OpenAI's own models
            thoughts = [*item.each("content")] or item.each("summary")
            conversation.think("\n".join(each.required("text") for each in thoughts))
        case "function_call":
            arguments = item.required("arguments") or "{}"
            conversation.call(item.required("call_id"), Tool.named_in(item).function, arguments)
        case "custom_tool_call":
            arguments = encode({"input": item.required("input")}).decode()
            conversation.call(item.required("call_id"), Tool.named_in(item).function, arguments)
        case "function_call_output" | "custom_tool_call_output":
            parts = _parts(item, "output", allow_remote_media)
            conversation.result(item.required("call_id"), parts)
        case "item_reference" | "compaction":
            raise item.invalid("id", f"cannot be looked up: {_STATELESS}")
        case _:
            raise item.unsupported("type", NO_BUILT_IN_TOOLS)


def _parts(item: Fields, name: str, allow_remote_media: bool) -> Iterator[Part]:
    if item.values.get(name) is None:
        raise item.invalid(name, "is required")
    for part in item.content(name, "input_text"):
        match part.required("type"):
            case "input_text" | "output_text" | "text":
                yield part.required("text")
            case "refusal":
                yield part.required("refusal")
            case "input_image":
                part.refuse({"file_id": NO_FILES})
                url = part.media_url("image_url", allow_remote_media)
                detail = part.get("detail", str)
                yield image(url, detail=detail) if detail in ("low", "high") else image(url)
            case "input_audio" if "audio_url" in part.values:
                url = part.media_url("audio_url", allow_remote_media)
                yield {"type": "audio_url", "audio_url": {"url": url}}
            case "input_audio":
                part.refuse({"file_id": NO_FILES})
                yield {"type": "input_audio", "input_audio": part.required("input_audio", dict)}
            case _:
                raise part.unsupported("type", "the engine reads only text, images and audio")
