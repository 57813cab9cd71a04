from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.gateway.errors import invalid
from gpupoold.gateway.protocols.base import is_list_of
from gpupoold.gateway.protocols.encoded import Pieces, encode, extend_last_string, is_truthy
from gpupoold.gateway.protocols.generation import Generation
from gpupoold.gateway.protocols.request import Progress


class ChatCompletions(Generation):
    route = "chat/completions"
    empty_choice: Json = {"delta": {}}
    continued_fields = ("messages", "continue_final_message", "add_generation_prompt")

    def prepare(self, body: Json) -> None:
        if not (body.get("messages") and is_list_of(body["messages"], dict)):
            raise invalid("messages", "must be a list of at least one object")
        if body.get("continue_final_message") and "content" in (answer := body["messages"][-1]):
            answer["content"] = answer.pop("content")  # last, where `continue_from` finds it

    def generates_silently(self, body: Json) -> bool:
        return not body.get("stream") or body.get("include_reasoning") not in (None, True)

    def can_continue(self, body: Json) -> bool:
        if self.generates_silently(body):  # we cannot pass on reasoning that we never saw
            return False
        if body.get("continue_final_message"):
            return isinstance(body["messages"][-1].get("content"), str)
        return body.get("add_generation_prompt") is not False

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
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
        }
