"""Checks the place where one engine's text meets the next one's.

An engine's text can be behind its token ids: vLLM withholds what could begin a stop string, half a
character, and whatever its parsers have not made up their minds about. So the next engine is asked
what the ids spell, and that is compared with what the client has.
"""

import re

from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.chunks import Choice, Event
from gpupoold.gateway.protocols.encoded import is_truthy

HALF = "\ufffd"  # what half a character is decoded to
# vLLM's parser for gpt-oss starts by waiting for a header, and swallows all until the next one.
HARMONY = "<|channel|>"
HARMONY_PROMPT_END = b",200006,173781"  # the ids of "<|start|>assistant"
_TAIL = 64  # characters
# Every special token has one of these, and so has whatever opens or closes reasoning or a call.
_MARK = re.compile(r"[<>\[{◁]")
# Parsers for Llama take JSON or a list for a call if it comes first, as it would after a move.
_BARE_CALL = re.compile(r"\{|\[(?![A-Z_]+\])")


def unsent(progress: Progress, spelled: str) -> str | None:
    """What `spelled` has after the client's text, or None if it does not have that text."""
    thought, at = next(iter(progress.reasoning.values()), ""), 0
    for text in (thought.strip() if progress.text else thought.lstrip(), progress.text.lstrip()):
        if (found := spelled.find(text, at)) >= 0:
            at = found + len(text)
        elif 0 <= (found := spelled.find(text[-_TAIL:], at)) == spelled.rfind(text[-_TAIL:]):
            at = found + _TAIL  # the text lacks a special token, say
        else:
            return None
    return spelled[at:]


def can_cut(spelled: str, rest: str, withheld: int, stop_starts: tuple[str, ...]) -> bool:
    """Whether the gateway may send `rest` itself, and have an engine go on after it.

    After half a character vLLM would send the whole prompt, and it would miss half a stop string.
    """
    if spelled.endswith((HALF, *stop_starts)):
        return False
    return len(rest.strip()) <= withheld and not _MARK.search(rest)


def has_prompt(progress: Progress, event: Event) -> bool:
    """Whether the engine's prompt is the first one's, followed by the answer so far and no more.

    A chat template may have closed a thought, dropped it, or begun a new turn.
    """
    if progress.by_ids:
        return event.prompt_ids == b"".join(progress.all_ids[1:-1])
    if progress.prompt_tokens is None or not event.counts:
        return False
    both = progress.prompt_ids and event.prompt_ids
    if both and not event.prompt_ids.startswith(progress.prompt_ids + b","):
        return False
    return event.counts.prompt_tokens == progress.prompt_tokens + progress.tokens


def says_something(choice: Choice) -> bool:
    said = choice.content or choice.thought or choice.finish_reason
    return bool(said or is_truthy(choice.delta.tool_calls))


def join(
    progress: Progress, rest: str, spelled: str, first: Choice, stops: tuple[str, ...]
) -> str | None:
    """The text that belongs before the `first` that an engine says, or None if that does not fit.

    `spelled` is what its tokens spell up to there. Its parsers start afresh, so they may take an
    answer for reasoning, reasoning for an answer, or either for a header that nobody is to see.
    """
    if first.thought and not progress.is_reasoning:
        return None
    text = first.thought if progress.is_reasoning else first.content
    if text:
        space = len(spelled) - len(spelled.lstrip())  # which some parsers strip from their start
        starts = (at for at in range(space + 1) if spelled.startswith(text, at))
        return None if (at := next(starts, None)) is None else rest + spelled[:at]
    # A limit on tokens can end a thought, or the answer, in half a character.
    spelled, content = spelled.replace(HALF, "").lstrip(), first.content.strip()
    if content and spelled.startswith(content):  # nothing closed the reasoning
        return None
    if progress.text.strip() and _BARE_CALL.match(spelled):
        return None
    starts_stop = spelled.startswith(tuple(stop.lstrip() for stop in stops))
    if not spelled or _MARK.match(spelled) or (first.finish_reason and starts_stop):
        # White space at the end of a thought is what a parser was keeping in order to drop it.
        return rest.rstrip() if progress.is_reasoning and not progress.withheld else rest
    return None
