"""Reads a small page from an engine or a gateway, either of which may answer anything."""

import aiohttp

from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, new_session
from gpupoold.settings.address import Address

TIMEOUT = 2.0
AT_ONCE = 32
_MAX_BYTES = 2 << 20


def page_session() -> aiohttp.ClientSession:
    return new_session(timeout=aiohttp.ClientTimeout(total=TIMEOUT), auto_decompress=False)


async def read_page(
    session: aiohttp.ClientSession, address: Address | str, path: str
) -> bytes | None:
    try:
        async with session.get(
            f"http://{address}{path}",
            # An engine's preStop hook may wait for a connection that is left open.
            headers={"Accept-Encoding": "identity", "Connection": "close"},
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            return await read_capped(response.content, _MAX_BYTES)
    except (*FAILURES, BodyTooLarge):
        return None
