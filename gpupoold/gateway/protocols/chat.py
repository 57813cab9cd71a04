from gpupoold.api import Json
from gpupoold.gateway.errors import invalid
from gpupoold.gateway.protocols.base import ApiProtocol, Progress, is_list_of


class ChatCompletions(ApiProtocol):
    route = "chat/completions"
    empty_choice: Json = {"delta": {}}

    def prepare(self, body: Json) -> None:
        if not (body.get("messages") and is_list_of(body["messages"], dict)):
            raise invalid("messages", "must be a list of at least one object")

    def generates_silently(self, body: Json) -> bool:
        return not body.get("stream") or body.get("include_reasoning") not in (None, True)

    def can_continue(self, body: Json) -> bool:
        if self.generates_silently(body):  # we cannot pass on reasoning that we never saw
            return False
        if body.get("continue_final_message"):
            return isinstance(body["messages"][-1].get("content"), str)
        return body.get("add_generation_prompt") is not False

    def continue_from(self, body: Json, progress: Progress) -> None:
        if not body.get("continue_final_message"):
            body["messages"].append({"role": "assistant", "content": ""})
        answer = body["messages"][-1]
        answer.update(progress.reasoning, content=answer["content"] + progress.text)
        body.update(continue_final_message=True, add_generation_prompt=False)
