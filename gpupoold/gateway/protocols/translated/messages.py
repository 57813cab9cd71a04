"""Anthropic's Messages API, as requests for chat."""

from collections.abc import Iterator
from itertools import chain

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.base import ApiProtocol, is_list_of, model_of
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.translated.conversation import Conversation, Part, image
from gpupoold.gateway.protocols.translated.fields import Fields
from gpupoold.gateway.protocols.translated.messages_reply import MessageReply, TokenCount, error_of
from gpupoold.gateway.protocols.translated.protocol import NO_BUILT_IN_TOOLS, NO_FILES, Translated
from gpupoold.gateway.protocols.translation import Translation

_STATELESS = "the gateway keeps no state. Send the whole conversation in messages"
_REFUSED = {
    "compaction": "the gateway does not shorten a conversation",
    "container": NO_BUILT_IN_TOOLS,
    "mcp_servers": NO_BUILT_IN_TOOLS,
    "resumption": _STATELESS,
    "thread": _STATELESS,
}
_TRANSLATED = (
    "context_management max_tokens messages output_config output_format stop_sequences system "
    "thinking tool_choice tools"
)
_IGNORED = (
    "billing_policy cache_control diagnostics fallback_credit_token fallbacks inference_geo "
    "metadata server_timeout_minutes service_tier speed"
)
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins with this. It differs in each request, so that no prefix would be cached.
_BILLING = "x-anthropic-billing-header"


class Messages(Translated):
    path = "/v1/messages"
    own_fields = {*_REFUSED, *_TRANSLATED.split(), *_IGNORED.split()}

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {"type": "error", "error": error_of(error.status, error.message)}

    def translate(self, body: Fields, allow_remote_media: bool) -> tuple[Json, Translation]:
        reply = MessageReply(model_of(body.values))
        chat = _prompt(body, allow_remote_media) | _tool_choice(body)
        if (most := body.required("max_tokens", int)) < 1:
            raise body.invalid("max_tokens", "must be at least 1")
        chat["max_tokens"] = most
        # vLLM refuses a budget if it has no reasoning parser, so one that cannot bind is left out.
        if (budget := body.object("thinking").get("budget_tokens", int)) and budget < most - 1:
            chat["thinking_token_budget"] = budget
        if stops := body.get("stop_sequences", list):
            if not is_list_of(stops, str):
                raise body.invalid("stop_sequences", "must be a list of strings")
            chat["stop"] = stops
        if body.get("stream", bool):  # the first event has the count of the prompt
            chat["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return chat, reply


class CountTokens(Messages):
    path = "/v1/messages/count_tokens"
    route = "/tokenize"
    own_fields = {*Messages.own_fields, "stream"}

    def translate(self, body: Fields, allow_remote_media: bool) -> tuple[Json, Translation]:
        return _prompt(body, allow_remote_media), TokenCount()

    def request(self, model: str, body: Json) -> InferenceRequest:
        return ApiProtocol.request(self, model, body)


def _prompt(body: Fields, allow_remote_media: bool) -> Json:
    """The fields that a chat template reads."""
    body.refuse(_REFUSED)
    for edit in body.object("context_management").each("edits"):
        if not edit.required("type").startswith("clear_thinking"):  # templates see to that
            raise edit.unsupported("type", _REFUSED["compaction"])
    chat = _Reader(allow_remote_media).read(body)
    if tools := [*map(_tool, body.each("tools"))]:
        chat["tools"] = tools
    config, thinking = body.object("output_config"), body.object("thinking")
    config.refuse({"task_budget": "the engine has none. Use max_tokens"})
    if thinking.values:
        kind = thinking.one_of("type", "enabled", "adaptive", "between_tools", "disabled")
        given = body.object("chat_template_kwargs").values
        chat["chat_template_kwargs"] = {"enable_thinking": kind in ("enabled", "adaptive")} | given
    if effort := config.get("effort", str):
        chat.setdefault("reasoning_effort", effort)
    for output in (body.object("output_format"), config.object("format")):
        if output.values:
            schema = {"name": "answer", "schema": output.required("schema", dict)}
            chat["response_format"] = {
                "type": output.one_of("type", "json_schema"),
                "json_schema": schema,
            }
    return chat


def _tool(tool: Fields) -> Json:
    if tool.get("type", str) not in (None, "custom"):
        raise tool.unsupported("type", NO_BUILT_IN_TOOLS)
    description = tool.get("description", str) or ""
    if examples := tool.get("input_examples", list):
        description += f"\nExamples of input: {encode(examples).decode()}"
    function = {
        "name": tool.required("name"),
        "description": description,
        "parameters": tool.required("input_schema", dict),
    }
    return {"type": "function", "function": function | tool.present("strict")}


def _tool_choice(body: Fields) -> Json:
    choice = body.object("tool_choice")
    kind = choice.one_of("type", *_TOOL_CHOICES, "tool", default="auto")
    if not body.values.get("tools"):
        if kind in ("any", "tool"):
            raise body.invalid("tool_choice", "asks for a tool, and there are no tools")
        return {}
    named = kind == "tool" and {"type": "function", "function": {"name": choice.required("name")}}
    parallel = not choice.get("disable_parallel_tool_use", bool)
    return {"tool_choice": named or _TOOL_CHOICES[kind], "parallel_tool_calls": parallel}


class _Reader:
    def __init__(self, allow_remote_media: bool) -> None:
        self._allow_remote_media = allow_remote_media
        self._conversation = Conversation()

    def read(self, body: Fields) -> Json:
        self._system(body, "system")
        if not (messages := [*body.each("messages")]):
            raise body.invalid("messages", "must not be empty")
        roles = [message.one_of("role", "user", "assistant", "system") for message in messages]
        last_turn = max((at for at, role in enumerate(roles) if role == "user"), default=0)
        chat: Json = {}
        for at, (message, role) in enumerate(zip(messages, roles, strict=True)):
            if role != "system":
                self._message(message, role)
                continue
            if effort := message.object("output_config").get("effort", str):
                chat["reasoning_effort"] = effort
            clear_at = message.one_of("clear_at", "never", "next_user_message", default="never")
            if clear_at == "never" or at >= last_turn:
                self._system(message, "content")
        return chat | self._conversation.as_chat(continued=True)

    def _system(self, holder: Fields, name: str) -> None:
        for block in holder.content(name, "text"):
            block.one_of("type", "text")
            text = block.required("text")
            if text := text.partition("\n")[2] if text.startswith(_BILLING) else text:
                self._conversation.say("system", [text])

    def _message(self, message: Fields, role: str) -> None:
        # Without the user's turn, the model would go on with the answer before it.
        if (content := message.values.get("content")) is None or (role == "user" and content == []):
            raise message.invalid("content", "is required")
        conversation = self._conversation
        parts: list[Part] = []  # they follow the results of tools, as chat requires
        for block in message.content("content", "text"):
            match role, block.required("type"):
                case "assistant", "thinking":
                    conversation.think(block.required("thinking"))
                case "assistant", "redacted_thinking":
                    pass  # only Anthropic's own models can read it
                case "assistant", "tool_use":
                    arguments = encode(block.required("input", dict)).decode()
                    conversation.call(block.required("id"), block.required("name"), arguments)
                case "user", "tool_result":
                    status = block.one_of("status", "completed", "failed", default="completed")
                    failed = ["Error:"] if block.get("is_error", bool) or status == "failed" else []
                    result = chain(failed, *map(self._parts, block.content("content", "text")))
                    conversation.result(block.required("tool_use_id"), result)
                case _:
                    parts += self._parts(block)
        if parts:
            conversation.say(role, parts)

    def _parts(self, block: Fields) -> Iterator[Part]:
        match block.required("type"):
            case "text":
                yield block.required("text")
            case "image":
                yield image(self._url(block.object("source")))
            case "tool_reference":  # the model has every tool from the start
                yield block.required("tool_name")
            case "document" | "search_result":
                yield from self._document(block)
            case _:
                raise block.unsupported("type", "chat has no such content in this place")

    def _document(self, block: Fields) -> Iterator[Part]:
        block.object("citations").refuse({"enabled": "the engine gives no citations"})
        yield from filter(None, (block.get("title", str), block.get("context", str)))
        if block.values["type"] == "search_result":
            yield block.required("source")
            yield from self._passages(block)
        elif (kind := (source := block.object("source")).required("type")) == "text":
            yield source.required("data")
        elif kind == "content":
            yield from self._passages(source)
        else:
            raise source.unsupported("type", "the engine reads no PDF. Send its text or its images")

    def _passages(self, holder: Fields) -> Iterator[Part]:
        for block in holder.content("content", "text"):
            block.one_of("type", "text", "image")
            yield from self._parts(block)

    def _url(self, source: Fields) -> str:
        if source.get("type", str) == "file":
            raise source.unsupported("type", NO_FILES)
        if source.one_of("type", "base64", "url") == "url":
            return source.media_url("url", self._allow_remote_media)
        return f"data:{source.required('media_type')};base64,{source.required('data')}"
