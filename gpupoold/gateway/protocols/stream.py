"""Joins the streams of one engine after another into the single stream that the client sees.

An event is passed on only if another engine could continue from it. Any other is held until the
next one, and a move drops it, so that the next engine writes it again. A stream that `holds_back`
does the same with all that no engine could continue.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.answer import Answer, Progress
from gpupoold.gateway.protocols.base import ApiProtocol
from gpupoold.gateway.protocols.chunks import DONE, PREEMPTED, Choice, Event, read_event
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.places import Places
from gpupoold.gateway.protocols.reply import Reply
from gpupoold.gateway.protocols.request import MAX_CONTINUED_CHOICES, InferenceRequest
from gpupoold.gateway.protocols.rewrite import frame, own_event, rewrite, usage_of
from gpupoold.gateway.protocols.seam import HARMONY_PROMPT_END

MAX_HELD = 32  # events; more than this go out, and the stream cannot move until a clean place
MAX_HELD_BACK = 8 << 20  # bytes of one choice's events, or about 25,000 tokens
KEEP_ALIVE = b": keep-alive\n\n"

_IDENTITY = ("id", "object", "created", "model")
_MAX_IDENTITY = 512  # bytes of each, since we repeat them in events of our own
_MAX_ENDINGS = 1024  # `n` is the client's number, which a lenient engine may not have bounded
_MAX_RUN = 8 << 10  # bytes that the fast path gathers before a tick takes them over
_ENTRY = 150  # bytes that a small item of a dict or set takes
_ANSWER = 700
_NEVER = re.compile(rb"(?!)").fullmatch


class ResumableStream:
    """`feed` it an engine's events, and `take` the bytes for the client."""

    def __init__(self, request: InferenceRequest) -> None:
        self.begun = False  # the client has been given an event
        self.has_token = False  # the present engine has produced a token
        self.request = request
        self._replies = [Reply(request)]
        self._answers: dict[int, Answer] = {}
        self._ended = 0  # of those
        self._identity: dict[str, Any] = {}
        self._out: list[bytes] = []
        self._remembers = request.continuable
        self._holds_back = False
        self._places = Places(request)
        # The fast path: what it accepts, and what it has passed on since `_settle`.
        self._match, self._frame, self._field = _NEVER, b"", ""
        self._text, self._ids, self._last = bytearray(), bytearray(), b""

    @property
    def done(self) -> bool:
        """Whether the engine has sent [DONE], after a complete answer."""
        return all(reply.done for reply in self._replies)

    def is_done(self, reply: int) -> bool:
        return self._replies[reply].done

    @property
    def complete(self) -> bool:
        """Whether the client has the whole answer, whatever becomes of the engine now."""
        self._settle()
        answers = self._answers.values()
        over = len(answers) >= self.request.choices and all(map(self._is_over, answers))
        return self.done or over

    def _is_over(self, answer: Answer) -> bool:
        limit = self.request.max_tokens
        return answer.finished or bool(answer.remembers and limit and answer.tokens >= limit)

    @property
    def holding(self) -> bool:
        return self._holds_back and any(answer.held for answer in self._answers.values())

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        size = len(self._text) + len(self._ids) + sum(map(len, self._out))
        size += _ANSWER * len(self._answers) + _ENTRY * len(self._places.stop_starts)
        size += sum(reply.last_size for reply in self._replies)
        if len(answers := self._answers.values()) <= MAX_CONTINUED_CHOICES:  # or none holds any
            size += sum(answer.size for answer in answers)
            size += sum({id(a.prompt_ids): len(a.prompt_ids) for a in answers}.values())
        return size

    @property
    def cost_of_closing(self) -> int:
        """As the pacer counts."""
        return 3 * max(min(self.request.choices, _MAX_ENDINGS), len(self._answers))

    @property
    def has_long_run(self) -> bool:
        """Whether `relay` has gathered enough to need a tick."""
        return len(self._text) + len(self._ids) > _MAX_RUN

    def tick(self) -> None:
        if self.has_long_run:
            self._settle()

    def keep_alive(self) -> None:
        if not self._out:
            self._out.append(KEEP_ALIVE)

    def forget(self) -> None:
        """Drops or lets go all that is kept for a move. The stream goes on, but cannot move."""
        self._settle()
        self._remembers = self._holds_back = False
        self._places.stop_starts = ()
        for answer in self._answers.values():
            answer.forget()
            answer.prompt_ids = b""
            if answer.held and self.has_token:
                self._release(answer)

    @property
    def movable(self) -> bool:
        if not self.begun:
            return True
        if not self._remembers or self.complete:
            return False
        return all(map(self._places.can_go_on, self._unfinished()))

    def _unfinished(self) -> list[Answer]:
        expected = range(min(self.request.choices, _MAX_ENDINGS))
        answers = (self._answers.get(i) or Answer(i, False) for i in {*expected, *self._answers})
        return sorted((a for a in answers if not self._is_over(a)), key=lambda a: a.index)

    def progress(self) -> list[Progress]:
        """Of each choice that is unfinished, or of none if the request can start again."""
        self._settle()
        return [answer.progress() for answer in self._unfinished()] if self.begun else []

    def switch_upstream(
        self,
        seams: Sequence[tuple[Progress, str]] = (),
        *,
        stays: bool = False,
        holds_back: bool = False,
    ) -> None:
        """Call this before an engine's first event, with what each of its replies goes on from
        and the text that the client lacks of that. A stream that `stays` cannot be continued.
        """
        self._settle()
        self._match, self.has_token = _NEVER, False
        self._holds_back = holds_back and self.request.choices <= MAX_CONTINUED_CHOICES
        if not seams:
            self._replies = [Reply(self.request)]
            self._answers, self._identity, self._ended = {}, {}, 0
            self._remembers = self.request.continuable and not stays
            self._places = Places(self.request)
            return
        self._replies = []
        for progress, text in seams:
            answer = self._answer(progress.index)
            answer.resume(progress)
            self._replies.append(
                Reply(self.request, answer, answer.tokens, answer.reasoning_tokens)
            )
            if text:
                fields = list(progress.reasoning) if progress.is_reasoning else ["content"]
                said = self.request.protocol.choice_saying(dict.fromkeys(fields, text))
                answer.hold(own_event(self._identity, answer.index, said, finish_reason=None))
                for field in fields:
                    answer.write(field, text)
                self._release(answer, clean=True)

    def relay(self, data: bytes) -> bytes | None:
        """The client's frame if the event is just more text, or None if it needs `feed`."""
        if (match := self._match(data)) is None:
            return None
        self._text += match["text"]
        self._ids += match["ids"]
        self._last = data
        return self._frame % match.groups()

    def feed(self, data: bytes, event: Event | None = None, number: int = 0) -> None:
        """`event` is what `data` reads as, if that is known. It belongs to the reply `number`."""
        if not event and (relayed := self.relay(data)):
            self._out.append(relayed)
            return
        if (reply := self._replies[number]).done:
            return
        self._settle()
        self._match = _NEVER
        if data != DONE:
            self._feed_decoded(reply, event or read_event(data))
        elif reply.only.ended if reply.only else 0 < self._ended == len(self._answers):
            reply.done = True
        else:
            raise UpstreamError("the stream ended before its answer")

    @property
    def has_output(self) -> bool:
        return bool(self._out)

    def take(self, events: int | None = None) -> bytes:
        out = b"".join(self._out[:events])
        del self._out[:events]
        return out

    def close(self) -> None:
        """Ends the client's stream, cleanly even if the answer is not complete."""
        self._settle()
        complete, said = self.complete, self.request.protocol.choice_saying({})
        at_limit = [a for a in self._answers.values() if self._is_over(a) and not a.finished]
        cut = [] if complete else self._unfinished()
        for answer in self._answers.values():
            if answer.held and (answer.ended or not self._holds_back):
                self._release(answer)
        for answers, reason in ((at_limit, None), (cut, PREEMPTED)):
            ending = {"finish_reason": "length", "stop_reason": reason}
            endings = (own_event(self._identity, a.index, said, **ending) for a in answers)
            self._out += (each for a, each in zip(answers, endings, strict=True) if not a.finished)
        if self.request.wants_usage:
            reply = self._replies[0]
            head = (reply.last if reply.closes and not reply.only else {}) | self._identity
            self._out.append(frame(encode({**head, "choices": [], "usage": self._usage()})))
        self._out.append(frame(DONE))

    def fail(self, error: RequestError) -> None:
        """Ends a stream that has had no event yet, as vLLM reports an error in one."""
        self._out += frame(encode(ApiProtocol.error_body(error))), frame(DONE)

    def tokens(self) -> tuple[int, int]:
        """The prompt's and the completion's tokens, as if one engine had written it all."""
        self._settle()
        answers, reply = self._answers.values(), self._replies[0]
        each = self.request.choices_per_prompt
        prompts = {a.index // each: a.prompt_tokens for a in answers if a.prompt_tokens}
        counts = sum(prompts.values()), sum(answer.written for answer in answers)
        if reply.only or not (final := reply.usage):
            return counts
        own = counts[1] if final.completion_tokens is None else final.completion_tokens
        return final.prompt_tokens or counts[0], own

    def _usage(self) -> Json | msgspec.Raw:
        if (reply := self._replies[0]).last and not reply.only:
            return reply.last["usage"]  # with all its details
        known = [a.written_reasoning for a in self._answers.values()]
        reasoning = [count for count in known if count is not None]
        return usage_of(*self.tokens(), sum(reasoning) if reasoning else None)

    def _answer(self, index: int) -> Answer:
        if not (answer := self._answers.get(index)):
            if index >= self.request.choices and (self._remembers or self._holds_back):
                self.forget()
            answer = self._answers[index] = Answer(index, self._remembers)
        return answer

    def _settle(self) -> None:
        """Does for the events that `relay` has passed on what `feed` would have done."""
        if not self._last:
            return
        reply = self._replies[0]
        answer = reply.only or self._answers[0]
        answer.write(self._field, text := msgspec.json.decode(b'"' + self._text + b'"', type=str))
        if self._field == "reasoning" and "reasoning_content" in answer.texts:
            answer.write("reasoning_content", text)
        if self._ids.endswith(b"]"):
            answer.held_ids = bytes(self._ids).replace(b"]", b",")
        answer.written += answer.held_ids.count(b",") or len(self._ids)
        last, self._last = self._last, b""
        self._text.clear()
        self._ids.clear()
        try:
            reply.count(answer, read_event(last))
        except UpstreamError:  # a count is out of range
            answer.blocked = True
        answer.release(clean=True)

    def _feed_decoded(self, reply: Reply, event: Event) -> None:
        choices = event.choices
        if reply.only and (len(choices) > 1 or (choices and choices[0].index)):
            raise UpstreamError("a choice that was not asked for")
        if len(choices) > 1:  # they could not be held apart
            self.forget()
        if not self._identity and choices:
            present = {key: event.fields[key] for key in _IDENTITY if key in event.fields}
            self._identity = {k: v.copy() for k, v in present.items() if len(v) < _MAX_IDENTITY}
        answers = [reply.only or self._answer(choice.index) for choice in choices]
        for answer, choice in zip(answers, choices, strict=True):
            self._record(reply, answer, choice, event)
        alone = reply.only or (self._answers.get(0) if self.request.choices == 1 else None)
        if event.usage and (not choices or (alone and alone.ended)):
            reply.usage, reply.last, reply.closes = event.usage, event.fields, not choices
            reply.last_size = len(event.data) + _ENTRY * len(event.fields)
            if alone:
                reply.count(alone, event)
        if not answers:
            return
        answer, changed = answers[0], reply.changes(answers[0], event, self._identity)
        sent = rewrite(event, changed, self.request, answer if reply.only else None)
        if sent:
            answer.hold(sent)
        for each in answers:
            self._release_if_due(each, choices[0])
        if sent and not answer.held and self.request.choices == 1 == len(self._answers):
            self._speed_up(reply, answer, event, changed, sent)

    def _record(self, reply: Reply, answer: Answer, choice: Choice, event: Event) -> None:
        if event.prompt_ids.endswith(HARMONY_PROMPT_END) and self.request.protocol.has_template:
            self._remembers = False
            answer.forget()
        if event.prompt_ids and answer.remembers and not answer.begun:
            known = (each.prompt_ids for each in self._answers.values())  # choices share them
            answer.prompt_ids = next(filter(event.prompt_ids.__eq__, known), event.prompt_ids)
        self.has_token |= reply.record(answer, choice, event)
        if choice.finish_reason and not answer.ended:
            answer.ended = True
            self._ended += 1

    def _release_if_due(self, answer: Answer, choice: Choice) -> None:
        if answer.held_size > MAX_HELD_BACK:
            self.forget()
        if self._holds_back and not self._remembers:  # so one choice cannot start again alone
            if self._ended >= self.request.choices:
                for each in self._answers.values():
                    self._release(each)
        elif answer.ended:
            self._release(answer)
        elif answer.blocked or not answer.remembers:
            kept = self._holds_back and answer.remembers
            if not kept and (self.has_token or len(self._answers) > MAX_CONTINUED_CHOICES):
                self._release(answer)
        elif self._places.is_clean(answer, choice):
            if not self._holds_back or self._places.should_go_on(answer):
                self._release(answer, clean=True)
        elif len(answer.held) > MAX_HELD and not self._holds_back:
            self._release(answer)

    def _release(self, answer: Answer, clean: bool = False) -> None:
        self.begun = True
        self._out += answer.release(clean)

    def _speed_up(
        self, reply: Reply, answer: Answer, event: Event, changed: dict[str, Any], sent: bytes
    ) -> None:
        """Lets `relay` take the events that differ from this one only in their values."""
        choice = event.choices[0]
        if bool(choice.content) == bool(choice.thought) or answer.ended or choice.index:
            return
        if self._places.minds_stops(answer) or (answer.remembers and not answer.clean):
            return
        if event.prompt_ids or choice.delta.has_more_than_text or changed.get("usage"):
            return
        no_space = answer.remembers and bool(choice.content) and self._places.is_trimmed(answer)
        if path := reply.fast_path_for(event, changed, sent, no_space):
            self._match, self._frame, self._field = path.pattern.fullmatch, path.frame, choice.field
