import pytest

from gpupoold.gateway.protocols import seam
from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.chunks import Choice, Delta, read_event
from gpupoold.gateway.protocols.encoded import encode

THINKING = Progress("", 2, {"reasoning": "Let me"})
ANSWERING = Progress("\n\nIt is", 6, {"reasoning": "Let me\n"})


@pytest.mark.parametrize(
    ("progress", "spelled", "rest"),
    [
        (Progress("The weather", 2), "The weathered", "ed"),
        (Progress(" abab", 3), "ababab", "ab"),
        (THINKING, "<think>\nLet me\n\n", "\n\n"),
        (ANSWERING, "Let me\n</think>\n\nIt is", ""),
        (ANSWERING, "It is", None),
        (Progress("A b" + "c" * 63, 3), "A<pad> b" + "c" * 63 + "!", "!"),
        (Progress("A b" + "c" * 64, 3), "A<pad> b" + "c" * 65, None),
        (Progress("Yes", 1), "another vocabulary", None),
    ],
)
def test_what_the_ids_spell_beyond_the_clients_text(progress, spelled, rest):
    assert seam.unsent(progress, spelled) == rest


@pytest.mark.parametrize(
    ("rest", "withheld", "can"),
    [
        ("", 0, True),
        ("\n\n", 0, True),
        ("ed", 4, True),
        ("ed", 0, False),
        ("\ufffd", 4, False),
        (" <", 4, False),
        ("</think>", 9, False),
        (" EN", 4, False),
    ],
)
def test_the_gateway_sends_only_plain_text_itself(rest, withheld, can):
    assert seam.can_cut("It" + rest, rest, withheld, ("E", "EN")) == can


@pytest.mark.parametrize(
    ("by_ids", "tokens", "ids", "same"),
    [
        pytest.param(True, 3, [1, 2, 3], True, id="the ids"),
        pytest.param(True, 2, [1, 2], False, id="ids that were ignored"),
        pytest.param(False, 3, None, True, id="as many tokens"),
        pytest.param(False, 5, None, False, id="a thought that was closed"),
        pytest.param(False, 3, [1, 9, 3], False, id="its mark in place of the opening one"),
    ],
)
def test_the_next_prompt_is_the_first_and_the_answer_so_far(by_ids, tokens, ids, same):
    progress = Progress("A", 1, prompt_tokens=2, prompt_ids=b"1,2", ids=b"3", by_ids=by_ids)
    event = read_event(encode({"usage": {"prompt_tokens": tokens}, "prompt_token_ids": ids}))
    assert seam.has_prompt(progress, event) == same


@pytest.mark.parametrize(
    ("progress", "spelled", "said", "text"),
    [
        pytest.param(THINKING, "see", {"reasoning": "see"}, "\n", id="more reasoning"),
        pytest.param(THINKING, "</think>So", {"content": "So"}, "", id="its end"),
        pytest.param(THINKING, "\ufffd</think>So", {"content": "So"}, "", id="in half a character"),
        pytest.param(THINKING, "see", {"content": "see"}, None, id="a thought as the answer"),
        pytest.param(THINKING, "<b>", {"content": "<b>"}, None, id="even one like a mark"),
        pytest.param(THINKING, "see<|end|>So", {"content": "So"}, None, id="a thought swallowed"),
        pytest.param(ANSWERING, " so", {"content": "so"}, "\n ", id="a space that was stripped"),
        pytest.param(ANSWERING, " so", {"reasoning": " so"}, None, id="the answer as a thought"),
        pytest.param(ANSWERING, " so", {"content": "System: so"}, None, id="the prompt sent back"),
        pytest.param(ANSWERING, "<|return|>", {}, "\n", id="the end"),
        pytest.param(ANSWERING, '{"a": 1}', {}, None, id="JSON that was taken for a call"),
        pytest.param(ANSWERING, "[TOOL_CALLS]", {}, "\n", id="the mark of a call"),
        pytest.param(ANSWERING, "END", {}, "\n", id="a stop string"),
        pytest.param(ANSWERING, " so<|return|>", {}, None, id="the answer swallowed"),
    ],
)
def test_the_first_words_must_be_what_their_tokens_spell(progress, spelled, said, text):
    first = Choice(delta=Delta(**said), finish_reason=None if said else "stop")
    assert seam.join(progress, "\n", spelled, first, ("END",)) == text
