"""Checks bearer tokens against an OpenID Connect provider's rotating keys."""

import asyncio
import math
import re
import time
from contextlib import suppress
from typing import Any

import aiohttp
import jwt
import msgspec
import structlog

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.settings import Oidc, is_secure
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, cause_of
from gpupoold.settings.proxy import proxy_for

log = structlog.get_logger(__name__)

# HS256 and `none` are left out, since anyone who has the published key could sign those.
_ALGORITHMS = ["EdDSA", *(f"{kind}{n}" for kind in ("RS", "PS", "ES") for n in (256, 384, 512))]
_REFRESH = 300.0  # bounds how long a withdrawn key is honoured
_COOLDOWN = 5.0  # between fetches for unknown key ids, which anyone can make up
_CLOCK_SKEW = 30
_MAX_TEAM = 256  # characters
_MAX_DOCUMENT = 1 << 20
_SHOWN_ISSUER = re.compile(r"https?://[!-~]{1,200}")
# PyJWT's own texts can quote parts of the token.
_PROBLEMS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "its nbf or iat is in the future",
    jwt.InvalidAudienceError: "its aud is not this gateway's audience",
    jwt.InvalidIssuerError: "its iss is not this gateway's issuer",
    jwt.InvalidSignatureError: "its signature is wrong",
    jwt.InvalidAlgorithmError: "its alg is not that of the issuer's key",
    jwt.MissingRequiredClaimError: "it must have exp, iss and aud",
}


class InvalidToken(Exception):
    """Says why, without quoting the token."""


class Provider:
    def __init__(self, settings: Oidc, session: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._session = session
        self._keys: list[jwt.PyJWK] = []
        self._fetching = asyncio.Lock()
        self._fetched_at = -math.inf

    async def run(self) -> None:
        while True:
            async with self._fetching:
                fetched = await self._fetch()
            await asyncio.sleep(_REFRESH if fetched else _COOLDOWN)

    async def read(self, token: str) -> tuple[tuple[str, ...], str]:
        """The values of its team claim, and its subject. Raises InvalidToken."""
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise InvalidToken("it is neither a known API key nor a JWT") from None
        problem = "its signing key is not one of the issuer's"
        for key in self._matching(key_id) or await self._after_rotation(key_id):
            try:
                claims = jwt.decode(
                    token,
                    key,
                    _ALGORITHMS,
                    {"require": ["exp", "iss", "aud"]},
                    audience=self._settings.audience,
                    issuer=[self._settings.issuer],
                    leeway=_CLOCK_SKEW,
                )
            except Exception as error:  # PyJWT lets others through, as for an exp of Infinity
                problem = _PROBLEMS.get(type(error), "its header or its claims are malformed")
            else:
                teams = _values(claims, name) if (name := self._settings.team_claim) else ()
                return teams, claims.get("sub", "")
        raise InvalidToken(problem)

    def _matching(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _after_rotation(self, key_id: str | None) -> list[jwt.PyJWK]:
        async with self._fetching:
            if not self._matching(key_id) and time.monotonic() - self._fetched_at >= _COOLDOWN:
                try:
                    await self._fetch()
                finally:
                    self._fetched_at = time.monotonic()
        if not self._keys:
            message = "The identity provider cannot be reached."
            raise RequestError(503, "identity_provider_unavailable", message, retry_after=5)
        return self._matching(key_id)

    async def _fetch(self) -> bool:
        """On failure the keys stay as they are: a provider's outage must not become ours."""
        try:
            async with asyncio.timeout(5):
                document = await self._get(self._settings.jwks_url or await self._discover())
            keys = _signing_keys(document)
        except (*FAILURES, ValueError) as error:
            cause = cause_of(error) if isinstance(error, FAILURES) else str(error)
            log.warning("cannot fetch the OIDC keys", cause=cause)
            return False
        self._keys = keys
        return True

    async def _discover(self) -> str:
        issuer = self._settings.issuer
        document = await self._get(issuer.rstrip("/") + "/.well-known/openid-configuration")
        if (named := document.get("issuer")) != issuer:
            if not (isinstance(named, str) and _SHOWN_ISSUER.fullmatch(named)):
                raise ValueError("its discovery document names no issuer")
            raise ValueError(f"the provider calls itself {named}: set gateway.oidc.issuer to that")
        if not is_secure(url := str(document.get("jwks_uri"))):
            raise ValueError("its jwks_uri is not an https URL")
        return url

    async def _get(self, url: str) -> dict[str, Any]:
        shown = f"{url.partition('?')[0]:.200}"
        async with self._session.get(url, allow_redirects=False, proxy=proxy_for(url)) as response:
            if response.status != 200:
                raise ValueError(f"{shown} answered {response.status}")
            try:
                data = await read_capped(response.content, _MAX_DOCUMENT)
            except BodyTooLarge:
                raise ValueError(f"{shown} is larger than 1 MiB") from None
        try:
            return msgspec.json.decode(data, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise ValueError(f"{shown} is not a JSON object") from None


def _values(claims: dict[str, Any], name: str) -> tuple[str, ...]:
    """A name with dots is a path, such as realm_access.roles, unless a claim has that very name."""
    found: Any = claims
    for step in [name] if name in claims else name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    values = found if isinstance(found, list) else [found]
    texts = (str(value) for value in values if type(value) in (str, int))
    return tuple(text for text in texts if 0 < len(text) <= _MAX_TEAM and text.isprintable())


def _signing_keys(document: dict[str, Any]) -> list[jwt.PyJWK]:
    """Skips the keys of kinds that we cannot use."""
    keys = []
    for entry in msgspec.convert(document.get("keys"), list[Any]):
        with suppress(Exception):  # PyJWK lets many kinds of exception through
            if (key := jwt.PyJWK(entry)).public_key_use in (None, "sig"):
                keys.append(key)
    if not keys:
        raise ValueError("none of them is a usable signing key")
    return keys
