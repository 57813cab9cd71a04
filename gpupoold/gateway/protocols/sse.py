"""Splits a byte stream into the data of its server-sent events."""

import codecs

from gpupoold.gateway.errors import UpstreamError

MAX_EVENT = 4 << 20


class EventParser:
    """Returns only whole events, so a stream that breaks never leaves half of one."""

    def __init__(self) -> None:
        self._line = bytearray()  # one that has not ended yet
        self._data = bytearray()  # each line of it with a newline
        self._after_cr = False
        self._at_start = True

    @property
    def between_events(self) -> bool:
        return not (self._line or self._data or self._after_cr)

    @property
    def size(self) -> int:
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        lines = chunk.splitlines()
        if self._after_cr and chunk[0] == 0x0A:  # the rest of a CRLF that was split
            del lines[0]
        self._after_cr = chunk[-1] == 0x0D
        unended = b"" if chunk[-1] in b"\r\n" else lines.pop()
        if lines and (self._line or self._at_start):
            first = bytes(self._line) + lines[0]
            lines[0] = first.removeprefix(codecs.BOM_UTF8) if self._at_start else first
            self._line.clear()
            self._at_start = False
        self._line += unended

        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append(bytes(self._data[:-1]))
                    self._data.clear()
            elif line.startswith(b"data:") or line == b"data":
                self._data += line[6:] if line[5:6] == b" " else line[5:]
                self._data += b"\n"
        if self.size > MAX_EVENT:
            raise UpstreamError("an event is too large")
        return events
