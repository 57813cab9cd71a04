"""The table of files and batches. It is used only in the directory's thread."""

import sqlite3
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import msgspec

from gpupoold.batch.records import KEPT_FOR, UNFINISHED, Batch, File

PER_OBJECT = 4096  # bytes: its row, and the last block of its file
# Each line with no result yet holds this much. That covers its row, and the line that a
# cancellation or the end of the window would write for it.
PER_LINE = 1024

R = TypeVar("R", File, Batch)
_VISIBLE = (
    "SELECT record FROM objects WHERE kind = :kind"
    " AND owner IN (SELECT value FROM json_each(:owners))"
    " AND (expires_at IS NULL OR expires_at > :now)"
)


class Page(NamedTuple):
    limit: int
    after: str | None = None
    ascending: bool = False
    purpose: str | None = None


class Objects:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def save(self, record: File | Batch) -> None:
        data, reads, pending = msgspec.json.encode(record), None, 0
        if isinstance(record, File):
            state, size, expires = record.purpose, record.bytes, record.expires_at
        elif record.status in UNFINISHED:
            state, expires, reads = record.status.value, None, record.input_file_id
            pending = record.left
            size = record.output.size + record.errors.size + PER_LINE * pending
        else:
            state, size, expires = record.status.value, 0, record.entered[record.status] + KEPT_FOR
        size += PER_OBJECT + len(data)
        identity = record.id, type(record).__name__, record.owner
        self._db.execute(
            "INSERT INTO objects VALUES (?,?,?,?,?,?,?,?,?) ON CONFLICT (id) DO UPDATE SET"
            " state = excluded.state, size = excluded.size, input = excluded.input,"
            " pending = excluded.pending, expires_at = excluded.expires_at,"
            " record = excluded.record",
            (*identity, state, size, reads, pending, expires, data),
        )

    def batch(self, id: str) -> Batch:
        [(data,)] = self._db.execute("SELECT record FROM objects WHERE id = ?", (id,))
        return msgspec.json.decode(data, type=Batch)

    def unfinished(self) -> list[Batch]:
        rows = self._db.execute("SELECT record FROM objects WHERE expires_at IS NULL ORDER BY id")
        return [msgspec.json.decode(data, type=Batch) for (data,) in rows]

    def find(self, kind: type[R], owners: Sequence[str], id: str) -> R | None:
        return next(iter(self._visible(kind, owners, " AND id = :id", id=id)), None)

    def page(self, kind: type[R], owners: Sequence[str], page: Page) -> list[R]:
        """With one more than was asked for, if there is one."""
        beyond, order = (">", "ASC") if page.ascending else ("<", "DESC")
        rest = (
            f" AND (:after IS NULL OR id {beyond} :after)"
            f" AND (:purpose IS NULL OR state = :purpose) ORDER BY id {order} LIMIT :limit + 1"
        )
        return self._visible(kind, owners, rest, **page._asdict())

    def _visible(
        self, kind: type[R], owners: Sequence[str], rest: str, **values: object
    ) -> list[R]:
        names = msgspec.json.encode(owners).decode()
        values |= {"kind": kind.__name__, "owners": names, "now": time.time()}
        rows = self._db.execute(_VISIBLE + rest, values)
        return [msgspec.json.decode(data, type=kind) for (data,) in rows]
