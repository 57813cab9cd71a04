"""The simulated engine's model and flags. tests/contract compares its behaviour with vLLM's."""

import itertools

import pytest

from gpupoold.api.names import MODEL
from gpupoold.sandbox.engine_flags import engine_options
from gpupoold.sandbox.engine_model import Token, merged, predict, sample


def text_after(context, tokens=30):
    return "".join(itertools.islice(predict(context), tokens))


def test_text_goes_on_the_same_from_any_token_and_differently_from_anywhere_else():
    tokens = [*itertools.islice(predict("Once upon"), 60)]
    text = "".join(tokens)
    ends = set(itertools.accumulate(map(len, tokens), initial=0))
    for cut in range(len(text) - 30):
        assert text_after("Once upon" + text[:cut], 60).startswith(text[cut:]) == (cut in ends)
    assert not text_after("once upon").startswith(text[:20])


def test_text_that_could_begin_a_stop_string_is_withheld():
    pieces = [Token("content", text, (n,)) for n, text in enumerate((" one", " two", " three"))]
    tokens = list(sample(iter(pieces), 9, ["o th"]))
    assert [token.text for token in tokens] == [" ", "one ", "tw"]
    assert list(merged(iter(tokens), 3)) == [Token("content", " one tw", (0, 1, 2), "stop", "o th")]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--served-model-name", "$(NAME)", "$$(NAME)", "$(OTHER)"], ["a$", "$(NAME)", "$(OTHER)"]),
        (["--lora-modules", "x=/x", '{"name": "y", "path": "/y"}', "--port=1"], ["m", "x", "y"]),
        (["--shutdown-timeout=30s"], ["m"]),
    ],
)
def test_it_takes_its_names_from_the_command_line_as_a_kubelet_expands_it(args, expected):
    container = {"args": args, "env": [{"name": "NAME", "value": "a$$"}]}
    options = engine_options(container, {MODEL: "m"})
    assert [options["model"], *options["aliases"], *options["adapters"]] == expected
