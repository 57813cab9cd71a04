"""The hub's certificate, read again when it is rotated."""

import ssl
from pathlib import Path

import structlog

from gpupoold.settings.errors import UserError
from gpupoold.settings.watch import watch_files

log = structlog.get_logger(__name__)


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self._files = (cert_file, key_file)
        self._loaded = self._read()
        self._current = self._load()
        # Each handshake switches to the newest good pair: a half-loaded context would serve none.
        self.context = self._load()
        self.context.sni_callback = lambda tls, *_: setattr(tls, "context", self._current)

    async def watch(self) -> None:
        async def reload(_: object) -> None:
            self._current = self._load()
            log.info("certificate reloaded")

        await watch_files(self._read, self._loaded, reload, "keeping the last good certificate")

    def _read(self) -> list[bytes] | None:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*self._files, password="")  # never prompt for one
        except OSError:
            cert, key = self._files
            raise UserError(
                f"{cert} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
        return context
