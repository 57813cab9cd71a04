from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.base import is_list_of
from gpupoold.gateway.protocols.encoded import Pieces, extend_last_string
from gpupoold.gateway.protocols.generation import Generation


class Completions(Generation):
    route = "completions"
    token_limits = ("max_tokens",)
    continued_fields = ("prompt", "kv_transfer_params")

    def prepare(self, body: Json) -> None:
        if body.get("max_tokens") is None:
            body["max_tokens"] = 16  # the API's default, which must not start afresh at each move

    def prompts(self, body: Json) -> int:
        """A list of numbers is one prompt in tokens. Any other list is several prompts."""
        prompt = body.get("prompt")
        return len(prompt) if isinstance(prompt, list) and not is_list_of(prompt, int) else 1

    def can_continue(self, body: Json) -> bool:
        return body.get("logprobs") is None  # they carry offsets into the text

    def takes_text(self, body: Json) -> bool:
        prompt = body.get("prompt") or []
        return isinstance(prompt, str) or (is_list_of(prompt, str) and len(prompt) == 1)

    def choice_saying(self, texts: Mapping[str, str]) -> Json:
        return {"text": texts.get("content", "")}

    def continue_from(self, fields: Mapping[str, bytes], progress: Progress) -> dict[str, Pieces]:
        if progress.by_ids:
            changes = {"prompt": progress.all_ids}
        else:
            changes = {"prompt": extend_last_string(fields["prompt"], progress.text)}
        if "kv_transfer_params" in fields:  # a client's own describe the first prompt
            changes["kv_transfer_params"] = [b"null"]
        return changes
