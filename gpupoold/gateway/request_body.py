"""Reads a client's body, and says in the API's terms why it could not be read."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gpupoold.gateway.errors import RequestError
from gpupoold.net.body import BodyTooLarge, next_turn, read_capped


async def read_request(
    http: web.Request,
    limit: int,
    timeout: float,
    on_read: Callable[[int], Awaitable[None]] = next_turn,
) -> bytes:
    try:
        async with asyncio.timeout(timeout):
            return await read_capped(http.content, limit, http.content_length, on_read)
    except BodyTooLarge:
        message = f"The body is larger than {limit} bytes."
        raise RequestError(413, "request_too_large", message) from None
    except TimeoutError:
        raise timed_out() from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError(400, "invalid_request", "The body cannot be decoded.") from None


def timed_out() -> RequestError:
    return RequestError(408, "request_timeout", "The body did not arrive in time.")
