"""Who may use the gateway, and under which name their tokens are counted."""

from collections.abc import Mapping

import attrs

from gpupoold.gateway.auth.keys import ClientKeys
from gpupoold.gateway.auth.oidc import Provider
from gpupoold.gateway.errors import RequestError


@attrs.frozen
class Authenticator:
    """With neither keys nor a provider, it lets everyone in."""

    keys: ClientKeys | None
    provider: Provider | None

    async def identify(self, headers: Mapping[str, str]) -> str:
        if not (self.keys or self.provider):
            return "anonymous"
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise _unauthorized("Send a key as `Authorization: Bearer KEY`.")
        if self.keys and (name := self.keys.name_of(token)):
            return name
        if not self.provider:
            raise _unauthorized("The API key is not valid.")
        if problem := await self.provider.problem(token):
            raise _unauthorized(f"The token is not valid: {problem}.")
        return "oidc"  # a label for each subject would be unbounded


def _unauthorized(message: str) -> RequestError:
    return RequestError(401, "invalid_api_key", message)
