"""Joins the streams of one engine after another into the single stream that the client sees.

An event is passed on only if another engine could continue from the text up to it, which we call
clean. Text that ends in white space is not, since chat templates trim it. Nor is text that ends in
the start of a stop string, since the next engine would see only the rest. Such events are held
until the next one, and a move drops them, so that the next engine writes them again.
"""

import re
from collections import deque
from typing import Any

import msgspec

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError, UpstreamError
from gpupoold.gateway.protocols.chunks import (
    DONE,
    PREEMPTED,
    Choice,
    Event,
    Fields,
    Usage,
    read_event,
)
from gpupoold.gateway.protocols.encoded import encode, is_truthy
from gpupoold.gateway.protocols.fast_path import FastPath
from gpupoold.gateway.protocols.request import InferenceRequest, Progress
from gpupoold.gateway.protocols.sse import MAX_EVENT

MAX_HELD = 32  # events; more than this go out, and the stream cannot move until a clean place
MAX_TEXT = 1 << 20  # characters; a longer answer is no longer remembered, and cannot move

_IDENTITY = ("id", "object", "created", "model")
_MAX_IDENTITY = 512  # bytes of each, since we repeat them in events of our own
_MAX_BURST = 32  # events taken straight from a socket at once, which no pacer sees
_MAX_ENDINGS = 1024  # `n` is the client's number, which a lenient engine may not have bounded
_ENTRY = 150  # bytes that a small item of a dict or set takes
_THINKS = re.compile(rb"\s*+<think>")


class _Segment:
    """What one engine has produced."""

    def __init__(self, carried: Progress | None, withheld: int) -> None:
        self.carried = bool(carried)  # it was asked to continue an answer
        self.offset = carried.tokens if carried else 0
        self.counts: dict[int, int] = {}  # tokens, by choice
        self.usage = Usage()  # the engine's final one
        self.last: Fields = {}  # the event that held it
        self.last_size = 0
        self.closes = False  # that event held only the usage
        self.held: list[bytes] = []
        self.held_text = ""
        self.fast_path: FastPath | None = None
        self.withheld = withheld
        # While vLLM withholds text, we keep the length and the token count of the latest events.
        self.steps: deque[tuple[int, int]] = deque(maxlen=withheld + MAX_HELD + 2)

    def unsent_tokens(self, counted: int) -> int:
        """How many of the engine's first `counted` tokens were still withheld, in whole or part."""
        sent = 0
        for size, count in reversed(self.steps):
            if count <= counted:
                if sent >= self.withheld:
                    return counted - count
                sent += size
        # Its first tokens came with no text, so they are taken to be of one length.
        return counted - counted * sent // (sent + self.withheld) if sent else 0


class ResumableStream:
    """`feed` it an engine's events, and `take` the bytes for the client."""

    def __init__(self, request: InferenceRequest) -> None:
        self.begun = False  # the client has been given something
        self.has_token = False  # the present engine has produced a token
        self.done = False  # it has sent [DONE], after a complete answer
        self.request = request
        self._segment = _Segment(None, request.withheld)
        self._identity: dict[str, Any] = {}
        self._out: list[bytes] = []
        self._finished: set[int] = set()
        self._prompt_tokens: int | None = None
        self._details = msgspec.Raw()  # from the first engine, which did all of the reasoning
        # The rest describes what the client has, and is kept only while the answer is plain.
        self._plain = request.continuable
        self._stays = False
        self._clean = False
        self._text = bytearray()  # a string for each token would take ten times the memory
        self._reasoning: dict[str, bytearray] = {}
        self._length = 0
        self._tokens = 0
        self._tail = ""
        self._longest_stop = max(map(len, request.stops), default=0)
        self._stop_starts = tuple({s[:end] for s in request.stops for end in range(1, len(s))})

    @property
    def complete(self) -> bool:
        """Whether the client has the whole answer, whatever becomes of the engine now."""
        return self.done or len(self._finished) >= self.request.choices or self._at_limit

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        segment = self._segment
        buffers = self._text, self._details, *self._reasoning.values(), *self._out, *segment.held
        entries = 2 * len(segment.counts) + len(self._stop_starts)
        kept = segment.last_size + 4 * len(segment.held_text)
        return sum(map(len, buffers)) + _ENTRY * entries + kept

    @property
    def cost_of_closing(self) -> int:
        """As the pacer counts."""
        endings = max(min(self.request.choices, _MAX_ENDINGS), len(self._segment.counts))
        return 3 * endings

    def forget(self) -> None:
        """Drops what is kept only for a continuation. The stream goes on, but cannot move."""
        self._plain = False
        self._text.clear()
        self._reasoning.clear()
        self._stop_starts = ()

    @property
    def _at_limit(self) -> bool:
        return self._plain and self._tokens >= (self.request.max_tokens or float("inf"))

    @property
    def movable(self) -> bool:
        if not self.begun:
            return True
        if not (self._plain and self._clean) or self.complete:
            return False
        # With no reasoning parser the thinking is in the text, and a template would close it.
        return not _THINKS.match(self._text) or self._text.find(b"</think>", 0, -1) >= 0

    def progress(self) -> Progress | None:
        if not self.begun:
            return None
        reasoning = {field: text.decode() for field, text in self._reasoning.items()}
        unsent = self._segment.unsent_tokens(self._tokens - self._segment.offset)
        return Progress(self._text.decode(), self._tokens - unsent, reasoning)

    def switch_upstream(self, *, stays: bool = False) -> None:
        """Call this before the first event of an engine that was sent `progress()`.

        A stream that `stays` cannot move once the client has anything of that engine's.
        """
        self._stays = stays
        progress = self.progress()
        self._segment = _Segment(progress, self.request.withheld)
        self.has_token = False
        if progress:
            self._tokens = progress.tokens
        else:
            self._identity = {}

    def resumes_answer(self, data: bytes, event: Event | None = None) -> bool:
        """Whether a continuation's event shows that it goes on with the answer.

        Some templates drop the reasoning, and the engine then takes the answer for more of it.
        """
        if data == DONE:
            return True
        for choice in (event or read_event(data)).choices:
            delta = choice.delta
            if delta.reasoning or delta.reasoning_content:
                raise RequestError(400, "reasoning_restarted", "The engine began to reason again.")
            if delta.content or is_truthy(delta.tool_calls) or choice.finish_reason:
                return True
        return False

    def feed(self, data: bytes, event: Event | None = None) -> None:
        """`event` is what the protocol reads from `data`, if that has been done already."""
        if self.done or self._feed_text(data):
            return
        if data != DONE:
            self._feed_decoded(data, event or read_event(data))
        elif self._finished and self._finished.issuperset(self._segment.counts):
            self.done = True
        else:
            raise UpstreamError("the stream ended before its answer")

    def offer(self, data: bytes) -> bool:
        """Feeds an event only if it is just more text, which can neither fail nor end anything."""
        return len(self._out) < _MAX_BURST and self._feed_text(data)

    def _feed_text(self, data: bytes) -> bool:
        segment = self._segment
        if self._finished or not (segment.fast_path and (read := segment.fast_path.read(data))):
            return False
        text, count, frame = read
        if count is not None and self._prompt_tokens is None:  # only the general path reads those
            return False
        segment.counts[0] = segment.counts[0] + 1 if count is None else count
        if segment.withheld and self._plain and count is not None:
            segment.steps.append((len(text), count))
        segment.held.append(frame)
        segment.held_text += text
        if (clean := self._ends_clean()) or len(segment.held) > MAX_HELD or not self._plain:
            self._release(clean)
        return True

    def _feed_decoded(self, data: bytes, event: Event) -> None:
        segment, usage = self._segment, event.usage
        if usage and self._prompt_tokens is None:
            self._prompt_tokens = max(0, usage.prompt_tokens - segment.offset)
        if usage and not segment.carried:
            self._details = usage.completion_tokens_details.copy()
        if event.choices:
            release = False
            for choice in event.choices:
                release |= self._record(choice, usage)
            self._hold(data, event)
            if release or len(segment.held) > MAX_HELD or sum(map(len, segment.held)) > MAX_EVENT:
                self._release(self._ends_clean())
        if usage and (not event.choices or (self._finished and self.request.choices == 1)):
            segment.usage, segment.last, segment.closes = usage, event.fields, not event.choices
            segment.last_size = len(data) + _ENTRY * len(event.fields)

    @property
    def has_output(self) -> bool:
        return bool(self._out)

    def take(self) -> bytes:
        out = b"".join(self._out)
        self._out.clear()
        return out

    def close(self) -> None:
        """Ends the client's stream, cleanly even if the answer is not complete."""
        at_limit, complete = self._at_limit, self.complete
        self._release(clean=False)
        if at_limit or not complete:
            text = self.request.protocol.empty_choice
            ending = {"finish_reason": "length", "stop_reason": None if at_limit else PREEMPTED}
            for index in self._unfinished():
                choice = {"index": index, **text, "logprobs": None, **ending}
                self._out.append(_frame(encode({**self._identity, "choices": [choice]})))
        if self.request.wants_usage:
            segment = self._segment
            head = (segment.last if segment.closes and not segment.carried else {}) | self._identity
            self._out.append(_frame(encode({**head, "choices": [], "usage": self._usage()})))
        self._out.append(_frame(DONE))

    def tokens(self) -> tuple[int, int]:
        """The prompt's and the completion's tokens, as if one engine had written it all."""
        segment, final = self._segment, self._segment.usage
        own = final.completion_tokens
        own = sum(segment.counts.values()) if own is None else own
        if segment.carried:
            return self._prompt_tokens or 0, segment.offset + own
        return final.prompt_tokens or self._prompt_tokens or 0, own

    def _usage(self) -> Json | msgspec.Raw:
        if self._segment.last and not self._segment.carried:
            return self._segment.last["usage"]  # with all its details
        prompt, completion = self.tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            **({"completion_tokens_details": self._details} if self._details else {}),
        }

    def _unfinished(self) -> list[int]:
        expected = range(min(self.request.choices, _MAX_ENDINGS))
        return sorted({*expected, *self._segment.counts} - self._finished)

    def _record(self, choice: Choice, usage: Usage | None) -> bool:
        """Returns whether the events up to this one should go to the client now."""
        segment, delta = self._segment, choice.delta
        text = delta.content or choice.text
        thought = delta.reasoning or delta.reasoning_content
        other = delta.has_more_than_text
        count = segment.counts.get(choice.index, 0)
        if text or thought or other:
            self.has_token = True
            count += 1
        if usage and usage.completion_tokens is not None:
            count = usage.completion_tokens
        segment.counts[choice.index] = count
        if choice.finish_reason:
            self._finished.add(choice.index)
        if other or choice.index or (thought and self._text and self._clean):
            self.forget()
        if not self._plain:
            return self.has_token or bool(choice.finish_reason)
        if segment.withheld and usage and (text or thought):
            segment.steps.append((len(text or "") + len(thought or ""), count))
        if thought:
            self._length += len(thought)
            for field in ("reasoning", "reasoning_content"):
                if getattr(delta, field):
                    self._reasoning.setdefault(field, bytearray()).extend(thought.encode())
        if text:
            segment.held_text += text
        return bool(thought or choice.finish_reason or (text and self._ends_clean()))

    def _ends_clean(self) -> bool:
        text = self._segment.held_text
        if not text or text[-1].isspace():
            return False
        return not (self._stop_starts and (self._tail + text).endswith(self._stop_starts))

    def _hold(self, data: bytes, event: Event) -> None:
        segment, usage = self._segment, event.usage
        if usage or segment.carried or not self._identity:
            fields: dict[str, Any] = dict(event.fields)
            if not self._identity:
                present = {key: fields[key] for key in _IDENTITY if key in fields}
                self._identity = {k: v.copy() for k, v in present.items() if len(v) < _MAX_IDENTITY}
            if not self.request.wants_running_usage:
                fields.pop("usage", None)
            elif usage and segment.carried:
                fields["usage"] = self._usage()
            if segment.carried:
                fields.update(self._identity)
                if event.choices_without_role:
                    if not (self.has_token or event.choices[0].finish_reason):
                        return
                    fields["choices"] = event.choices_without_role
            if not (segment.fast_path or self.request.wants_running_usage):
                segment.fast_path = FastPath.from_event(data, fields)
            data = encode(fields)
        segment.held.append(_frame(data))

    def _release(self, clean: bool) -> None:
        segment = self._segment
        self.begun = True
        self._out += segment.held
        segment.held.clear()
        text, segment.held_text = segment.held_text, ""
        if self._stays and self._plain:
            self.forget()
        if not self._plain:
            return
        self._clean = clean
        self._tokens = segment.counts.get(0, 0) + segment.offset
        if text:
            self._text += text.encode()
            self._length += len(text)
            if self._stop_starts:
                self._tail = (self._tail + text)[-self._longest_stop :]
        if self._length > MAX_TEXT:
            self.forget()


def _frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % data.replace(b"\n", b" ")
