"""Asks an engine for the rest of each unfinished choice, and verifies that it gives just that."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

import attrs
import msgspec

from gpupoold.gateway.errors import RequestError, Unavailable, Unreachable, UpstreamError
from gpupoold.gateway.pacer import Pacer
from gpupoold.gateway.protocols import seam
from gpupoold.gateway.protocols.answer import MAX_TEXT, Progress
from gpupoold.gateway.protocols.chunks import DONE, Choice, Event
from gpupoold.gateway.protocols.encoded import Pieces, encode
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.proxy.attempt import Attempt
from gpupoold.gateway.routing.upstream import Upstream

_STEPS_BACK = 4  # tokens: a character has at most four, and so many more as are withheld
_MAX_STEPS_BACK = 24
_MAX_SILENT = 24  # events with no text, besides those for what is withheld
_MAX_SPELLED = 8 * MAX_TEXT  # bytes of JSON

T = TypeVar("T")
Seam = tuple[Progress, str]  # what a reply goes on from, and the text that the client lacks of it


class Unverified(UpstreamError):
    """The engine is well, but the stream must not go on there from this place."""


class IdsIgnored(Unverified):
    """It may still go on from the text."""


class _Spelled(msgspec.Struct):
    prompt: str


@attrs.frozen
class Engine:
    """What a continuation needs of its exchange."""

    post: Callable[[Attempt, str, Pieces], Coroutine[Any, Any, None]]
    body: Callable[[Progress], Pieces]
    read: Callable[[bytes], Awaitable[Event]]
    count_memory: Callable[[], None]


class Continuation(Attempt):
    """It is the attempt for the first choice itself, and has `others` for the rest."""

    def __init__(self, upstream: Upstream, request: InferenceRequest, pacer: Pacer) -> None:
        super().__init__(upstream, request.body.size, False, pacer)
        self.others: list[Attempt] = []
        self._request = request
        self._another = partial(Attempt, upstream, 0, False, pacer)

    @property
    def size(self) -> int:
        return super().size + sum(each.size for each in self.others)

    def close(self) -> None:
        super().close()
        while self.others:
            self.others.pop().close()

    async def open(
        self,
        engine: Engine,
        choices: list[Progress],
        use_ids: bool,
        taken: Callable[[list[Progress]], None],
    ) -> list[Seam]:
        """Calls `taken` before the engine's first words. No event is used up."""
        self.others = [self._another() for _ in choices[1:]]
        attempts, route = [self, *self.others], self._request.protocol.route
        try:
            cuts = await together(self._cut(engine, each, use_ids) for each in choices)
            pairs = list(zip(attempts, cuts, strict=True))
            await together(engine.post(a, route, engine.body(cut[0])) for a, cut in pairs)
            taken([cut[0] for cut in cuts])
            return await together(self._verify(engine, a, *cut) for a, cut in pairs)
        except RequestError as error:
            if error.status >= 500:  # the gateway's own
                raise
            raise Unverified(f"it refused the continuation: {error.code}") from None

    async def _cut(
        self, engine: Engine, progress: Progress, use_ids: bool
    ) -> tuple[Progress, str, str]:
        """Where to go on from, the text that the client lacks of that, and what its ids spell."""
        request = self._request
        if not progress.tokens:
            return attrs.evolve(progress, by_ids=request.prompts > 1), "", ""
        if progress.ids and (found := await self._last_whole_token(engine, progress)):
            progress, rest, spelled = found
            if use_ids and request.takes_ids and progress.prompt_ids:
                return attrs.evolve(progress, by_ids=True), rest, spelled
        elif progress.withheld:
            raise Unverified("its text ends inside a token")
        else:
            rest = spelled = ""
        progress = progress.extended(rest)
        trimmed = request.protocol.has_template and progress.text[-1:].isspace()
        if trimmed or not (request.takes_text and progress.text):
            raise Unverified("its text cannot be continued from here")
        return progress, rest, spelled

    async def _last_whole_token(
        self, engine: Engine, progress: Progress
    ) -> tuple[Progress, str, str] | None:
        """None if this engine cannot say what ids spell."""
        request = self._request
        steps = min(_STEPS_BACK + progress.withheld, _MAX_STEPS_BACK)
        for _ in range(1 + (0 if request.shows_tokens else steps)):
            if (spelled := await self._spell(engine, progress.ids)) is None:
                return None
            if request.protocol.has_template and spelled.startswith(seam.HARMONY):
                raise Unverified("its parser cannot start inside a message")
            rest = seam.unsent(progress, spelled)
            if rest is None and not spelled.endswith(seam.HALF):
                break
            if rest is not None and seam.can_cut(
                spelled, rest, progress.withheld, request.stop_starts
            ):
                return progress, rest, spelled
            if not (ids := progress.ids.rpartition(b",")[0]):
                break
            progress = attrs.evolve(progress, ids=ids, tokens=progress.tokens - 1)
        raise Unverified("its token ids do not spell its text")

    async def _spell(self, engine: Engine, ids: bytes) -> str | None:
        model = encode(self.upstream.own_name(self._request.model) or self._request.model)
        self.others.append(attempt := self._another())  # so that its memory is counted
        try:
            await engine.post(
                attempt, "/detokenize", [b'{"model":%b,"tokens":[' % model, ids, b"]}"]
            )
            while await attempt.read_reply():
                engine.count_memory()
                if attempt.reply.tell() > _MAX_SPELLED:
                    return None
            return msgspec.json.decode(attempt.reply.getvalue(), type=_Spelled).prompt
        except Unreachable:
            raise
        except (Unavailable, RequestError, ValueError, RecursionError):
            return None
        finally:
            attempt.close()
            if attempt in self.others:
                self.others.remove(attempt)

    async def _verify(
        self, engine: Engine, attempt: Attempt, progress: Progress, rest: str, spelled: str
    ) -> Seam:
        if not progress.tokens or not (progress.by_ids or self._request.protocol.has_template):
            return progress, rest
        first: Choice | None = None
        ids, has_prompt = progress.ids, False
        for at in range(_MAX_SILENT + progress.withheld):
            while at >= len(attempt.events):
                await attempt.read_events()
                engine.count_memory()
            if attempt.events[at] == DONE:
                break
            event = await engine.read(attempt.events[at])
            if not has_prompt and (event.counts or event.prompt_ids):
                if not (has_prompt := seam.has_prompt(progress, event)):
                    raise (IdsIgnored if progress.by_ids else Unverified)("its prompt is another")
                if not (progress.by_ids or progress.reasoning):
                    return progress, rest
            for choice in event.choices[:1]:
                ids += b"".join(b",%d" % each for each in choice.token_ids or ())
                first = first or (choice if seam.says_something(choice) else None)
            if first and (has_prompt or at):  # llama.cpp counts from its second event
                break
        if not has_prompt:
            raise (IdsIgnored if progress.by_ids else Unverified)("it does not show its prompt")
        if progress.by_ids and (first or self._request.has_tools):
            first = first or Choice()  # some parsers say nothing until a call is whole
            more = await self._spell(engine, ids)
            if more and more.startswith(spelled):
                text = seam.join(progress, rest, more[len(spelled) :], first, self._request.stops)
                if text is not None:
                    return progress, text
        elif first and not first.thought:
            return progress, rest
        raise Unverified("its first words do not follow on")


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Raises the first failure, once the other jobs are cancelled."""
    if len(jobs := list(jobs)) == 1:
        return [await jobs[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
