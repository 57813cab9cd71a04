"""The `gateway` section of the overlay."""

from collections.abc import Mapping
from typing import Annotated, Literal

import attrs
from yarl import URL

from gpupoold.api.schema.fields import Bytes, Duration, Field, Rule
from gpupoold.settings.address import is_loopback


def plain_url(text: str) -> URL | None:
    """Accepts only an HTTP URL without credentials, since those would reach the logs."""
    try:
        url = URL(text)
    except ValueError:
        return None
    plain = not (url.user or url.password or url.fragment or any(map(str.isspace, text)))
    return url if plain and url.scheme in ("http", "https") and url.host else None


def is_secure(text: str) -> bool:
    url = plain_url(text)
    return bool(url and (url.scheme == "https" or is_loopback(url.host or "")))


_Text = Annotated[str, Field(min_size=1, max_size=2048)]
_Count = Annotated[int, Field(minimum=0, maximum=1_000_000)]
_Url = Annotated[
    _Text,
    Field(rules=(Rule("must be an http(s) URL with no password", lambda v: bool(plain_url(v))),)),
]
_SecureUrl = Annotated[_Text, Field(rules=(Rule("must be an https URL", is_secure),))]
_Limit = Annotated[int, Field(minimum=1, maximum=10**12)]
_Origin = Annotated[
    _Text,
    Field(
        pattern=r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:_\[\]-]+",
        expects="* or an origin in lower case with no path, such as https://chat.example.com",
    ),
]


@attrs.frozen
class Fallback:
    url: Annotated[_Url, "The base URL as an OpenAI client takes it, with its /v1."]
    key_file: Annotated[_Text | None, "Holds the API key. Read again on change."] = None
    model: Annotated[_Text | None, "The model's name there, if it differs."] = None
    # It is off by default, since a server that ignored the extension would start the answer over.
    continues: Annotated[bool, "It honours continue_final_message."] = False


@attrs.frozen
class Model:
    fallbacks: Annotated[tuple[Fallback, ...], "Tried in order.", Field(max_size=16)] = ()
    hold_back: Annotated[bool, "Keeps what cannot be continued until it is whole."] = False


@attrs.frozen
class Oidc:
    issuer: Annotated[_SecureUrl, "Exactly as in the tokens' iss."]
    audience: Annotated[_Text, "Must be among the tokens' aud."]
    jwks_url: Annotated[_SecureUrl | None, "Default: from the issuer's discovery."] = None
    team_claim: Annotated[_Text | None, "The claim that names a token's team."] = None


@attrs.frozen
class Team:
    models: Annotated[tuple[_Text, ...] | None, "Globs. Default: all.", Field(max_size=256)] = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    max_requests: Annotated[_Limit | None, "In flight at once."] = None
    only: Annotated[Literal["keys", "tokens"] | None, "Who can be in it. Default: both."] = None

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_requests)


@attrs.frozen
class Settings:
    models: Mapping[str, Model] = attrs.field(factory=dict)
    teams: Mapping[str, Team] = attrs.field(factory=dict)
    oidc: Oidc | None = None
    cors_origins: Annotated[tuple[_Origin, ...], Field(max_size=256)] = ()
    allow_remote_media: bool = False
    max_body_size: Bytes = 16 << 20
    max_buffered_size: Bytes = 256 << 20
    max_requests: Annotated[_Count, Field(minimum=1)] = 4096
    max_waiting: _Count = 1024
    max_moves: Annotated[int, Field(minimum=0, maximum=100)] = 8
    batch_limit: Annotated[_Count, "Requests on a replica that has interactive ones too."] = 8
    replica_wait: Annotated[Duration, Field(maximum="10m")] = 3.0
    stall_timeout: Annotated[Duration, Field(minimum="100ms", maximum="1h")] = 10.0
    client_timeout: Annotated[Duration, Field(minimum="100ms", maximum="1h")] = 60.0
    shutdown_timeout: Annotated[Duration, Field(maximum="24h")] = 120.0
