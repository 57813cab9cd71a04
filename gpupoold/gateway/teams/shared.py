"""Shares the teams' counts with other gateways, through Valkey or Redis.

A gateway always decides from its own accounts, and this keeps them close to everyone's. Only a
request near a limit waits for a sync, and only while the server answers promptly.
"""

import asyncio
import re
import secrets
import time
from contextlib import suppress
from importlib.resources import files
from itertools import islice
from urllib.parse import urlsplit
from weakref import WeakSet

import structlog
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gpupoold.gateway.teams.account import Account, Others
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

_PATIENCE = 0.05  # the longest that a request waits
_TICK = 0.1  # between syncs of a team that is in use
_FRESH = 1.0  # between renewals of the lease, and between tries of a server that is down
_TIMEOUT = 1.0
_LEASE = 5  # after which a dead gateway's open requests no longer count
_BATCH = 256  # accounts in one call, so that neither we nor the server pause for long


class SharedCounts:
    def __init__(self, url: str) -> None:
        self.up = False
        self._redis = _client(url)
        self._script = self._redis.register_script((files(__package__) / "sync.lua").read_text())
        self._id = secrets.token_hex(8)
        self._prompt = False  # the last sync took less than a request may wait
        self._closed = False
        self._failure: str | None = None
        self._due: set[Account] = set()
        self._known = WeakSet[Account]()
        self._wake = asyncio.Event()
        self._synced = asyncio.Event()  # set by the end of the next sync to begin

    async def consult(self, account: Account, estimate: int) -> None:
        """Await this before a request is admitted."""
        self._due.add(account)
        fresh = account.at - account.synced_at < _FRESH
        if not self._prompt or (fresh and account.has_plenty(estimate)):
            return
        account.asking += 1
        self._wake.set()
        try:
            async with asyncio.timeout(_PATIENCE):
                await self._synced.wait()
        except TimeoutError:
            self._prompt = False
        finally:
            account.asking -= 1
            self._due.add(account)

    def settled(self, account: Account) -> None:
        self._due.add(account)
        if self._prompt and not account.has_plenty(0):  # another gateway may need the room
            self._wake.set()

    async def run(self) -> None:
        renewed = -_FRESH
        while not self._closed:  # the client can swallow a cancellation
            self._wake.clear()
            if renewing := time.monotonic() - renewed >= _FRESH:
                renewed = time.monotonic()
                self._due.update(account for account in self._known if account.open)
            if renewing or (self._due and self.up):
                await self._sync()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self._wake.wait()

    async def close(self) -> None:
        self._closed = True
        if self.up and self._due:
            await self._sync()
        await self._redis.aclose()

    async def _sync(self) -> None:
        synced, self._synced = self._synced, asyncio.Event()
        due, self._due = self._due, set()
        began, accounts = time.monotonic(), iter(due)
        self._known.update(due)
        try:
            for _ in range(0, len(due) or 1, _BATCH):
                async with asyncio.timeout(_TIMEOUT):
                    await self._exchange(list(islice(accounts, _BATCH)))
        except Exception as error:  # whatever the server sends, requests must go on
            self._failed(error)
        else:
            if not self.up:
                log.info("sharing limits through Redis")
            self.up, self._failure = True, None
            self._prompt = time.monotonic() - began < _PATIENCE
        finally:
            synced.set()

    async def _exchange(self, accounts: list[Account]) -> None:
        keys = [f"gpupoold:{account.name}" for account in accounts]
        lines = [_report(account, time.monotonic()) for account in accounts]
        replies = await self._script(keys, [self._id, _LEASE, *lines])
        now = time.monotonic()
        for account, (requests, tokens, *others) in zip(accounts, replies, strict=True):
            account.requests = float(requests) + account.unsent_requests
            account.tokens = float(tokens) + account.unsent_tokens
            account.others = Others(*map(int, others))
            account.at = account.synced_at = now

    def _failed(self, error: Exception) -> None:
        self.up = self._prompt = False
        for account in self._known:
            account.others = Others()
            account.advance(time.monotonic())
        # The server may come back empty.
        self._due.update(account for account in self._known if not account.idle)
        # Only the type, since a server's error can quote the command, and so the password.
        cause = type(error).__name__
        if isinstance(error.__context__, OSError):
            cause += f" ({type(error.__context__).__name__})"
        if cause != self._failure:
            log.warning("cannot use Redis, so each gateway counts alone", cause=cause)
        self._failure = cause


def _report(account: Account, now: float) -> str:
    """The line that `sync.lua` reads."""
    account.advance(now)
    team = account.team
    # After an outage most of what is unsent has leaked away.
    new = min(account.unsent_requests, account.requests), min(account.unsent_tokens, account.tokens)
    account.unsent_requests = account.unsent_tokens = 0
    limits = team.requests_per_minute or 0, team.tokens_per_minute or 0, team.max_requests or 0
    own = account.requests, account.tokens, account.open, account.reserved, account.asking
    return " ".join(map(str, (*limits, *new, *own)))


def _client(url: str) -> Redis:
    # A Secret that was made from a file ends in a line break.
    url = re.sub(r"\Avalkey(?=s?://)", "redis", url.strip())
    try:
        parts = urlsplit(url)
        if not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        # Its own timeout uses asyncio.wait_for, which in Python 3.11 could swallow ours.
        client: Redis = Redis.from_url(
            url, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=None
        )
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # checks options
    except Exception:  # whose text can quote the password
        raise UserError(
            "--redis-url must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or rediss://... "
            "for TLS, with any of / ? # @ % in the password written as %XX"
        ) from None
    return client
