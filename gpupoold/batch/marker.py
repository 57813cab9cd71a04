"""The small file by which `gpupoold batch run` finds its batch again."""

import hashlib
import re
import secrets
from pathlib import Path

from gpupoold.batch.client import BatchClient, RemoteBatch, Unreachable
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import name_of

_METADATA = "gpupoold_run"
# The digest of the requests and a random part, which the batch has too. Then its id, once known.
_TEXT = re.compile(r"([0-9a-f]{64}-[0-9a-f]{16})\s*(\w*)\s*", re.ASCII)


class Marker:
    def __init__(self, requests: Path, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.batch")
        self._requests = requests
        with requests.open("rb") as file:
            self._digest = hashlib.file_digest(file, "sha256").hexdigest()

    async def find(self, client: BatchClient) -> RemoteBatch | None:
        if not self.path.exists():
            return None
        with self.path.open(encoding="ascii", errors="replace") as file:
            if not (match := _TEXT.fullmatch(file.read(256))):
                raise UserError(f"{name_of(self.path)} is in the way: move it, or change --output")
        (tag, id), afresh = match.groups(), f"delete {name_of(self.path)} to start another batch"
        batch = await client.find(_METADATA, tag)
        if id and not batch:
            raise UserError(f"{id} is not found: use the key and the URL that made it, or {afresh}")
        if batch and not tag.startswith(self._digest):
            changed = f"{name_of(self._requests)} has changed since it was submitted as {batch.id}"
            raise UserError(f"{changed}: restore it, or {afresh}")
        return batch

    async def submit(self, client: BatchClient, **fields: str) -> RemoteBatch:
        """It is written first, so that a batch is found again even if we never saw its id."""
        tag = f"{self._digest}-{secrets.token_hex(8)}"
        self.path.write_text(f"{tag}\n")
        try:
            batch = await client.submit(self._requests, metadata={_METADATA: tag}, **fields)
        except UserError as error:
            if not isinstance(error, Unreachable):  # it was refused, so there is no batch
                self.path.unlink()
            raise
        with self.path.open("a") as file:
            file.write(f"{batch.id}\n")
        return batch
