"""Asks a Prometheus, or a server with its API. Whatever goes wrong is a `UserError`."""

import asyncio
import math
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import aiohttp
import msgspec
from yarl import URL

from gpupoold.api.records import Labels
from gpupoold.api.schema.checks import printable
from gpupoold.api.sync import TOKEN
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, cause_of, new_session, status_name
from gpupoold.settings.address import is_host
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import FileError, read_text
from gpupoold.settings.proxy import proxy_for

TIMEOUT = 60
MAX_REPLY_BYTES = 32 << 20

_LONGEST_QUOTE = 200
_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""
_SELECTOR = re.compile(rf"{_MATCHER}(?:,{_MATCHER})*", re.ASCII)
_CREDENTIALS = "check --prometheus-token-file, or the user and password in the URL"
_PREFIX = "the URL must be that of Prometheus itself, up to but without /api/v1"
_REFUSALS = {401: _CREDENTIALS, 403: _CREDENTIALS, 404: _PREFIX}

Series = tuple[Labels, list[tuple[float, float]]]  # its points are times and values


class Overloaded(UserError):
    """The same query over less time may succeed."""


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: msgspec.Raw  # decoded all at once, they would take ten times the room


class _Matrix(msgspec.Struct):
    result: list[_Series] | None = None


class _Reply(msgspec.Struct):
    status: Literal["success"]
    data: _Matrix
    warnings: list[str] = []


class _Failure(msgspec.Struct):
    error: str


_points = msgspec.json.Decoder(list[tuple[float, str]])


class Prometheus:
    """`selector` holds label matchers, such as `cluster="a"`, that every series must satisfy."""

    def __init__(
        self,
        url: str,
        token_file: Path | None = None,
        ca_file: Path | None = None,
        selector: str | None = None,
    ) -> None:
        address = _address(url)
        self.source = str(address.with_user(None)).rstrip("/")
        self.warnings: set[str] = set()
        self.selector = _matchers(selector) if selector else ""
        self._headers = _authorization(address, token_file)
        self._tls: ssl.SSLContext | bool = _trusting(ca_file) if ca_file else True

    async def __aenter__(self) -> Self:
        self._session = new_session(timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def select(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{','.join(filter(None, (*matchers, self.selector)))}}}"

    async def read(self, query: str, first: float, last: float, step: float) -> Iterator[Series]:
        """The query's values at `first`, and at each step up to `last`."""
        times = {"start": round(first), "end": round(last), "step": round(step)}
        # Thanos would otherwise leave out what a store that is down holds.
        asked: dict[str, str | int] = {"query": query, "partial_response": "false", **times}
        try:
            async with asyncio.timeout(TIMEOUT):
                body = await self._get(asked)
            reply = msgspec.json.decode(body, type=_Reply)
        except TimeoutError:
            raise Overloaded(f"{self.source}: no reply within {TIMEOUT} s") from None
        except BodyTooLarge:
            cause = f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB"
            raise Overloaded(f"{self.source}: {cause}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._not_prometheus() from None
        except FAILURES as failure:
            raise UserError(f"{self.source}: {cause_of(failure)}") from None
        self.warnings.update(map(quoted, reply.warnings))
        return map(self._decoded, reply.data.result or ())

    async def _get(self, parameters: dict[str, str | int]) -> bytes:
        # GET, since a proxy with read-only rights passes nothing else.
        async with self._session.get(
            URL(f"{self.source}/api/v1/query_range").with_query(parameters),
            headers=self._headers,
            ssl=self._tls,
            proxy=proxy_for(self.source),
            allow_redirects=False,
        ) as response:
            status = response.status
            answered = f"{self.source} answered {status_name(status)}"
            if 300 <= status < 400:
                raise UserError(f"{answered}, and redirects are not followed: {_PREFIX}")
            if status in _REFUSALS:
                raise UserError(f"{answered}: {_REFUSALS[status]}")
            body = await read_capped(response.content, MAX_REPLY_BYTES)
        if status == 200:
            return body
        with suppress(ValueError, RecursionError):
            answered += f": {quoted(msgspec.json.decode(body, type=_Failure).error)}"
        # Prometheus, Thanos, Mimir and proxies agree on no status for a query that is too big.
        raise Overloaded(answered)

    def _decoded(self, series: _Series) -> Series:
        try:
            points = [(time, float(text)) for time, text in _points.decode(series.values)]
        except ValueError:
            raise self._not_prometheus() from None
        return series.metric, [point for point in points if math.isfinite(point[1])]

    def _not_prometheus(self) -> UserError:
        cause = "the reply is not Prometheus', and may be a login page"
        return UserError(f"{self.source}: {cause}; {_PREFIX}")


def quoted(text: str) -> str:
    """What a server wrote, for a message."""
    return printable(text[:_LONGEST_QUOTE])


def _address(text: str) -> URL:
    """No message quotes it, since it may hold a password."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not is_host(url.raw_host or ""):
        raise UserError("--prometheus must be a URL such as http://localhost:9090")
    if url.query_string or url.fragment or "@" in url.path:
        raise UserError(
            "--prometheus must have no query or fragment, and a password must be percent-encoded"
        )
    return url


def _matchers(text: str) -> str:
    matchers = text.strip().removeprefix("{").removesuffix("}")
    if not _SELECTOR.fullmatch(matchers):
        example = """'cluster="a"'"""
        raise UserError(f"--prometheus-selector must be label matchers such as {example}")
    return matchers.strip()


def _authorization(url: URL, token_file: Path | None) -> dict[str, str]:
    if url.user or url.password:
        if token_file:
            raise UserError("give --prometheus-token-file or a password in the URL, not both")
        if ":" in (user := url.user or ""):
            raise UserError("the user in --prometheus must have no colon")
        return {"Authorization": aiohttp.encode_basic_auth(user, url.password or "")}
    if not token_file:
        return {}
    if not TOKEN.fullmatch(token := read_text(token_file).strip()):
        raise FileError(token_file, "must hold one token, in ASCII with no spaces")
    return {"Authorization": f"Bearer {token}"}


def _trusting(ca_file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise FileError(ca_file, "holds no PEM certificate") from None
