"""Keeps a small record of each object in a collection, from a paged list and a raw watch."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

import aiohttp
import msgspec
import structlog

from gpupoold.kube.client import TIMEOUT, ApiError, Client, Query
from gpupoold.kube.nesting import decode_shallow
from gpupoold.kube.wire import Lines, Meta, Page, Status, WatchEvent, Wire

log = structlog.get_logger(__name__)

_PAGE_SIZE = 500
_PAGE_BYTES = 32 << 20  # 500 objects can take 750 MB, so a larger page is asked for in tenths
_TIME_SLICE = 0.0005  # seconds of decoding before other tasks get to run
# The server ends each watch after this long, so a watch that outlasts it has a dead connection.
# Resuming is cheap, and this bounds how long a change can go unnoticed.
_WATCH_SECONDS = 10
_WATCH_MARGIN = 3
_MAX_BACKOFF = 2.0
_ABSENT_RETRY = 5.0
# An API server answers before its discovery is complete, and before it has read the roles.
_SERVER_START = 30.0
_PAGE_TRIES = 10  # before the whole list starts again
_MAX_CAUSE = 200


class _Identity(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class _Identified(Wire):
    metadata: _Identity


class _HasMeta(Protocol):
    metadata: Meta


W = TypeVar("W", bound=_HasMeta)
R = TypeVar("R")
T = TypeVar("T")


class Informer(Generic[R]):
    """Calls `on_change(old, new)` for each change to a record; None stands for no record.

    Objects are decoded as `wire` and turned into records by `record`, which may return None for
    those of no interest. An `optional` collection that is not served counts as empty, or with
    `keep` as unchanged, unless it went missing in an outage. If the path depends on which versions
    are served, `discover` gives it before each list. An object that cannot be read is logged once.
    `unreadable` makes its record from its JSON and the cause; otherwise it keeps its last record.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        wire: type[W],
        record: Callable[[W], R | None],
        on_change: Callable[[R | None, R | None], None],
        *,
        query: Query | None = None,
        optional: bool = False,
        keep: bool = False,
        on_health: Callable[[], None] = lambda: None,
        discover: Callable[[], Awaitable[str]] | None = None,
        unreadable: Callable[[msgspec.Raw, str], R] | None = None,
    ) -> None:
        self.path = path
        self.records: dict[str, R] = {}  # by UID
        self.synced = asyncio.Event()  # the first list is complete
        # During a list, the UIDs that are known to exist. The other records may be stale.
        self.partial_list: set[str] | None = None
        self.error: ApiError | None = None  # the last failure, until the next success
        self.last_contact = time.monotonic()  # when the watch last showed that it is alive
        self.watching_since = math.inf  # when the watch last began to work
        self.counts = Counter[str]()  # of "events", "lists" and "failures"
        self._client = client
        self._object: msgspec.json.Decoder[Any] = msgspec.json.Decoder(wire)
        self._record: Callable[[Any], R | None] = record
        self._on_change = on_change
        self._on_health = on_health
        self._query = query or {}
        self._optional = optional
        self._keep = keep
        self._discover = discover
        self._read_unreadable = unreadable
        self._listed = False
        self._served = False  # it has been listed, and not found missing since
        self._outage = -math.inf  # when the server last failed while that was so
        self._version = ""  # the resourceVersion that the watch has reached
        self._current: set[str] | None = None  # while listing: UIDs that are up to date
        self._unreadable: set[str] = set()
        self._relist = asyncio.Event()

    @property
    def name(self) -> str:
        """Such as `pods` or `gpupools.gpu.getlilac.com`."""
        _, root, group, *_, resource = self.path.split("/")
        return resource if root == "api" else f"{resource}.{group}"

    @property
    def fresh(self) -> bool:
        """Whether the records are complete, and changes are arriving."""
        return self._listed and self.watching_since < math.inf

    def relist(self) -> None:
        self._listed = False
        self._relist.set()
        self._on_health()

    async def run(self) -> None:
        backoff = _Backoff()
        while True:
            self._relist.clear()
            began = time.monotonic()
            try:
                await self._list_and_watch()
            except* ApiError as group:
                error = group.exceptions[0]
                assert isinstance(error, ApiError)
                pause = backoff.after(began, error)
                starting = self._optional and time.monotonic() < self._outage + _SERVER_START
                if starting and error.status in (403, 404):
                    error = ApiError(425, f"the API server may still be starting: {error}")
                elif self._optional and error.status in (403, 404):
                    self._served = False
                    self._unreadable.clear()
                    for uid in () if self._keep else list(self.records):
                        self._store(uid, None)
                    self.synced.set()
                    pause = _ABSENT_RETRY
                self._listed = False
                self._mark_failed(error)
            await asyncio.sleep(pause)

    async def _list_and_watch(self) -> None:
        self._listed = False
        page = await self._page("")
        current, self._version = set[str](), page.metadata.resource_version
        async with asyncio.TaskGroup() as tasks:
            while True:
                # All pages are of the first page's version, so the watch can start now and report
                # changes during a long list. Its events are newer than any page, so they win.
                watch = tasks.create_task(self._watch())
                await self._apply_list(page, current)
                del page, current
                await self._relist.wait()
                self._relist.clear()
                # The old watch runs on until the first page arrives, which takes 100 ms or more.
                current = self._current = set()
                page = await self._retry_first_page()
                watch.cancel()
                if not (current and _precedes(page.metadata.resource_version, self._version)):
                    current, self._version = set(), page.metadata.resource_version

    async def _retry_first_page(self) -> Page:
        backoff = _Backoff()
        while True:
            began = time.monotonic()
            try:
                return await self._page("")
            except ApiError as error:
                if error.status in (403, 404):
                    raise
                self.counts["failures"] += 1
                await asyncio.sleep(backoff.after(began, error))

    async def _apply_list(self, page: Page, current: set[str]) -> None:
        """Stores this page and the rest. UIDs in `current` are up to date, and are skipped."""
        self.counts["lists"] += 1
        self._served = True
        self._current = self.partial_list = current
        self._on_health()
        while True:
            changes = await self._changes_in(page, current)
            # There is no await in this loop, so that no other task sees half of a page.
            for uid, record in changes.items():
                if uid not in current:
                    self._store(uid, record)
            if not page.metadata.next:
                break
            page = await self._page(page.metadata.next)
        self._unreadable &= current
        self._current = self.partial_list = None
        self._listed = not self._relist.is_set()
        log.debug("listed", path=self.path, records=len(self.records))
        self.synced.set()
        self._on_health()

    async def _changes_in(self, page: Page, current: set[str]) -> dict[str, R | None]:
        changes = {}
        async for item in _cooperatively(page.items or ()):
            uid, _, record = self._decode(item)
            if record == self.records.get(uid):
                current.add(uid)
            else:
                changes[uid] = record
        if not page.metadata.next:  # what no page has listed is gone
            async for uid in _cooperatively(list(self.records)):
                if uid not in current:
                    changes.setdefault(uid, None)
        return changes

    async def peek(self) -> Page:
        """Lists one object, which shows whether the collection can be read, and its version."""
        return await self._get_page({"limit": 1}, aiohttp.ClientTimeout(total=TIMEOUT))

    async def _page(self, token: str) -> Page:
        if self._discover and not token:
            self.path = await self._discover()
        timeout = aiohttp.ClientTimeout(total=60, connect=5, sock_read=20)
        tries, limit = 0, _PAGE_SIZE
        while True:
            query = {**self._query, "limit": limit, **({"continue": token} if token else {})}
            try:
                return await self._get_page(query, timeout)
            except ApiError as error:
                if error.status == 413 and limit > 1:
                    limit = max(limit // 10, 1)
                    continue
                # Only this page is retried, to spare a struggling server the whole list.
                tries += error.status != 429
                transient = error.status in (0, 429) or error.status >= 500
                if not (token and transient and tries < _PAGE_TRIES):
                    raise
                self.counts["failures"] += 1
                await asyncio.sleep(error.retry_after or _MAX_BACKOFF / 2)

    async def _get_page(self, query: Query, timeout: aiohttp.ClientTimeout) -> Page:
        data = bytearray()
        async with self._client.open("GET", self.path, query, timeout) as response:
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > _PAGE_BYTES:
                    raise ApiError(413, f"a page is longer than {_PAGE_BYTES} bytes")
        try:
            return decode_shallow(data, Page)
        except ValueError as error:
            raise ApiError(0, f"unreadable list: {error}") from None

    async def _watch(self) -> None:
        backoff = _Backoff()
        timeout = aiohttp.ClientTimeout(connect=5, sock_read=_WATCH_SECONDS + _WATCH_MARGIN)
        watch = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        resumed = False
        while True:
            began = time.monotonic()
            query: Any = {**self._query, **watch, "resourceVersion": self._version}
            try:
                async with self._client.open("GET", self.path, query, timeout) as response:
                    if resumed and self.watching_since == math.inf:
                        checking = asyncio.create_task(self._check_version(self._version))
                        try:
                            await self._follow(response)
                        finally:
                            checking.cancel()
                    else:
                        self._mark_alive()
                        await self._follow(response)
                # In a burst the server ends a watch that lags, and the next must start at once.
                if time.monotonic() - began < 1 and self._version == query["resourceVersion"]:
                    raise ApiError(0, "the watch was closed at once")
            except (ApiError, msgspec.DecodeError, UnicodeError) as cause:
                error = cause if isinstance(cause, ApiError) else ApiError(0, str(cause))
                if error.status in (403, 404, 410, 504):
                    raise error from None
                resumed = True
                self._mark_failed(error)
                await asyncio.sleep(backoff.after(began, error))

    async def _follow(self, response: aiohttp.ClientResponse) -> None:
        lines = Lines()
        async for chunk in response.content.iter_any():
            async for line in _cooperatively(lines.feed(chunk)):
                self._version = self._apply_event(line) or self._version
            self.last_contact = time.monotonic()

    async def _check_version(self, version: str) -> None:
        """Relists if etcd was restored: a watch from a version in its future stays silent."""
        while True:
            with suppress(ApiError):
                page = await self.peek()
                if _precedes(page.metadata.resource_version, version):
                    self.relist()
                self._mark_alive()
                return
            await asyncio.sleep(_MAX_BACKOFF / 2)

    def _apply_event(self, line: bytes) -> str:
        event = decode_shallow(line, WatchEvent)
        if event.type == "ERROR":
            failure = msgspec.json.decode(event.object, type=Status)
            raise ApiError(failure.code, failure.message)
        if event.type == "BOOKMARK":
            return msgspec.json.decode(event.object, type=_Identified).metadata.resource_version
        self.counts["events"] += 1
        uid, version, record = self._decode(event.object)
        if event.type == "DELETED":
            self._unreadable.discard(uid)
            if record is not None and uid in self.records:
                self._store(uid, record)  # only its last state may say why it was deleted
            record = None
        self._store(uid, record)
        return version

    def _decode(self, raw: msgspec.Raw) -> tuple[str, str, R | None]:
        try:
            wire = self._object.decode(raw)
            return wire.metadata.uid, wire.metadata.resource_version, self._record(wire)
        except Exception as error:  # whatever it is, the other objects must still be read
            meta = msgspec.json.decode(raw, type=_Identified).metadata
            cause = str(error)[:_MAX_CAUSE]
            if meta.uid not in self._unreadable:
                self._unreadable.add(meta.uid)
                name = f"{meta.namespace}/{meta.name}"
                log.warning("skipping an object", path=self.path, name=name, cause=cause)
            read = self._read_unreadable
            record = read(raw, cause) if read else self.records.get(meta.uid)
            return meta.uid, meta.resource_version, record

    def _store(self, uid: str, new: R | None) -> None:
        if self._current is not None:
            self._current.add(uid)
        old = self.records.get(uid)
        if new == old:
            return
        if new is None:
            del self.records[uid]
        else:
            self.records[uid] = new
        self._on_change(old, new)

    def _mark_alive(self) -> None:
        self.last_contact = time.monotonic()
        if self.watching_since == math.inf:
            self.watching_since, self.error = self.last_contact, None
            self._on_health()

    def _mark_failed(self, error: ApiError) -> None:
        if self._served and (error.status == 0 or error.status >= 500):
            self._outage = time.monotonic()
        changed = not self.error or self.error.status != error.status
        if not (self._optional and error.status == 404):
            self.counts["failures"] += 1
            if changed:
                log.warning("watch failed", path=self.path, status=error.status, cause=str(error))
        self.watching_since, self.error = math.inf, error
        if changed:
            self._on_health()


def _precedes(version: str, other: str) -> bool:
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)


async def _cooperatively(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterates, and lets other tasks run after each time slice."""
    until = time.monotonic() + _TIME_SLICE
    for item in items:
        yield item
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + _TIME_SLICE


class _Backoff:
    def __init__(self) -> None:
        self._delay = 0.0

    def after(self, began: float, error: ApiError) -> float:
        lasted = time.monotonic() - began > _MAX_BACKOFF
        self._delay = 0.02 if lasted else min(max(self._delay * 2, 0.02), _MAX_BACKOFF)
        return max(error.retry_after, self._delay * random.uniform(0.5, 1))
