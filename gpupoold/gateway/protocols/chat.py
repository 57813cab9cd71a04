from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.gateway.errors import invalid
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.base import is_list_of
from gpupoold.gateway.protocols.encoded import Pieces, encode, extend_last_string, is_truthy
from gpupoold.gateway.protocols.generation import Generation

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class ChatCompletions(Generation):
    route = "chat/completions"
    has_template = True
    continued_fields = (
        "messages",
        "continue_final_message",
        "add_generation_prompt",
        "kv_transfer_params",
    )

    def prepare(self, body: Json) -> None:
        if not (body.get("messages") and is_list_of(body["messages"], dict)):
            raise invalid("messages", "must be a list of at least one object")
        if body.get("continue_final_message") and "content" in (answer := body["messages"][-1]):
            answer["content"] = answer.pop("content")  # last, where `continue_from` finds it

    def generates_silently(self, body: Json) -> bool:
        return not body.get("stream") or body.get("include_reasoning") not in (None, True)

    def can_continue(self, body: Json) -> bool:
        return not self.generates_silently(body)  # we cannot pass on reasoning that we never saw

    def takes_ids(self, body: Json) -> bool:
        """vLLM ignores them if it needs the messages for more than their text."""
        contents = (message.get("content") for message in body["messages"])
        parts = (part for each in contents if isinstance(each, list) for part in each)
        has_media = any(isinstance(p, dict) and p.get("type") not in _TEXT_PARTS for p in parts)
        return not (has_media or body.get("return_prompt_text"))

    def takes_text(self, body: Json) -> bool:
        if body.get("continue_final_message"):
            return isinstance(body["messages"][-1].get("content"), str)
        return body.get("add_generation_prompt") is not False

    def choice_saying(self, texts: Mapping[str, str]) -> Json:
        return {"delta": texts}

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
        # A client's own kv_transfer_params describe the first prompt, so they are replaced.
        if progress.by_ids:
            return {"kv_transfer_params": [b'{"prompt_token_ids":', *progress.all_ids, b"}"]}
        messages = fields["messages"]
        if is_truthy(fields.get("continue_final_message", b"")):
            # If the message has a reasoning field already, an engine takes the later one.
            reasoning = b",%b" % encode(progress.reasoning)[1:-1] if progress.reasoning else b""
            pieces = extend_last_string(messages, progress.text, reasoning)
        else:
            answer = {"role": "assistant", "content": progress.text, **progress.reasoning}
            pieces = [memoryview(messages)[:-1], b",", encode(answer), b"]"]
        return {
            "messages": pieces,
            "continue_final_message": [b"true"],
            "add_generation_prompt": [b"false"],
            **({"kv_transfer_params": [b"null"]} if "kv_transfer_params" in fields else {}),
        }
