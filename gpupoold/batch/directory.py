"""The data directory: its format, its lock, its cap, and the one thread that works in it."""

import asyncio
import os
import shutil
import sqlite3
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from gpupoold.settings.errors import UserError

FORMAT = 1
# An owner may hold this many times what is still free. Alone, it so gets half of the cap for its
# uploads and 80% with their results, and there is always room for an owner who holds nothing yet.
FOR_UPLOADS, FOR_RESULTS = 1, 4
# Uploads and results leave this much of the disk to SQLite, or an eighth of a small one. They also
# leave some for each line with no result, whose batch can so still be cancelled or expire.
_LEFT_ON_DISK, _LEFT_FOR_A_LINE = 64 << 20, 512

_SCHEMA = f"""
BEGIN;
-- Files and batches. `record` is the JSON of records.py, and the other columns are for queries.
CREATE TABLE objects (
    id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    state TEXT NOT NULL,  -- a file's purpose, or a batch's status
    size INTEGER NOT NULL,  -- what it counts toward the cap
    input TEXT,  -- the file that an unfinished batch reads
    pending INTEGER NOT NULL,  -- and its lines with no result
    expires_at INTEGER,  -- 0 for a deleted file, and NULL for an unfinished batch
    record BLOB NOT NULL
);
CREATE INDEX by_owner ON objects (kind, owner, id);
CREATE INDEX by_input ON objects (input, owner, pending) WHERE input IS NOT NULL;
CREATE INDEX by_expiry ON objects (expires_at);
-- The lines that have no result yet, in the order in which they are sent.
CREATE TABLE lines (
    batch TEXT, model TEXT, prefix BLOB, number INTEGER,
    custom_id TEXT NOT NULL, offset INTEGER NOT NULL, length INTEGER NOT NULL,
    PRIMARY KEY (batch, model, prefix, number),
    UNIQUE (batch, custom_id)
) WITHOUT ROWID;
CREATE TABLE held (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TRIGGER added AFTER INSERT ON objects BEGIN
    INSERT INTO held VALUES (new.owner, new.size)
    ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER resized AFTER UPDATE OF size ON objects BEGIN
    UPDATE held SET size = size + new.size - old.size WHERE owner = old.owner;
END;
CREATE TRIGGER removed AFTER DELETE ON objects BEGIN
    UPDATE held SET size = size - old.size WHERE owner = old.owner;
    DELETE FROM held WHERE owner = old.owner AND size = 0;
END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""

P = ParamSpec("P")
T = TypeVar("T")


class StorageError(Exception):
    """Nothing was changed. The message may go to a client, so it names no path."""


class NoRoom(StorageError):
    pass


class Directory:
    def __init__(self, path: Path, cap: int) -> None:
        self.cap = cap
        self.files = path / "files"
        self.uploads: dict[str, tuple[str, int]] = {}  # the owner and size of each under way
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)  # it holds prompts
            self.files.mkdir(0o700, exist_ok=True)
            self.db = sqlite3.connect(path / "batch.sqlite", timeout=0, check_same_thread=False)
            try:
                self._prepare(path)
            except BaseException:
                self.db.close()
                raise
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise UserError(f"{path} is in use by another gpupoold batch serve") from None
            raise UserError(f"cannot use {path} as --data-dir: {_cause(error)}") from None
        self._thread = ThreadPoolExecutor(1, "store")

    def _prepare(self, path: Path) -> None:
        # The lock lasts until the process ends, however it ends.
        self.db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        [(version,)] = self.db.execute("PRAGMA user_version")
        if version not in (0, FORMAT):
            raise UserError(
                f"{path} has format {version}, and this release reads format {FORMAT}: "
                "run the release that wrote it"
            )
        if not version and any(self.files.iterdir()):  # they would be taken for leftovers
            raise UserError(f"{path} has files but no database: restore it, or empty the directory")
        self.db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
            "PRAGMA journal_size_limit = 8388608"
        )
        if not version:
            self.db.executescript(_SCHEMA)
            sync(path)

    def close(self) -> None:
        self._thread.shutdown()
        self.db.close()

    async def run(self, work: Callable[[], T]) -> T:
        """In one transaction, after all that was asked for before."""

        def transaction() -> T:
            try:
                with self.db:
                    return work()
            except (OSError, sqlite3.OperationalError) as error:
                raise StorageError(_cause(error)) from None

        return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)

    def held(self, owner: str = "") -> tuple[int, int]:
        """The bytes of that owner, and of all."""
        query = "SELECT total(size) FILTER (WHERE owner = ?), total(size) FROM held"
        [(own, everyone)] = self.db.execute(query, (owner,))
        own += sum(size for whose, size in self.uploads.values() if whose == owner)
        return int(own), int(everyone + sum(size for _, size in self.uploads.values()))

    def check_room(self, owner: str, more: int, share: int) -> None:
        disk = shutil.disk_usage(self.files)
        [(lines,)] = self.db.execute("SELECT total(pending) FROM objects WHERE input IS NOT NULL")
        if (
            disk.free - max(0, more)
            < min(_LEFT_ON_DISK, disk.total // 8) + _LEFT_FOR_A_LINE * lines
        ):
            raise NoRoom("the disk is full")
        own, everyone = self.held(owner)
        if more > 0 and own + more > share * (self.cap - everyone - more):
            raise NoRoom(
                f"your team holds {own:,} bytes, and {more:,} more would pass its share of the "
                f"cap of {self.cap:,}. Delete files that you no longer need"
            )


class _InDirectory(Protocol):
    directory: Directory


S = TypeVar("S", bound=_InDirectory)


def transaction(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Makes a method run in the directory's thread. It may then raise StorageError."""

    @wraps(method)
    async def run(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.directory.run(partial(method, self, *args, **kwargs))

    return run


async def in_another_thread(work: Callable[[], T]) -> T:
    """For work on a file that need not wait for the database, or must not hold it up."""
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        raise StorageError(_cause(error)) from None


def sync(path: Path) -> None:
    """Makes a file's bytes durable, or a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cause(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error)
