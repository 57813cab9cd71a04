"""Reads a multipart form, and encodes it again."""

import secrets
from collections.abc import Iterable, Mapping

import attrs
import msgspec
from python_multipart.multipart import MultipartParser, parse_options_header

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.encoded import EncodedObject, Pieces, encode

MAX_PARTS = 64


@attrs.define
class Part:
    name: str = ""
    data: bytes | bytearray = b""
    filename: str | None = None
    content_type: str = ""


@attrs.frozen
class EncodedForm(EncodedObject):
    """A boundary of our own makes sure that the engine finds the parts that we checked."""

    _boundary: str

    @classmethod
    def of_parts(cls, model: str, others: Iterable[Part]) -> "EncodedForm":
        boundary = secrets.token_hex(16)
        pieces = (piece for part in others for piece in _encode(part, boundary))
        return cls({"model": encode(model)}, b"".join(pieces), boundary)

    @property
    def content_type(self) -> str:
        return f"multipart/form-data; boundary={self._boundary}"

    def pieces(self, changes: Mapping[str, Pieces]) -> Pieces:
        """Only the model can change, and it is given as JSON."""
        model = msgspec.json.decode(b"".join(changes.get("model") or [self.fields["model"]]))
        first = b"".join(_encode(Part("model", model.encode()), self._boundary))
        return [first, self._others, f"--{self._boundary}--\r\n".encode()]


def _encode(part: Part, boundary: str) -> tuple[bytes | bytearray, ...]:
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="{_inert(part.name)}"'
    if part.filename is not None:
        head += f'; filename="{_inert(part.filename)}"'
    if part.content_type:
        head += f"\r\nContent-Type: {_inert(part.content_type)}"
    return f"{head}\r\n\r\n".encode(), part.data, b"\r\n"


def _inert(text: str) -> str:
    """With nothing that could end a quoted string or a header."""
    return "".join(c if " " <= c <= "~" and c not in '"\\' else "_" for c in text)


def read_form(data: bytes, content_type: str) -> list[Part]:
    kind, options = parse_options_header(content_type.encode(errors="replace"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise _malformed("its Content-Type must be multipart/form-data, with a boundary")
    reader = _Reader()
    try:
        reader.read(data, options[b"boundary"])
    except ValueError:  # whose message may quote the body
        raise _malformed("a boundary or the headers of a part cannot be read") from None
    if not reader.ended:
        raise _malformed("its last boundary is missing")
    return reader.parts


def _malformed(cause: str) -> RequestError:
    return RequestError(400, "invalid_request", f"The body is not a valid form: {cause}.")


class _Reader:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._name, self._value, self._data = bytearray(), bytearray(), bytearray()

    def read(self, data: bytes, boundary: bytes) -> None:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, at, end: self._data.extend(memoryview(data)[at:end]),
                "on_end": self._end,
            },
        )
        parser.logger.disabled = True  # or any client could fill the log
        parser.write(data)

    def _begin_part(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise _malformed(f"it has more than {MAX_PARTS} parts")
        self._data = bytearray()
        self.parts.append(Part(data=self._data))

    def _end_header(self) -> None:
        part, name = self.parts[-1], self._name.lower()
        if name == b"content-type":
            part.content_type = self._value.decode("latin-1")
        elif name == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            # As the engine will get it, so that a second `model` cannot hide under another name.
            part.name = _inert(options.get(b"name", b"").decode("latin-1"))
            if b"filename" in options:
                part.filename = options[b"filename"].decode("latin-1")
        self._name.clear()
        self._value.clear()

    def _end(self) -> None:
        self.ended = True
