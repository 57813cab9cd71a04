"""Keys in files: those that clients may use, and those that the gateway shows to fallbacks."""

import hashlib
import hmac
import re
from abc import ABC, abstractmethod
from pathlib import Path

import structlog

from gpupoold.settings.errors import UserError
from gpupoold.settings.files import read_text
from gpupoold.settings.watch import watch_files

log = structlog.get_logger(__name__)

_KEY = re.compile(r"[!-~]+")  # what a header can carry
_LINE = re.compile(rf"(?:(?P<name>[^:]{{1,63}}?)\s*:\s*)?(?P<key>(?!:){_KEY.pattern}(?<!:))")


class KeyFile(ABC):
    """A missing file counts as empty, since its Secret may be created later."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = self._read()
        self._load(self._text)

    async def watch(self) -> None:
        async def reload(text: str) -> None:
            self._load(text)

        await watch_files(self._read, self._text, reload, "keeping the last good keys", 0.5)

    def _read(self) -> str:
        try:
            return read_text(self._path)
        except UserError as error:
            if isinstance(error.__context__, FileNotFoundError):
                return ""
            raise

    @abstractmethod
    def _load(self, text: str) -> None: ...


class ClientKeys(KeyFile):
    def name_of(self, key: str) -> str | None:
        """Takes the same time whichever key matches, and however nearly."""
        digest, found = _digest(key), None
        for known, name in self._names.items():
            if hmac.compare_digest(digest, known):
                found = name
        return found

    def key_of(self, name: str) -> str | None:
        """One of the keys with that name."""
        return self._keys.get(name)

    def _load(self, text: str) -> None:
        """A bad line is skipped, so that it cannot hold up the removal of another."""
        self._names: dict[bytes, str] = {}
        self._keys: dict[str, str] = {}
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if not line or line.startswith("#"):
                continue
            if match := _LINE.fullmatch(line):
                name = self._names.setdefault(_digest(match["key"]), match["name"] or "unnamed")
                self._keys.setdefault(name, match["key"])
            else:
                cause = "write KEY or NAME:KEY, with an ASCII key and no spaces in it"
                log.error("skipping a key", file=str(self._path), line=number, cause=cause)
        if self._names:
            log.info("loaded API keys", file=str(self._path), count=len(self._names))
        else:
            log.warning("the key file is missing or empty: no key is valid", file=str(self._path))


class FallbackKey(KeyFile):
    def __call__(self) -> str:
        return self._key

    def _load(self, text: str) -> None:
        key = text.strip()
        if not key:
            log.warning("a fallback's key file is missing or empty", file=str(self._path))
        elif not _KEY.fullmatch(key):
            raise UserError(f"{self._path}: must hold one ASCII key and nothing else")
        self._key = key


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
