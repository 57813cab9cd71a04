"""Reads users' files however their editor saved them."""

import codecs
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import structlog

from gpupoold.settings.documents import Unreadable, parse_documents
from gpupoold.settings.errors import UserError

log = structlog.get_logger(__name__)

MAX_BYTES = 8 << 20
STDIN = Path("-")

_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # its BOM begins like UTF-16's
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = {  # for which "save the file as UTF-8" would be no help
    b"\x1f\x8b": "is compressed with gzip: unpack it",
    b"PK\x03\x04": "is a workbook or a zip archive: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a workbook: save the sheet as CSV",
}


class FileError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{name_of(path)}: {cause}")
        self.cause = cause


def name_of(path: Path) -> str:
    name = "<stdin>" if path == STDIN else str(path)
    return name if name.isprintable() else ascii(name)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The text of a file, or with `-` of standard input, with no BOM and with \\n for line ends."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise FileError(path, "cannot be read: no file can have this name") from None
    if len(data) > max_bytes:
        raise FileError(path, f"is larger than {max_bytes >> 20} MiB")
    for mark, cause in _NOT_TEXT.items():
        if data.startswith(mark):
            raise FileError(path, cause)
    encoding = next((name for marks, name in _ENCODINGS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(path, f"line {line}: save the file as UTF-8") from None
    del data  # each step below may make another copy of a large file
    if "\0" in text:
        raise FileError(path, "holds NUL bytes: save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # one for each file joined


def read_documents(path: Path, warn: Callable[[str], None] | None = None) -> list[Any]:
    """The YAML or JSON documents of a file, without the empty ones."""

    def log_warning(message: str) -> None:
        log.warning("doubtful YAML", file=name_of(path), cause=message)

    try:
        return parse_documents(read_text(path), warn or log_warning)
    except Unreadable as error:
        raise FileError(path, str(error)) from None
