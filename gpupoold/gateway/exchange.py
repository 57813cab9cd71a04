"""Carries one request to its end, from upstream to upstream if it must."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import attrs
import structlog

from gpupoold.gateway.ask import Ask
from gpupoold.gateway.chunks import Usage, read_chunk, reasons_first
from gpupoold.gateway.errors import Broken, Refusal, Unavailable
from gpupoold.gateway.fleet import Fleet
from gpupoold.gateway.itinerary import Itinerary
from gpupoold.gateway.leg import Leave, Leg
from gpupoold.gateway.limits import Limit
from gpupoold.gateway.meters import Outcome
from gpupoold.gateway.outlet import Outlet
from gpupoold.gateway.settings import Settings
from gpupoold.gateway.silence import Verdict, first_token_patience, judge
from gpupoold.gateway.tap import Sink
from gpupoold.gateway.targets import Target
from gpupoold.gateway.transcript import Transcript

log = structlog.get_logger(__name__)

# The longest that a request keeps its old engine, and so a tenant waiting, while the next one has
# not yet accepted it. Until then a refusal costs nothing: the request goes back.
_OVERLAP = 2.0
_LAST_BYTES = 0.1  # seconds for the end of a body after [DONE], which lets us reuse the connection
_RETRY_AFTER = 5


@attrs.frozen
class Shared:
    """What all exchanges have in common."""

    settings: Settings
    fleet: Fleet
    session: aiohttp.ClientSession
    waiting: Limit
    buffered: Limit


class Exchange:
    def __init__(self, shared: Shared, ask: Ask, outlet: Outlet, local: bool) -> None:
        self.ask = ask
        self.leg: Leg | None = None
        self._shared = shared
        self._outlet = outlet
        self._itinerary = Itinerary(shared.fleet, shared.settings, ask.model, local)
        self._transcript = Transcript(ask)
        self._previous: Leg | None = None  # still open, and unread, during a move
        self._overlap: asyncio.TimerHandle | None = None
        self._whole: list[bytes] = []  # a reply that is not streamed
        self._usage: Usage | None = None
        self._outcome = Outcome.COMPLETED
        self._stalls = 0
        self._closing = False

    @property
    def usage(self) -> Usage:
        return self._usage or self._transcript.usage()

    async def run(self) -> Outcome:
        """Raises Refusal only while the client has been sent nothing."""
        with self._shared.buffered.share() as buffer:
            try:
                answered = await self._travel(buffer)
            finally:
                for leg in filter(None, (self.leg, self._end_overlap())):
                    leg.close()
                self.leg = None
            if self._whole:
                await self._outlet.write_whole(self._whole)
                return self._outcome
        if not self._transcript.begun:
            raise self._refusal()
        self._transcript.close()
        await self._outlet.write(self._transcript.take())
        return self._outcome if answered else Outcome.TRUNCATED

    def tick(self, seconds: float) -> None:
        if leg := self.leg:
            leg.worked = leg.worked or leg.silence > 0
            leg.silence = 0 if self._outlet.blocked else leg.silence + seconds
            self.review()

    def review(self) -> None:
        """Interrupts the present leg if there is no hope for it, or a better place."""
        if not (leg := self.leg):
            return
        transcript, stall = self._transcript, self._shared.settings.stall_timeout
        patience = stall if transcript.flowing else first_token_patience(self.ask, stall)
        # Doubled each time, so that a request that is slow everywhere comes to rest.
        verdict = judge(
            leg.silence, patience * 2**self._stalls, stall, transcript.flowing, leg.target
        )
        stalled = verdict is Verdict.SUSPECT
        if self._closing or verdict is Verdict.GIVE_UP or (stalled and transcript.complete):
            leg.interrupt(Broken("the gateway is stopping" if self._closing else "it went silent"))
        elif (stalled or leg.target.leaving) and self._better_than(leg.target):
            leg.interrupt(Leave())

    def end_now(self) -> None:
        self._closing = True
        self._itinerary.stop()
        self.review()

    def _better_than(self, target: Target) -> Target | None:
        transcript = self._transcript
        return self._itinerary.choose(transcript.begun, target) if transcript.movable else None

    async def _travel(self, buffer: Callable[[int], None]) -> bool:
        """Whether the answer is complete."""
        while leg := await self._next_leg():
            try:
                async with leg.interruptible():
                    early = [] if leg.accepted else await self._open(leg)
                    if self.ask.stream:
                        await self._relay(leg, early)
                    else:
                        await self._collect(leg, buffer)
                return True
            except Leave:
                self._leave(leg)
            except Broken as error:
                leg.close()
                if self._transcript.complete:
                    return True
                log.info("an upstream failed", target=leg.target.name, cause=str(error))
                self._itinerary.failed(leg, error)
                if not self._transcript.begun:
                    self._itinerary.hand_back()
            except Refusal as refusal:
                leg.close()
                if self._transcript.begun:
                    log.warning("cannot continue", target=leg.target.name, cause=refusal.code)
                    self._itinerary.stop()
                elif self._previous:  # which had no objection
                    self._itinerary.failed(leg, Unavailable(refusal.code))
                else:
                    raise
        return self._transcript.complete

    async def _next_leg(self) -> Leg | None:
        transcript, last, self.leg = self._transcript, self.leg, None
        if self._previous:
            if not (target := self._better_than(self._previous.target)):
                self.leg = self._end_overlap()
                return self.leg
        elif transcript.movable:
            target = await self._itinerary.await_target(transcript.begun, self._shared.waiting)
        else:
            target = None
        if not target:
            return None
        if last and not transcript.begun:
            self._outcome = Outcome.RETRIED
        self._shared.fleet.chosen(target)
        resumable = not transcript.begun and self._shared.fleet.has_fallbacks(self.ask.model)
        self.leg = Leg(target, len(self.ask.body), resumable)
        return self.leg

    def _leave(self, leg: Leg) -> None:
        if not leg.target.leaving:
            self._stalls += 1
            self._itinerary.stalled(leg.target)
        if not self._previous and self._worth_keeping(leg):
            self._previous = leg
            self._overlap = asyncio.get_running_loop().call_later(_OVERLAP, self._drop_previous)
        else:
            leg.close()
            self._itinerary.left(leg)

    def _worth_keeping(self, leg: Leg) -> bool:
        if self._transcript.begun:
            return leg.accepted
        # A whole reply is accepted only at its end, so the tenant would wait out every overlap.
        # That is the price of trying a fallback, of which nothing is known, but not a replica.
        better = self._better_than(leg.target)
        return leg.resumable and not (better and better.is_replica)

    def _drop_previous(self) -> None:
        if previous := self._end_overlap():
            previous.close()
            self._itinerary.left(previous)

    def _end_overlap(self) -> Leg | None:
        if self._overlap:
            self._overlap.cancel()
        previous, self._previous, self._overlap = self._previous, None, None
        return previous

    async def _open(self, leg: Leg) -> list[bytes]:
        """Returns any events that had to be read to know that the upstream will do."""
        target, progress = leg.target, self._transcript.progress()
        body = self.ask.rendered(progress, target.model, target.continues)
        await leg.open(self._shared.session, self.ask.route, body)
        early: list[bytes] = []
        if progress and progress.reasoning:
            # Some templates drop the thinking, and the engine then takes the answer for more of it.
            while (rethinks := reasons_first(early := await leg.events())) is None:
                pass
            if rethinks:
                raise Refusal(400, "reasoning_restarted", "The engine began to reason again.")
        self._drop_previous()
        if progress:
            self._outcome = Outcome.CONTINUED
        self._transcript.hand_over()
        self._itinerary.arrived()
        leg.accepted = True
        return early

    async def _relay(self, leg: Leg, events: list[bytes]) -> None:
        transcript, outlet, target = self._transcript, self._outlet, leg.target

        def flush() -> None:
            if out := transcript.take():
                leg.silence = 0
                outlet.write_now(out)

        sink = Sink(lambda: not target.draining and outlet.is_clear(), transcript.offer, flush)
        while True:
            for event in events:
                transcript.feed(event)
            if out := transcript.take():
                await outlet.write(out)
            if transcript.done:
                return await _finish(leg)
            if target.leaving:
                self.review()
            events = await leg.events(sink)

    async def _collect(self, leg: Leg, buffer: Callable[[int], None]) -> None:
        """Nothing is sent until all of it is here, so that it can be asked for again."""
        parts = leg.parts
        while part := await leg.read():
            leg.silence = 0
            buffer(len(part))
            parts.append(part)
        self._usage = read_chunk(b"".join(parts)).usage
        self._whole = parts

    def _refusal(self) -> Refusal:
        if self._itinerary.failing and not self._closing:
            return Refusal(502, "engine_failed", "The request failed on every engine it was given.")
        message = f"No replica of {self.ask.model[:253]} can take the request just now."
        return Refusal(503, "no_replica", message, retry_after=_RETRY_AFTER)


async def _finish(leg: Leg) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_LAST_BYTES):
            await leg.read()
