from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.gateway.protocols.base import is_list_of
from gpupoold.gateway.protocols.encoded import Pieces, extend_last_string
from gpupoold.gateway.protocols.generation import Generation
from gpupoold.gateway.protocols.request import Progress


class Completions(Generation):
    route = "completions"
    token_limits = ("max_tokens",)
    empty_choice: Json = {"text": ""}
    continued_fields = ("prompt",)

    def prepare(self, body: Json) -> None:
        if body.get("max_tokens") is None:
            body["max_tokens"] = 16  # the API's default, which must not start afresh at each move

    def prompts(self, body: Json) -> int:
        """A list of numbers is one prompt in tokens. Any other list is several prompts."""
        prompt = body.get("prompt")
        return len(prompt) if isinstance(prompt, list) and not is_list_of(prompt, int) else 1

    def can_continue(self, body: Json) -> bool:
        prompt = body.get("prompt")
        is_text = isinstance(prompt, str) or bool(prompt and is_list_of(prompt, str))
        return is_text and body.get("logprobs") is None  # logprobs carry offsets into the text

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
        return {"prompt": extend_last_string(fields["prompt"], progress.text)}
