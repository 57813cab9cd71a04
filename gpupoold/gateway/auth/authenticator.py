"""Who may use the gateway, and under which name their tokens are counted."""

from collections.abc import Mapping

import attrs
import msgspec

from gpupoold.gateway.auth.keys import ClientKeys
from gpupoold.gateway.auth.oidc import InvalidToken, Provider
from gpupoold.gateway.errors import RequestError, invalid

# The key of this name is the batch service's. It may say in the header whose request it sends.
BATCH_KEY = "gpupoold-batch"
CALLER_HEADER = "X-Gpupoold-Caller"


@attrs.frozen
class Caller:
    name: str  # a key's. All tokens have one, since a label for each subject would be unbounded
    claimed: tuple[str, ...] | None = None  # the values of a token's team claim
    subject: str = ""  # a token's
    by_batch_service: bool = False


@attrs.frozen
class Authenticator:
    """With neither keys nor a provider, it lets everyone in."""

    keys: ClientKeys | None
    provider: Provider | None

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        if not (self.keys or self.provider):
            return Caller("anonymous")
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        # Anthropic's clients send both if they have both, and one may be meant for elsewhere.
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        secrets = [secret for secret in map(str.strip, offered) if secret]
        if not secrets:
            raise _unauthorized("Send a key as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        for secret in secrets:
            if self.keys and (name := self.keys.name_of(secret)):
                named = headers.get(CALLER_HEADER) if name == BATCH_KEY else None
                return _read_caller(named) if named else Caller(name)
        if not self.provider:
            raise _unauthorized("The API key is not valid.")
        problems = []
        for secret in secrets:
            try:
                return Caller("oidc", *await self.provider.read(secret))
            except InvalidToken as error:
                problems.append(str(error))
        raise _unauthorized(f"The token is not valid: {problems[0]}.")


def _read_caller(header: str) -> Caller:
    try:
        name, claimed = msgspec.json.decode(header, type=tuple[str, tuple[str, ...] | None])
    except ValueError:
        raise invalid(CALLER_HEADER, "must be a name and a list of teams, as JSON") from None
    return Caller(name, claimed, by_batch_service=True)


def _unauthorized(message: str) -> RequestError:
    return RequestError(401, "invalid_api_key", message)
