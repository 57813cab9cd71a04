"""Stores uploads, finds files and batches for their owners, and removes what has expired."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from gpupoold.batch.directory import FOR_UPLOADS, Directory, in_another_thread, sync, transaction
from gpupoold.batch.objects import PER_OBJECT, Objects, Page, R
from gpupoold.batch.records import File, new_id

_ROOM_TO_COMMIT = 128 << 10


class Files:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._db = directory.db
        self._objects = Objects(directory.db)

    def path_of(self, id: str) -> Path:
        return self.directory.files / id

    @transaction
    def find(self, kind: type[R], owners: Sequence[str], id: str) -> R | None:
        return self._objects.find(kind, owners, id)

    @transaction
    def page(self, kind: type[R], owners: Sequence[str], page: Page) -> list[R]:
        return self._objects.page(kind, owners, page)

    @transaction
    def check_room(self, owner: str, size: int) -> None:
        self.directory.check_room(owner, PER_OBJECT + size, FOR_UPLOADS)

    @asynccontextmanager
    async def uploading(self) -> AsyncIterator[str]:
        """Yields the new file's id. What is written to it is removed unless it is accepted."""
        id = new_id("file-")
        try:
            yield id
        finally:
            await self._end_upload(id)

    @transaction
    def append(self, id: str, owner: str, data: bytes) -> None:
        _, size = self.directory.uploads.get(id, (owner, 0))
        self.directory.check_room(owner, PER_OBJECT + len(data), FOR_UPLOADS)
        self.directory.uploads[id] = owner, size + len(data)
        with self.path_of(id).open("ab") as file:
            file.write(data)

    async def accept(self, file: File) -> None:
        """Once this returns, the file outlasts a crash of the machine."""
        await in_another_thread(partial(sync, self.path_of(file.id)))
        await self._add(file)

    @transaction
    def _add(self, file: File) -> None:
        sync(self.directory.files)
        self._objects.save(file)
        self._db.commit()
        del self.directory.uploads[file.id]

    @transaction
    def _end_upload(self, id: str) -> None:
        if self.directory.uploads.pop(id, None):
            self.path_of(id).unlink(missing_ok=True)

    @transaction
    def delete(self, id: str) -> None:
        """A batch that reads it goes on to its end, and the bytes go after that."""
        if self._db.execute("SELECT 1 FROM objects WHERE input = ?", (id,)).fetchone():
            self._db.execute("UPDATE objects SET expires_at = 0 WHERE id = ?", (id,))
        else:
            self._remove([id])

    @transaction
    def remove_expired(self) -> int:
        """Returns the bytes that are held after that."""
        rows = self._db.execute(
            "SELECT id FROM objects old WHERE expires_at <= ?"
            " AND NOT EXISTS (SELECT 1 FROM objects WHERE input = old.id) LIMIT 1000",
            (time.time(),),
        )
        self._remove([id for (id,) in rows])
        return self.directory.held()[1]

    def _remove(self, ids: list[str]) -> None:
        paths = [path for path in map(self.path_of, ids) if path.exists()]
        for path in paths:
            if path.stat().st_size >= _ROOM_TO_COMMIT:  # which a full disk has only after this
                path.unlink()
        self._db.executemany("DELETE FROM objects WHERE id = ?", zip(ids))
        self._db.commit()
        for path in paths:
            path.unlink(missing_ok=True)

    @transaction
    def remove_leftovers(self) -> None:
        """The files that were being uploaded or deleted when the last process ended."""
        results = {
            each.file_id for b in self._objects.unfinished() for each in (b.output, b.errors)
        }
        for path in self.directory.files.glob("file-*"):
            is_known = self._db.execute(
                "SELECT 1 FROM objects WHERE id = ?", (path.name,)
            ).fetchone()
            if not (is_known or path.name in results):
                path.unlink()
