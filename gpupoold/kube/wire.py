"""The envelopes of lists and watches, and the metadata that every object has."""

from datetime import datetime

import msgspec


class Wire(msgspec.Struct, rename="camel", gc=False):
    """A subclass names the few fields of an API object that are decoded."""


class Owner(Wire):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int = 0

    @property
    def created(self) -> float:
        return self.creation_timestamp.timestamp() if self.creation_timestamp else 0

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Object(Wire):
    """Any object, when only its metadata matters."""

    metadata: Meta


class Condition(Wire):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class PageMeta(Wire):
    resource_version: str = ""
    next: str = msgspec.field(default="", name="continue")


class Page(Wire):
    metadata: PageMeta
    items: list[msgspec.Raw] | None = None


class WatchEvent(Wire):
    type: str
    object: msgspec.Raw


class Status(Wire):
    code: int = 0
    message: str = ""


class Lines:
    """Splits a stream into lines. An unfinished last line is never returned."""

    MAX_BYTES = 32 << 20  # far above etcd's limit on an object, even when JSON escapes it

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += rest
        if len(self._rest) > self.MAX_BYTES:
            raise msgspec.DecodeError(f"a line is longer than {self.MAX_BYTES} bytes")
        return [line for line in lines if line and not line.isspace()]
