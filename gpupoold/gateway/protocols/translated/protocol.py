"""What the translated APIs have in common."""

from collections.abc import Collection

import attrs

from gpupoold.api import Json
from gpupoold.gateway.errors import invalid
from gpupoold.gateway.protocols.base import cost_of_parsing
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.translated.fields import Fields
from gpupoold.gateway.protocols.translation import Translation

NO_FILES = "the gateway stores no files. Send the content in the request"
NO_BUILT_IN_TOOLS = "the gateway has no built-in tools. Define a tool that the client runs"


class Translated(ChatCompletions):
    own_fields: Collection[str]  # any other is taken for one of the engine's, and is passed on

    def translate(self, body: Fields, allow_remote_media: bool) -> tuple[Json, Translation]:
        """Chat's fields for the `own_fields`, and what turns chat's reply into this API's."""
        raise NotImplementedError

    def cost_of_parsing(self, data: bytes) -> int:
        return cost_of_parsing(data, per_value=4)

    def accept(self, body: Json, allow_remote_media: bool) -> InferenceRequest:
        if body.get("n") not in (None, 1):
            raise invalid("n", "must be 1, since this API has one answer")
        chat, translation = self.translate(Fields(body), allow_remote_media)
        others = {name: value for name, value in body.items() if name not in self.own_fields}
        request = super().accept(others | chat, allow_remote_media)
        return attrs.evolve(request, translation=translation)
