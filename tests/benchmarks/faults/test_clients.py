"""How the fault run's clients judge a reply."""

import json

import pytest

from benchmarks.faults.clients import ending_of
from benchmarks.faults.history import Ending
from gpupoold.sandbox.engine_model import Prompt, compose

BODY = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 30, "stream": True}
TOKENS = [token.text for token in compose(Prompt.of_chat(BODY), BODY, 0, 30)]


def stream(tokens, done="data: [DONE]\n\n", **last):
    choices = [{"delta": {"content": token}, "finish_reason": None} for token in tokens]
    choices.append({"delta": {}, "finish_reason": "length", **last})
    return "".join(f"data: {json.dumps({'id': 1, 'choices': [c]})}\n\n" for c in choices) + done


@pytest.mark.parametrize(
    ("status", "retry_after", "reply", "ending"),
    [
        (200, False, stream(TOKENS), Ending.COMPLETE),
        (200, False, stream(TOKENS[:9], stop_reason="preempted"), Ending.CUT_SHORT),
        (200, False, stream(TOKENS[:9]), Ending.GARBLED),
        (200, False, stream(TOKENS[:9] + TOKENS), Ending.GARBLED),
        (200, False, stream(TOKENS, done=""), Ending.BROKEN),
        (503, True, "", Ending.REFUSED),
        (503, False, "", Ending.BROKEN),
    ],
    ids=["whole", "preempted", "short", "repeated", "no end", "503", "bare 503"],
)
def test_a_reply_is_held_against_an_uncut_run(status, retry_after, reply, ending):
    assert ending_of(BODY, status, retry_after, reply) is ending
