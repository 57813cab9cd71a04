"""One exchange with the control plane. Every way in which it can go wrong is a `SyncFailed`."""

import asyncio
import ssl
from http import HTTPStatus
from pathlib import Path

import attrs
import msgspec
from yarl import URL

from gpupoold.api.sync import MAX_REPLY_BYTES, SYNC_PATH, TOKEN, Report
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES, cause_of, new_session, status_name
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import read_text
from gpupoold.settings.proxy import proxy_for
from gpupoold.settings.units import format_duration

_HINTS = {
    401: ": check the token",
    403: ": check that the token is this cluster's",
    404: ": check the URL",
}


class SyncFailed(Exception):
    """Its text goes into status, so it holds no token and nothing that the other side wrote."""


@attrs.frozen
class SyncClient:
    url: URL
    token_file: Path
    ca_file: Path | None = None

    def credentials(self) -> tuple[str, ssl.SSLContext | bool]:
        """Read afresh each time, so that both can be rotated."""
        token = read_text(self.token_file).strip()
        if not TOKEN.fullmatch(token):
            raise UserError(f"{self.token_file} must hold one token, in ASCII with no spaces")
        if not self.ca_file:
            return token, True
        try:
            return token, ssl.create_default_context(cafile=self.ca_file)
        except OSError:
            raise UserError(f"cannot read a PEM certificate from {self.ca_file}") from None

    async def exchange(self, report: Report, timeout: float) -> bytes:
        """The body of the reply."""
        try:
            async with asyncio.timeout(timeout):
                return await self._post(report)
        except TimeoutError:
            raise SyncFailed(f"no reply within {format_duration(timeout)}") from None
        except BodyTooLarge:
            raise SyncFailed(f"the reply is too large (over {MAX_REPLY_BYTES >> 20} MiB)") from None
        except UserError as error:
            raise SyncFailed(str(error)) from None
        except FAILURES as failure:
            raise SyncFailed(cause_of(failure)) from None

    async def _post(self, report: Report) -> bytes:
        token, tls = await asyncio.to_thread(self.credentials)
        headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
        }
        # A connection of its own: one kept for 30 s is often dead, and would fail a good sync.
        async with (
            new_session(auto_decompress=False) as session,
            session.post(
                str(self.url).rstrip("/") + SYNC_PATH,
                data=msgspec.json.encode(report),
                headers=headers,
                ssl=tls,
                proxy=proxy_for(str(self.url)),
                allow_redirects=False,
            ) as response,
        ):
            if response.status != HTTPStatus.OK:
                raise SyncFailed(status_name(response.status) + _HINTS.get(response.status, ""))
            return await read_capped(response.content, MAX_REPLY_BYTES)
