"""Engines that replay vLLM's streams, and their clients: bare protocols, which cost little."""

import asyncio
import json
import re
import time
from collections import deque
from itertools import count

from benchmarks.gateway_cost import recordings
from gpupoold.settings.address import Address

KEY = "benchmark-key"
TOKENS_PER_SECOND = 30
_PREFILL = 0.002  # seconds between the headers and the first token, which no figure includes
_REFUSAL = float(recordings.REFUSAL_MS.read_text()) / 1000
_OPENING, _CLOSING = 2, 3  # events: the role and a token; the last token, the usage and [DONE]
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\n{}"
_MODELS = json.dumps({"data": [{"id": recordings.MODEL, "max_model_len": 2048}]}).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Script:
    """What the engines answer just now, and what they tell the clients behind a proxy's back."""

    def __init__(self, kind: str, new_fields: bool = False) -> None:
        self.body = json.dumps(recordings.REQUEST).encode()
        self.chunks = {}
        for asker in recordings.ASKERS:
            events = recordings.events(kind, asker)
            events = recordings.with_new_fields(events) if new_fields else events
            name = json.loads(events[0])["id"].encode()
            # Each stream puts its own number in its id.
            self.chunks[asker] = [_chunk(b"data: %b\n\n" % e).split(name[-8:]) for e in events]
        self.clients: dict[bytes, Client] = {}  # by conversation


class Engine:
    """It steps all its streams together, as a batch does, with one write for each."""

    script: Script

    def __init__(self) -> None:
        self.batch: set[EngineConnection] = set()

    async def run(self, address: Address, phase: float) -> None:
        listen = asyncio.get_running_loop().create_server
        async with await listen(
            lambda: EngineConnection(self), address.host, address.port, backlog=2048
        ):
            due = time.monotonic() + phase / TOKENS_PER_SECOND
            while True:
                due += 1 / TOKENS_PER_SECOND
                await asyncio.sleep(due - time.monotonic())
                for connection in list(self.batch):
                    connection.step()


class EngineConnection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._request = b""

    def connection_made(self, transport) -> None:
        self._transport = transport

    def connection_lost(self, error) -> None:
        self._engine.batch.discard(self)

    def data_received(self, data: bytes) -> None:
        arrived = time.monotonic()
        self._request += data
        head, ended, body = self._request.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self._request = b""
        if not body:
            self._transport.write(_HEAD % b"application/json" + _chunk(_MODELS) + _END)
            return
        if recordings.RENDER.encode() in head:
            self._refuse(arrived + _REFUSAL)
            return
        script, self._name = self._engine.script, re.search(rb"Case (\d+)", body)[1]
        if not (client := script.clients.get(self._name)):
            self._transport.close()  # it has hung up
            return
        chunks = script.chunks["gateway" if b"continuous_usage_stats" in body else "client"]
        self._client, client.arrived = client, arrived
        self._chunks = deque(chunks[:-_CLOSING][: _OPENING + client.more] + chunks[-_CLOSING:])
        self._transport.write(_HEAD % b"text/event-stream; charset=utf-8")
        asyncio.get_running_loop().call_later(_PREFILL, self._begin)

    def _refuse(self, due: float) -> None:
        """Only a request that is alone is timed, so among others it need not wait."""
        while len(self._engine.script.clients) == 1 and time.monotonic() < due:
            pass  # the loop's timers count whole milliseconds
        self._transport.write(_FORBIDDEN)

    def _begin(self) -> None:
        if self._transport.is_closing():
            return
        self._send(_OPENING)
        if self._client.more:
            self._engine.batch.add(self)
        else:
            asyncio.get_running_loop().call_later(_PREFILL, self.step)

    def step(self) -> None:
        if len(self._chunks) > _CLOSING:
            data = self._name.join(self._chunks.popleft())
            if b'"delta":{}' not in data:  # which only the gateway is sent, for its token's id
                self._client.sent.append(time.monotonic())
            self._transport.write(data)
        elif not self._transport.is_closing():
            self._engine.batch.discard(self)
            self._send(_CLOSING, _END)

    def _send(self, events: int, after: bytes = b"") -> None:
        data = b"".join(self._name.join(self._chunks.popleft()) for _ in range(events))
        self._client.sent += [time.monotonic()] * events
        self._transport.write(data + after)


class Client(asyncio.Protocol):
    """Adds to `delays` how long each event took to come from the engine."""

    _conversations = count(1)

    def __init__(self, delays: list[float]) -> None:
        self.delays = delays
        self.sent: deque[float] = deque()  # when the engine sent each event that is on its way
        self.arrived = 0.0  # when the engine had the request

    @classmethod
    async def to(cls, address: Address, delays: list[float]) -> "Client":
        connect = asyncio.get_running_loop().create_connection
        transport, client = await connect(lambda: cls(delays), address.host, address.port)
        client.transport = transport
        return client

    async def stream(self, more: int = recordings.TOKENS) -> float:
        """Takes up to `more` tokens between the first and the last. Returns the request's delay."""
        script, name = Engine.script, b"%08d" % next(self._conversations)
        body = script.body.replace(b"00000000", name)
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self.more, self._ended, self._tail = more, asyncio.Event(), b""
        script.clients[name], began = self, time.monotonic()
        self.transport.write(head.encode() + body)
        try:
            await self._ended.wait()
        finally:
            del script.clients[name]
        assert self._tail.endswith(_END) and not self.sent, f"a stream ended in {self._tail!r}"
        return self.arrived - began

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        for _ in range((self._tail[-1:] + data).count(b"\n\n")):
            self.delays.append(now - self.sent.popleft())
        self._tail = self._tail[-5:] + data
        if self._tail.endswith(_END) or data.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")):
            self._ended.set()

    def connection_lost(self, error) -> None:
        self._ended.set()
