"""Stores batches and their results, so that each line is recorded exactly once.

A result is appended to its file and made durable. One transaction then deletes the line's row and
stores the file's new size. After a crash or a full disk, whatever lies past that size belongs to
lines that still have their rows, and is written over.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO

import attrs

from gpupoold.batch.directory import FOR_RESULTS, FOR_UPLOADS, Directory, sync, transaction
from gpupoold.batch.input_file import Line, repeated
from gpupoold.batch.objects import PER_LINE, PER_OBJECT, Objects
from gpupoold.batch.records import Batch, File, Problem, Results, Status, Usage
from gpupoold.batch.results import Result, not_run

MAX_UNFINISHED = 1000  # of one owner
_PAGE = 256  # lines
_LINES = "SELECT model, prefix, number, custom_id, offset, length FROM lines WHERE batch = ?"


class TooManyBatches(Exception):
    pass


class Batches:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._db = directory.db
        self._objects = Objects(directory.db)

    @transaction
    def get(self, id: str) -> Batch:
        return self._objects.batch(id)

    @transaction
    def unfinished(self) -> list[Batch]:
        return self._objects.unfinished()

    @transaction
    def create(self, batch: Batch, owners: Sequence[str]) -> bool:
        """Returns whether those owners have its input file."""
        file = self._objects.find(File, owners, batch.input_file_id)
        if not (file and file.purpose == "batch"):
            return False
        query = "SELECT count(*) FROM objects WHERE input IS NOT NULL AND owner = ?"
        if self._db.execute(query, (batch.owner,)).fetchone()[0] >= MAX_UNFINISHED:
            raise TooManyBatches
        self.directory.check_room(batch.owner, PER_OBJECT, FOR_UPLOADS)
        self._objects.save(batch)
        return True

    @transaction
    def cancel(self, id: str) -> Batch:
        if (batch := self._objects.batch(id)).status in (Status.VALIDATING, Status.IN_PROGRESS):
            self._objects.save(batch := batch.enter(Status.CANCELLING, time.time()))
        return batch

    @transaction
    def forget_lines(self, id: str) -> None:
        self._db.execute("DELETE FROM lines WHERE batch = ?", (id,))

    @transaction
    def add_lines(self, id: str, lines: Iterable[Line]) -> list[Problem]:
        problems = []
        for line in lines:
            row = id, *line
            if not self._db.execute(
                "INSERT OR IGNORE INTO lines VALUES (?,?,?,?,?,?,?)", row
            ).rowcount:
                query = "SELECT number FROM lines WHERE batch = ? AND custom_id = ?"
                [(first,)] = self._db.execute(query, (id, line.custom_id))
                problems.append(repeated(line, first))
        return problems

    @transaction
    def accept(self, id: str) -> None:
        """Once all its lines have been added. Raises NoRoom."""
        batch, counts = self._objects.batch(id), self._counts(id)
        total, model = sum(counts.values()), min(counts) if len(counts) == 1 else None
        self.directory.check_room(batch.owner, PER_LINE * total, FOR_RESULTS)
        if batch.status is Status.VALIDATING:
            batch = batch.enter(Status.IN_PROGRESS, time.time())
        self._objects.save(attrs.evolve(batch, total=total, model=model))

    @transaction
    def refuse(self, id: str, problems: Sequence[Problem]) -> None:
        batch = self._objects.batch(id)
        status = Status.CANCELLED if batch.status is Status.CANCELLING else Status.FAILED
        self._db.execute("DELETE FROM lines WHERE batch = ?", (id,))
        self._objects.save(attrs.evolve(batch.enter(status, time.time()), problems=tuple(problems)))

    @transaction
    def counts(self, id: str) -> dict[str, int]:
        """The lines that are left, by model."""
        return self._counts(id)

    def _counts(self, id: str) -> dict[str, int]:
        query = "SELECT model, count(*) FROM lines WHERE batch = ? GROUP BY model"
        return dict(self._db.execute(query, (id,)))

    @transaction
    def next_lines(self, id: str, model: str, after: Line | None) -> list[Line]:
        place = (after.prefix, after.number) if after else (b"", 0)
        query = (
            f"{_LINES} AND model = ? AND (prefix, number) > (?, ?) ORDER BY prefix, number LIMIT ?"
        )
        return [Line(*row) for row in self._db.execute(query, (id, model, *place, _PAGE))]

    @transaction
    def record(self, id: str, results: Sequence[Result]) -> None:
        batch = self._objects.batch(id)
        more = sum(each.size - PER_LINE for each in results)
        self.directory.check_room(batch.owner, more, FOR_RESULTS)
        query = "DELETE FROM lines WHERE batch = ? AND custom_id = ?"
        new = [r for r in results if self._db.execute(query, (id, r.line.custom_id)).rowcount]
        self._objects.save(self._append(batch, new))

    @transaction
    def finish(self, id: str) -> Batch:
        """Ends it as it stands. The lines that are left go to the error file."""
        batch, now = self._objects.batch(id), int(time.time())
        status = Status.EXPIRED if batch.left else Status.COMPLETED
        status = Status.CANCELLED if batch.status is Status.CANCELLING else status
        batch = self._append(batch, (not_run(line, status) for line in self._lines(id)))
        self._db.execute("DELETE FROM lines WHERE batch = ?", (id,))
        for name, results in (("output", batch.output), ("error", batch.errors)):
            path, expires = self.directory.files / results.file_id, now + batch.results_kept_for
            if results.lines:
                fields = f"{id}_{name}.jsonl", "batch_output", results.size, now, expires
                self._objects.save(File(results.file_id, batch.owner, *fields))
            else:
                path.unlink(missing_ok=True)
        self._objects.save(batch := batch.enter(status, now))
        return batch

    def _lines(self, id: str) -> Iterator[Line]:
        return (Line(*row) for row in self._db.execute(_LINES, (id,)))

    def _append(self, batch: Batch, results: Iterable[Result]) -> Batch:
        """Returns the batch as it is once they count."""
        counts, usage = {True: batch.output, False: batch.errors}, batch.usage
        with ExitStack() as stack:
            files = {kind: stack.enter_context(self._open(each)) for kind, each in counts.items()}
            written = set()
            for result in results:
                before = counts[kind := result.succeeded]
                files[kind].writelines(result.parts)
                counts[kind] = Results(before.file_id, before.lines + 1, before.size + result.size)
                usage = Usage(*map(sum, zip(usage, result.usage, strict=True)))
                written.add(files[kind])
            for file in written:
                file.flush()
                os.fsync(file.fileno())
        if not (batch.output.lines or batch.errors.lines):
            sync(self.directory.files)
        return attrs.evolve(batch, output=counts[True], errors=counts[False], usage=usage)

    def _open(self, results: Results) -> BinaryIO:
        path = self.directory.files / results.file_id
        path.touch()
        if path.stat().st_size > results.size:
            os.truncate(path, results.size)
            sync(path)
        return path.open("ab")
