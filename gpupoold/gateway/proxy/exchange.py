"""Carries one request to its end, with an attempt on each upstream that it tries."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import aiohttp
import structlog
from aiohttp import web

from gpupoold.gateway.call import Call
from gpupoold.gateway.errors import RequestError, Unavailable, UpstreamError
from gpupoold.gateway.limits import Limit, Share
from gpupoold.gateway.metrics import Outcome
from gpupoold.gateway.pacer import TURN, Pacer, cost_of_copying
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.chunks import Event, read_event, size_to_decode
from gpupoold.gateway.protocols.encoded import Pieces
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.sse import MAX_EVENT
from gpupoold.gateway.protocols.stream import ResumableStream
from gpupoold.gateway.proxy.attempt import FALLBACK_HEADER, SMALL, Attempt, Move
from gpupoold.gateway.proxy.continuation import Continuation, Engine, Seam, Unverified, together
from gpupoold.gateway.proxy.downstream import Downstream
from gpupoold.gateway.proxy.overlap import Overlap
from gpupoold.gateway.proxy.retries import RetryState
from gpupoold.gateway.proxy.sink import Sink
from gpupoold.gateway.proxy.timeouts import first_token_timeout, give_up_timeout
from gpupoold.gateway.routing.router import Router
from gpupoold.gateway.routing.upstream import Upstream
from gpupoold.gateway.settings import Settings
from gpupoold.gateway.worker import Worker

log = structlog.get_logger(__name__)

_KEEP_ALIVE = 10.0  # seconds between comments, while a stream is held back
_BATCH = 256  # events
_COST_OF_SENDING = 1000  # a request, with its new connection
# Bytes of a reply that need no room in the limit, so that large bodies cannot end ordinary streams.
_UNCOUNTED = 32 << 10

T = TypeVar("T")


class ProxyContext:
    """What all exchanges share."""

    def __init__(self, settings: Settings, router: Router, session: aiohttp.ClientSession) -> None:
        self.settings = settings
        self.router = router
        self.session = session
        self.waiting = Limit(settings.max_waiting, "requests waiting for a replica")
        self.buffered = Limit(settings.max_buffered_size, "bytes of requests and replies")
        self.pacer = Pacer()
        # No client's body may hold up a stream, so events have a process of their own. It takes
        # nothing larger than an event, so that only one of the two can need much memory.
        self.body_worker = Worker(self.pacer)
        self.event_worker = Worker(self.pacer)
        self.verified: set[Hashable] = set()  # see Overlap


class Exchange:
    def __init__(
        self,
        context: ProxyContext,
        request: InferenceRequest,
        http: web.Request,
        memory: Share,
        call: Call,
    ) -> None:
        settings, local = context.settings, FALLBACK_HEADER in http.headers or bool(call.backlog)
        self.request = request
        self.downstream = Downstream(http, request, call.response_headers, settings.client_timeout)
        self.attempt: Attempt | None = None
        self._context = context
        self._memory = memory
        self._call = call
        self._body_size = request.body.size
        self._stream = ResumableStream(request)
        self._retries = RetryState(context.router, settings, self._stream, local)
        self._overlap = Overlap(context.verified, self._retries.moved)
        self._reply = b""  # when it is not streamed
        self._reply_tokens = (0, 0)
        self._outcome = Outcome.COMPLETED
        self._stalls = 0
        self._quiet = 0.0  # seconds for which the stream has been held back
        self._aborted = False
        self._decoding = False
        self._sink: Sink | None = None
        self._woken = False  # since the last tick, for events that the sink did not take

    @property
    def tokens(self) -> tuple[int, int]:
        return self._reply_tokens if self._reply else self._stream.tokens()

    async def run(self) -> Outcome:
        """Raises RequestError only while the client has been sent nothing."""
        try:
            return await self._run()
        except RequestError as error:
            if self.downstream.first_byte_at is None:
                raise
            self._stream.fail(error)  # a comment has gone out, and with it the status 200
            await self._flush()
            return Outcome.FAILED

    async def _run(self) -> Outcome:
        try:
            complete = await self._try_upstreams()
        finally:
            for attempt in filter(None, (self.attempt, self._overlap.end())):
                attempt.close()
            self.attempt = None
        if self._reply:
            await self.downstream.write_whole(self._reply)
            return self._outcome
        if self._stream.begun:
            await self._context.pacer.admit(self._stream.cost_of_closing)
            self._stream.close()
            await self._flush()
            return self._outcome if complete else Outcome.TRUNCATED
        if self._retries.exhausted and not self._aborted:
            message = "The request failed on every engine it was given."
            raise RequestError(502, "engine_failed", message)
        raise self._context.router.catalog.unavailable(self.request.model)

    async def _flush(self) -> None:
        """What was held back may be too much to translate in one turn."""
        stream, translation = self._stream, self.request.translation
        spell = translation.events if translation else bytes
        while stream.has_output:
            # No variable has the bytes, or they would be held uncounted while the client reads.
            await self.downstream.write(spell(stream.take(_BATCH)))
            if stream.has_output:
                await self._context.pacer.admit(TURN // 4)

    def tick(self, seconds: float) -> None:
        attempt, client = self.attempt, self.downstream
        if self._only_flowed() and attempt and not attempt.upstream.evacuating:
            attempt.idle = seconds
            return
        self._stream.tick()
        self._overlap.check()
        self._quiet = self._quiet + seconds if self._stream.holding else 0
        if self._quiet >= _KEEP_ALIVE:
            self._quiet = 0
            self._stream.keep_alive()
        try:
            self._count_memory()
        except RequestError as error:
            if client.blocked:
                client.transport.abort()
            elif attempt and attempt.accepted:
                attempt.interrupt(error.with_traceback(None))
        if attempt:
            attempt.worked |= attempt.idle > 0
            attempt.idle = 0 if client.blocked or self._decoding else attempt.idle + seconds
            self.check()

    def _only_flowed(self) -> bool:
        """Whether the sink has done all since the last tick, which leaves nothing to check."""
        if not (sink := self._sink):
            return False
        flowed = sink.has_sent and not (self._woken or self._aborted or self._stream.has_long_run)
        sink.has_sent = self._woken = False
        return flowed

    def _count_memory(self) -> None:
        """With no room left, a stream first gives up being able to move. After that this raises."""
        try:
            self._memory.resize(self._size())
        except RequestError:
            if self.attempt and self.attempt.accepted:  # or it is moving just now
                self._stream.forget()
                if self._stream.has_output:  # the room is free once that has been sent
                    return
            self._memory.resize(self._size())

    def _size(self) -> int:
        size = len(self._reply) + self._stream.size + self.downstream.size
        size += self.request.translation.size if self.request.translation else 0
        for attempt in (self.attempt, self._overlap.previous):
            size += attempt.size if attempt else 0
        return self._body_size + max(0, size - _UNCOUNTED)

    def check(self) -> None:
        """Interrupts the present attempt if it has failed or should move."""
        if not (attempt := self.attempt):
            return
        stream, upstream = self._stream, attempt.upstream
        stall = self._context.settings.stall_timeout
        has_token = attempt.accepted and stream.has_token
        timeout = stall if has_token else first_token_timeout(self.request, stall)
        timeout *= 2**self._stalls  # so that a request that is slow everywhere stops moving
        stalled = attempt.idle >= timeout
        dead = attempt.idle >= give_up_timeout(upstream, timeout, stall, has_token)
        if self._aborted:
            attempt.interrupt(UpstreamError("the gateway is stopping"))
        elif dead or (stalled and stream.complete):
            attempt.interrupt(UpstreamError("it went silent"))
        elif (stalled or upstream.evacuating) and self._retries.pick(upstream):
            attempt.interrupt(Move())

    def abort(self) -> None:
        self._aborted = self._retries.exhausted = True
        self.check()

    async def _try_upstreams(self) -> bool:
        """Returns whether the answer is complete."""
        while attempt := await self._next_attempt():
            name = attempt.upstream.name
            try:
                async with attempt.interruptible():
                    if not attempt.accepted:
                        await self._send(attempt)
                    await (self._relay(attempt) if self.request.stream else self._collect(attempt))
                return True
            except Move:
                self._begin_move(attempt)
            except Unverified as error:
                attempt.close()
                log.info("a continuation was not used", target=name, cause=str(error))
                self._retries.unverified(attempt, error, can_stay=bool(self._overlap.previous))
            except UpstreamError as error:
                attempt.close()
                if self._stream.complete:
                    return True
                log.info("an upstream failed", target=name, cause=str(error))
                self._retries.failed(attempt, error)
            except RequestError as error:
                attempt.close()
                if self._stream.begun:
                    log.warning("cannot continue", target=name, cause=error.code)
                    self._retries.exhausted = True
                elif self._overlap.previous:  # it accepted the request, so that is valid
                    self._retries.failed(attempt, Unavailable(error.code))
                else:
                    raise
        return self._stream.complete

    async def _next_attempt(self) -> Attempt | None:
        context, begun, last, self.attempt = self._context, self._stream.begun, self.attempt, None
        if self._overlap.previous:
            upstream = self._retries.pick(self._overlap.previous.upstream)
        else:
            upstream = await self._retries.wait_for_upstream(context.waiting, self._call.team)
        if upstream and begun:
            self.attempt = Continuation(upstream, self.request, context.pacer)
        elif upstream:
            if last:
                self._call.moves += 1
                self._outcome = Outcome.RETRIED
            shielded = bool(context.router.fallbacks.get(self.request.model))
            self.attempt = Attempt(upstream, self._body_size, shielded, context.pacer)
        else:
            self.attempt = self._overlap.end()
        if upstream and upstream.occupancy.batch:
            upstream.occupancy.make_room(context.settings.batch_limit)
        return self.attempt

    def _begin_move(self, attempt: Attempt) -> None:
        if not attempt.upstream.evacuating:
            self._stalls += 1
            self._retries.stalled(attempt.upstream)
        if not self._overlap.previous and self._worth_keeping(attempt):
            self._overlap.begin(attempt)
        else:
            attempt.close()
            self._retries.moved(attempt)

    def _worth_keeping(self, attempt: Attempt) -> bool:
        if self._stream.begun:
            return attempt.accepted
        # Keeping an unstreamed attempt open delays the tenant for the whole overlap. So we do it
        # only when moving to a fallback, which may well refuse the request.
        better = self._retries.pick(attempt.upstream)
        return attempt.shielded and not (better and better.is_replica)

    async def _send(self, attempt: Attempt) -> None:
        upstream, stream, context = attempt.upstream, self._stream, self._context
        cost = cost_of_copying(4 * stream.size)  # of decoding and encoding the text so far
        await context.pacer.admit(cost + _COST_OF_SENDING)
        seams: list[Seam] = []
        if isinstance(attempt, Continuation):
            seams = await self._continue(attempt)
            await context.pacer.admit(cost)
            self._call.moves += 1
            self._outcome = Outcome.CONTINUED
        else:
            await self._post(attempt, self.request.protocol.route, self._body(upstream, None))
        self._overlap.drop()
        model = context.settings.models.get(self.request.model)
        # A fallback that cannot continue is no borrower, so nothing drains it.
        holds_back = bool(model and model.hold_back) and (upstream.is_replica or upstream.continues)
        stream.switch_upstream(seams, stays=not upstream.continues, holds_back=holds_back)
        self._retries.accepted(upstream)
        attempt.accepted = True

    async def _continue(self, attempt: Continuation) -> list[Seam]:
        upstream, passed = attempt.upstream, None
        engine = Engine(self._post, partial(self._body, upstream), self._read, self._count_memory)
        use_ids = upstream not in self._retries.ignores_ids
        taken = partial(self._overlap.taken, upstream, self.request)
        try:
            seams = await attempt.open(engine, self._stream.progress(), use_ids, taken)
            passed = True
        except Unverified:
            passed = False
            raise
        finally:
            self._overlap.checked(passed)
        return seams

    def _body(self, upstream: Upstream, progress: Progress | None) -> Pieces:
        model = upstream.own_name(self.request.model)
        priority = self._call.priority if upstream.takes_priority else None
        return self.request.upstream_body(progress, model, upstream.continues, priority)

    async def _post(self, attempt: Attempt, route: str, body: Pieces) -> None:
        headers = {"Content-Type": self.request.content_type}
        headers |= self._call.engine_headers if attempt.upstream.is_replica else {}
        await attempt.send(self._context.session, route, body, headers)

    async def _relay(self, attempt: Attempt) -> None:
        replies = [attempt, *(attempt.others if isinstance(attempt, Continuation) else ())]
        writing = asyncio.Lock()
        await together(self._relay_reply(replies, at, writing) for at in range(len(replies)))

    async def _relay_reply(self, replies: list[Attempt], number: int, lock: asyncio.Lock) -> None:
        stream, client, attempt = self._stream, self.downstream, replies[number]
        self._sink = sink = Sink(stream.relay, attempt, client.transport, self.request.translation)
        while True:
            self._woken = True
            while attempt.events:
                data = attempt.events[0]
                stream.feed(data, await self._read(data) if len(data) > SMALL else None, number)
                attempt.events.popleft()
                del data
            async with lock:
                await self._flush()
            if stream.is_done(number):
                break
            if attempt.upstream.evacuating:
                self.check()
            while not attempt.events:
                direct = len(replies) == 1 and client.takes_chunks
                await attempt.read_events(sink if direct else None)
                if attempt.bytes_read > SMALL:  # or the next tick is soon enough
                    self._count_memory()
            replies[0].idle = 0
        await attempt.read_end()

    async def _read(self, data: bytes) -> Event:
        large = size_to_decode(data) > SMALL
        return await self._decode(TURN + len(data) if large else len(data) // 256, read_event, data)

    async def _collect(self, attempt: Attempt) -> None:
        """Buffers the whole reply, so that the request can be retried until its last byte."""
        while await attempt.read_reply():
            self._count_memory()
        reply = attempt.reply.getvalue()
        cost = len(reply) // 32  # nearly all of it is skipped
        self._reply_tokens = await self._decode(cost, self.request.protocol.read_reply, reply)
        if translation := self.request.translation:
            reply = await self._decode(len(reply) // 4, translation.reply, reply)
        self._reply = reply

    async def _decode(self, cost: int, read: Callable[[bytes], T], data: bytes) -> T:
        context, self._decoding = self._context, True
        worker = context.body_worker if len(data) > MAX_EVENT else context.event_worker
        try:
            return await worker.run(cost, read, data)
        finally:
            self._decoding = False
