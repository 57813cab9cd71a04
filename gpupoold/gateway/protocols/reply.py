"""One streamed response of an engine. After a move, each unfinished choice has its own."""

from typing import Any

import attrs
import msgspec

from gpupoold.api import Json
from gpupoold.gateway.protocols import fast_path
from gpupoold.gateway.protocols.answer import REASONING, Answer
from gpupoold.gateway.protocols.chunks import Choice, Event, Fields, Usage
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.fast_path import FastPath
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.rewrite import usage_of

_MAX_LESSONS = 6  # patterns that it may have compiled


@attrs.define
class Reply:
    request: InferenceRequest
    only: Answer | None = None  # the choice that it continues
    tokens: int = 0  # which that had before
    reasoning_tokens: int | None = None
    done: bool = False
    usage: Usage | None = None  # its final one
    last: Fields = attrs.field(factory=dict)  # the event that held it
    last_size: int = 0
    closes: bool = False  # that event held only the usage
    _reasons: bool = False  # it has sent reasoning
    _fast_paths: dict[tuple[str, bool], FastPath] = attrs.field(factory=dict)
    _lessons: int = 0

    def record(self, answer: Answer, choice: Choice, event: Event) -> bool:
        """Adds the choice to what the answer holds, and returns whether it had a token."""
        text, thought, other = choice.content, choice.thought, choice.delta.has_more_than_text
        ids = choice.token_ids or ()
        if has_token := bool(text or thought or other or ids):
            answer.has_ids &= bool(ids)
            answer.written += len(ids) or 1
        self._reasons |= bool(thought)
        self.count(answer, event)
        if other or (text and self.request.constrained) or (thought and answer.is_answering):
            answer.blocked = True
        if answer.remembers and not answer.blocked:
            answer.held_ids += b"".join(b"%d," % each for each in ids)
            if thought:
                answer.held_texts.pop("content", None)  # white space
                for field in REASONING:
                    if getattr(choice.delta, field):
                        answer.write(field, thought)
            if text:
                answer.write("content", text)
        return has_token

    def count(self, answer: Answer, event: Event) -> None:
        """Takes the engine's own counts, if the event has them."""
        if not (counts := event.counts):
            return
        if answer.prompt_tokens is None:
            answer.prompt_tokens = max(0, counts.prompt_tokens - self.tokens)
            answer.counted = not self.tokens
        if counts is event.usage:  # of those that count as they go, only vLLM does it there
            answer.withheld = self.request.withheld
        if counts.completion_tokens is not None:
            answer.written = self.tokens + counts.completion_tokens
        details = counts.completion_tokens_details
        if details and details.reasoning_tokens is not None:
            # A parser that starts in the answer may count that as reasoning.
            own = details.reasoning_tokens if self._reasons or not self.tokens else 0
            answer.written_reasoning = (self.reasoning_tokens or 0) + own

    def changes(self, answer: Answer, event: Event, identity: Json) -> dict[str, Any]:
        """The fields that the client gets in another way, or with None not at all."""
        changed = dict(identity) if self.only else {}
        if not self.request.wants_running_usage:
            changed["usage"] = None
        elif event.usage and self.only:
            counts = answer.prompt_tokens or 0, answer.written, answer.written_reasoning
            changed["usage"] = msgspec.Raw(encode(usage_of(*counts)))
        if not (self.request.wants_timings or answer.ended):
            changed["timings"] = None
        return changed

    def fast_path_for(
        self, event: Event, changed: dict[str, Any], sent: bytes, no_space: bool
    ) -> FastPath | None:
        """One that makes of this event exactly what was `sent`."""
        known = self._fast_paths.get(key := (event.choices[0].field, no_space))
        if not (known and (match := known.pattern.fullmatch(event.data))):
            if self._lessons >= _MAX_LESSONS:
                return None
            self._lessons += 1
            hides_ids = not self.request.wants_ids
            known = fast_path.learn(event.data, changed, hides_ids=hides_ids, no_space=no_space)
            if not (known and (match := known.pattern.fullmatch(event.data))):
                return None
        if known.frame % match.groups() != sent:
            return None
        self._fast_paths[key] = known
        return known
