from gpupoold.api import Json
from gpupoold.gateway.protocols.base import ApiProtocol, Progress, is_list_of


class Completions(ApiProtocol):
    route = "completions"
    token_limits = ("max_tokens",)
    empty_choice: Json = {"text": ""}

    def prepare(self, body: Json) -> None:
        if body.get("max_tokens") is None:
            body["max_tokens"] = 16  # the API's default, which must not start afresh at each move

    def can_continue(self, body: Json) -> bool:
        prompt = body.get("prompt")
        is_text = isinstance(prompt, str) or bool(prompt and is_list_of(prompt, str))
        return is_text and body.get("logprobs") is None  # logprobs carry offsets into the text

    def continue_from(self, body: Json, progress: Progress) -> None:
        body["prompt"] = "".join(body["prompt"]) + progress.text
