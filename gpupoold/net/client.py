"""An HTTP client for servers that may answer anything, and our own words for what goes wrong.

Like `aiohttp_internals.py`, it uses aiohttp's private parts.
"""

import asyncio
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError

# Reading a body raises RuntimeError if its connection closed between two reads. A host name
# with an empty or overlong label raises UnicodeError.
FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError, RuntimeError, UnicodeError)

_MAX_UNREAD = 8  # replies on one connection; all but one are interim, such as 100 Continue


class _ClientProtocol(ResponseHandler):
    def feed_data(self, data: Any, size: int = 0) -> None:
        """aiohttp would parse and keep any number, and one turn of the loop can bring 400,000."""
        if len(self._buffer) < _MAX_UNREAD:
            super().feed_data(data, size)
        elif self.transport and not self.transport.is_closing():
            self.transport.abort()

    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        """After a damaged chunk, aiohttp would leave the reader waiting, with no read time-out."""
        body = self._payload
        if isinstance(exc, HttpProcessingError) and body is not None and not body.is_eof():
            # A reader that was just woken by a chunk's end would miss it, and wait again.
            self._loop.call_soon(body.set_exception, exc)
        super().set_exception(exc, *cause)


def new_session(keepalive_timeout: float = 15, **options: Any) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_timeout)
    protocol: type[ResponseHandler] = _ClientProtocol
    connector._factory = partial(protocol, loop=asyncio.get_running_loop())
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "gpupoold"},
        **options,
    )


def cause_of(failure: Exception) -> str:
    """aiohttp's own texts quote the reply's bytes, and URLs with their passwords and queries."""
    match failure:
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(failure.certificate_error, "verify_message", "it is not valid")
            return f"the certificate is not trusted: {cause}"
        case aiohttp.ClientConnectorError():
            return f"cannot connect: {failure.strerror or 'no route'}"
        case aiohttp.InvalidURL() | UnicodeError():
            return "the URL or the proxy's URL is not valid"
        case aiohttp.ClientPayloadError():
            return "the reply was cut short"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {status_name(failure.status)}"
        case aiohttp.ClientResponseError() | HttpProcessingError():
            return "the reply is not HTTP"
    return "the connection broke"


def status_name(code: int) -> str:
    phrase = next((status.phrase for status in HTTPStatus if status == code), "")
    return f"HTTP {code} {phrase}".strip()
