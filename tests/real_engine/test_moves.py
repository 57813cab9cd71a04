"""Moves on real vLLM with its parsers, its grammars and the chat templates of other models."""

import re

import pytest

from tests.contract.pod import kept_running
from tests.contract.test_replies import RUNNING, masked
from tests.gateway.rig import CHAT, MODEL, Leashed
from tests.gateway.tap import Engine, ignore_ids
from tests.real_engine.thinker import download, thinker
from tests.real_engine.vllm_install import VENV

pytestmark = pytest.mark.timeout(1800)

HOLD_BACK = {"models": {MODEL: {"holdBack": True}}}
TEXT = {"type": "object", "properties": {"mood": {"enum": ["calm", "dark"]}}, "required": ["mood"]}
TEXT["additionalProperties"] = False
CALL = {
    "tools": [{"type": "function", "function": {"name": "note", "parameters": TEXT}}],
    "tool_choice": {"type": "function", "function": {"name": "note"}},
}
TWO = {"n": 2, "temperature": 0.5, "top_p": 0.001}  # vLLM refuses two at a temperature of 0
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": TEXT}}}


def template(name):
    if name == "SmolLM3":  # which drops a message's reasoning
        return download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja").read_text()
    if name == "SmolLM2":
        return None
    # MiniCPM's puts <think> in the prompt, and closes a thought as Qwen3's does.
    file = {"MiniCPM": "minicpmv45", "ChatML": "chatml"}[name]
    return next(VENV.glob(f"lib/*/site-packages/vllm/**/template_{file}.jinja")).read_text()


def chat(name="MiniCPM", thinks=True, budget=None, **fields):
    own = {"chat_template": template(name), "chat_template_kwargs": {"enable_thinking": thinks}}
    own |= {"thinking_token_budget": budget} if budget else {}
    greedy = {"temperature": 0, "max_tokens": 16, "stream_options": {"include_usage": True}}
    # SmolLM2 has never seen a thought, and would take one for the end of its turn.
    greedy["logit_bias"] = {"0": -100, "1": -100}
    own["min_tokens"] = 8 if fields.keys() & {"tools", "response_format"} else 14
    if name == "SmolLM3":  # or its own would be long, and have today's date
        fields["messages"] = [{"role": "system", "content": "/system_override"}, *CHAT["messages"]]
    return CHAT | greedy | {"extra_body": own} | fields


@pytest.fixture(scope="class")
def engine(request):
    with kept_running(thinker(request.cls.PARSES)) as pod:
        yield Engine(f"http://{pod.ip}:{pod.port}")


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A tap answers only when the engine has finished."""
    monkeypatch.setattr("gpupoold.gateway.proxy.overlap._OVERLAP", 600)


async def is_whole_wherever_it_dies(engine, request, places, settings=None):
    expected = await engine.uncut(request)
    for after in places:
        reading, second = await engine.killed(request, after, settings)
        if request.get("stop"):  # vLLM counts the reasoning that it withholds later
            for each in (reading, expected):
                each.usages[0].pop("completion_tokens_details", None)
        assert reading.whole == expected.whole, after
        assert second.asked
    return expected.choice()


class TestWithParsers:
    PARSES = True

    @pytest.mark.parametrize("fields", [CALL, JSON | TWO], ids=["a call", "two structures"])
    async def test_the_sandboxs_engine_spells_its_events_alike(self, engine, fields):
        async def shapes(engine):
            _, reply = await engine.reply("/v1/chat/completions", body)
            return {re.sub(r"\[[\d,]+\]", "[#]", masked(e)) for e in reply.decode().split("\n\n")}

        body = chat(budget=3, max_tokens=12 if "n" in fields else 30, **fields)
        body |= body.pop("extra_body") | {"stream": True, "stream_options": RUNNING}
        body |= {"return_token_ids": True, "min_tokens": body["max_tokens"]}
        simulated = Leashed(reasoning_tokens=3)
        try:
            port = await simulated.start("127.0.0.1", 0)
            assert await shapes(Engine(f"http://127.0.0.1:{port}")) == await shapes(engine)
        finally:
            await simulated.kill()

    @pytest.mark.parametrize("name", ["SmolLM2", "SmolLM3", "MiniCPM", "ChatML"])
    async def test_reasoning_goes_on_under_any_template(self, engine, name):
        assert (await is_whole_wherever_it_dies(engine, chat(name), (3, 9)))["reasoning"]

    @pytest.mark.parametrize("stop", [None, ["never said"]])
    async def test_a_stream_moves_in_its_thought_at_its_end_and_in_its_answer(self, engine, stop):
        said = await is_whole_wherever_it_dies(engine, chat(budget=7, stop=stop), range(5, 15, 2))
        assert said["reasoning"] and said["content"]

    async def test_code_loses_nothing_that_a_parser_was_keeping(self, engine):
        messages = [{"role": "user", "content": "Write an HTML list."}]
        begun = {"role": "assistant", "content": "<ul>\n <li>a</li>\n <li>b</li>"}
        request = chat(thinks=False, messages=[*messages, begun], max_tokens=14)
        request["extra_body"] |= {"continue_final_message": True, "add_generation_prompt": False}
        assert "<" in (await is_whole_wherever_it_dies(engine, request, range(3, 13)))["content"]

    @pytest.mark.parametrize("fields", [CALL, JSON], ids=["a tool call", "structured output"])
    @pytest.mark.parametrize("budget", [None, 4], ids=["at once", "after a thought"])
    async def test_what_is_held_back_starts_again_unseen(self, engine, fields, budget):
        request = chat(thinks=bool(budget), budget=budget, max_tokens=60, **fields)
        count = (await engine.uncut(request)).usages[0]["completion_tokens"]
        said = await is_whole_wherever_it_dies(engine, request, (3, count - 2), HOLD_BACK)
        assert "mood" in said["arguments"] + said["content"]

    async def test_a_template_that_drops_reasoning_keeps_a_stream_from_going_by_text(self, engine):
        request = chat("ChatML", budget=4)
        request["extra_body"]["chat_template"] += "<think>"
        reading, second = await engine.drained(request, 10, edit=ignore_ids)
        assert reading.whole == (await engine.uncut(request)).whole
        assert reading.text and second.asked


class TestWithNoParser:
    PARSES = False

    @pytest.mark.parametrize("name", ["SmolLM3", "MiniCPM"])
    async def test_a_thought_in_the_text_goes_on_as_a_thought(self, engine, name):
        await is_whole_wherever_it_dies(engine, chat(name), (3, 9))

    async def test_it_does_not_go_by_text_since_the_template_would_close_it(self, engine):
        reading, second = await engine.drained(chat(), 6, edit=ignore_ids)
        assert reading.whole == (await engine.uncut(chat())).whole
        assert [len(body["messages"]) for body in second.asked[:2]] == [1, 2]
