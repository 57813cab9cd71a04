"""Tells an engine that has hung from one that is busy, when both pass their health check.

Silence proves nothing: a request may be queued, in a long prefill, not streamed, or stuck by a
fault of its own. So the engine has hung only if its counters of tokens stand still too, and it
cannot give one token for a prompt of ours.
"""

import asyncio
import re
import time
from collections.abc import Collection

import aiohttp
import structlog

from gpupoold.borrower.scripts.first_token import TRANSCRIBE, TRIALS
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.proxy.exchange import ProxyContext
from gpupoold.gateway.proxy.timeouts import first_token_timeout
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.net.body import BodyTooLarge, read_capped
from gpupoold.net.client import FAILURES

log = structlog.get_logger(__name__)

# Tokens are counted when a prefill ends, but the cache fills with each of its chunks. Other
# engines' counters may change only when a request ends, so they cannot show that it is stuck.
_COUNTERS = re.compile(
    rb"\nvllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)[{ ][^\n]*"
)
_MAX_PAGE = 2 << 20
_BEATS = 10  # looks at the counters in each stall timeout
# One step of the model may take a stall timeout, and one more for each _PROMPT_BYTES in its chunk.
_PROMPT_BYTES = 40_000
_LARGEST_CHUNK = 64_000  # bytes, for vLLM's largest default of 16,384 tokens
# With no counters a queue looks like a hang. So the token is asked for only after a request would
# have moved, since it may evict a cached prompt, and is awaited as long as a request would be.
_BLIND_BEATS = 35
_BLIND_PATIENCE = 10
CLOSE = {"Connection": "close"}  # an open one would keep a hung engine's preStop hook waiting


async def read_metrics(
    session: aiohttp.ClientSession, replica: Upstream, timeout: float
) -> bytes | None:
    """Empty if the page is too large, and None if the engine does not answer."""
    url, headers = replica.url_of("/metrics"), {**CLOSE, "Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(timeout),
            session.get(url, headers=headers, allow_redirects=False) as response,
        ):
            return await read_capped(response.content, _MAX_PAGE)
    except BodyTooLarge:
        return b""
    except (*FAILURES, ValueError):
        return None


class HangCheck:
    """Lasts from when a replica goes quiet until it shows progress."""

    def __init__(
        self, context: ProxyContext, replica: Upstream, waiting: Collection[InferenceRequest]
    ) -> None:
        self._context = context
        self._replica = replica
        self._stall = stall = context.settings.stall_timeout
        chunk = min(_LARGEST_CHUNK, sum(request.body.size for request in waiting))
        self._patience = stall * (1 + chunk / _PROMPT_BYTES)
        longest = max((first_token_timeout(request, stall) for request in waiting), default=stall)
        self._blind_patience = _BLIND_PATIENCE * longest
        self._token: asyncio.Task[bool] | None = None

    async def run(self) -> None:
        try:
            await self._await_progress(self._stall / _BEATS)
        finally:
            self.hang_up()
        self.clear()

    def clear(self) -> None:
        """The engine generates, so whatever failed on it was that request's own fault."""
        replica = self._replica
        replica.silent, replica.suspect_until = False, 0
        if replica.hung:
            log.info("an engine generates again", target=replica.name)
            self._mark(None)

    def hang_up(self) -> None:
        """Takes back the request for a token, which would hold up a drain."""
        if self._token:
            self._token.cancel()
        self._token = None

    async def _await_progress(self, beat: float) -> None:
        replica, before, beats, tries = self._replica, None, 0, 0
        while True:
            await asyncio.sleep(beat)
            counters = await self._counters()
            if before and counters and counters != before:
                return
            before = counters or before
            if self._token and self._token.done():
                if self._token.result():
                    return
                self._token = None
            patience = self._patience if before else self._blind_patience
            if self._token:
                replica.silent = True
            elif beats >= (1 if before else _BLIND_BEATS) and not replica.draining:
                # Each try is longer, or an engine that is merely very slow would never come back.
                tries += 1
                self._token = asyncio.create_task(self._gives_token(patience * tries))
            # A fault of our own network must not get an engine replaced, so a beat counts only if
            # the engine answered.
            beats += counters is not None
            if beats * beat >= patience and not replica.hung:
                log.warning("an engine is healthy but generates nothing", target=replica.name)
                self._mark(time.monotonic())

    def _mark(self, since: float | None) -> None:
        self._replica.hung_since = since
        self._context.router.replica_changed(self._replica)

    async def _counters(self) -> list[bytes] | None:
        """Empty if it has none, and None if it does not answer."""
        page = await read_metrics(self._context.session, self._replica, self._stall)
        return None if page is None else _COUNTERS.findall(b"\n" + page)

    async def _gives_token(self, timeout: float) -> bool:
        """Tries each kind of model as the start-up probe does. To refuse them all is no hang."""
        model = next(iter(self._replica.served_names.values()))
        try:
            async with asyncio.timeout(timeout):
                for path, fields, _ in TRIALS:
                    if path != TRANSCRIBE:
                        status = await self._post(path, {"model": model, **fields})
                        if status in (200, 500):
                            return status == 200
        except (*FAILURES, ValueError):
            return False
        return True

    async def _post(self, path: str, body: object) -> int:
        url, session = self._replica.url_of(path), self._context.session
        async with session.post(url, json=body, headers=CLOSE, allow_redirects=False) as response:
            return response.status
