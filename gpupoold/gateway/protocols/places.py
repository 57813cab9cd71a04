"""Decides from which places in an answer another engine could go on, which we call clean.

An event with no text is no such place, since it may hold half a character. Nor is one that ends in
the start of a stop string, since the next engine would see only the rest, or in white space that a
chat template would trim.
"""

from gpupoold.gateway.protocols.answer import REASONING, Answer
from gpupoold.gateway.protocols.chunks import Choice
from gpupoold.gateway.protocols.request import InferenceRequest


class Places:
    def __init__(self, request: InferenceRequest) -> None:
        self.stop_starts = request.stop_starts
        self._request = request

    def is_clean(self, answer: Answer, choice: Choice) -> bool:
        """`choice` is the answer's latest."""
        if not (text := choice.content or choice.thought):
            return False
        if choice.field not in answer.texts and answer.held_texts[choice.field].isspace():
            return False  # it could not be found in what the ids spell
        if choice.content and self.is_trimmed(answer) and text[-1].isspace():
            return False
        if not self.minds_stops(answer):
            return True
        ending = answer.tail(self._request.longest_stop) if choice.content else text
        return not ending.endswith(self.stop_starts)

    def can_go_on(self, answer: Answer) -> bool:
        """From what the client has, as far as can be told without asking an engine."""
        request = self._request
        if not answer.begun:
            return request.prompts == 1 or bool(answer.prompt_ids)
        if not (answer.remembers and answer.clean):
            return False
        by_text = self._can_go_by_text(answer) and "content" in answer.texts
        return self._can_go_by_ids(answer) or by_text

    def should_go_on(self, answer: Answer) -> bool:
        """Whether a move is likely to work once the client has what is held.

        Most templates drop or rewrite a thought, so going by text seldom works after one.
        """
        has_reasoned = not answer.held_texts.keys().isdisjoint(REASONING)
        return self._can_go_by_ids(answer) or (self._can_go_by_text(answer) and not has_reasoned)

    def _can_go_by_ids(self, answer: Answer) -> bool:
        return self.goes_by_ids(answer) and bool(answer.prompt_ids)

    def _can_go_by_text(self, answer: Answer) -> bool:
        verifiable = answer.counted or not self._request.protocol.has_template
        whole = answer.has_ids or not answer.withheld
        return self._request.takes_text and verifiable and whole

    def goes_by_ids(self, answer: Answer) -> bool:
        return answer.has_ids and self._request.takes_ids

    def is_trimmed(self, answer: Answer) -> bool:
        return self._request.protocol.has_template and not self.goes_by_ids(answer)

    def minds_stops(self, answer: Answer) -> bool:
        """An engine that withholds text has done so already."""
        return bool(self.stop_starts and answer.remembers and not answer.withheld)
