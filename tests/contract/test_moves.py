"""What a move relies on, and that a stream which is cut anywhere ends as an uncut one."""

import json

import pytest

from tests.contract.test_replies import RUNNING, answer, events, masked
from tests.gateway.rig import CHAT, MODEL, PLAIN
from tests.gateway.tap import Engine, ignore_ids

GREEDY = {"temperature": 0, "max_tokens": 12, "stream_options": {"include_usage": True}}
IDS = {"return_token_ids": True, "stream_options": RUNNING}
RARE = {"model": MODEL, "prompt": "Say 🙂 日本語 🙂 日本語 🙂 日本語"}


@pytest.fixture
def engine(pod):
    return Engine(f"http://{pod.ip}:{pod.port}")


async def ids_of(http, request, **fields):
    """The prompt's, and each event's choice."""
    seen = [json.loads(each) for each in await events(http, request, **IDS, **fields)]
    choices = [choice for each in seen for choice in each["choices"]]
    return seen[0].get("prompt_token_ids") or choices[0]["prompt_token_ids"], choices


async def spelled(http, ids):
    reply = await http.post("/detokenize", json={"model": MODEL, "tokens": ids})
    return (await reply.json())["prompt"]


async def test_ids_take_the_place_of_nulls_and_nothing_else_changes(http):
    for request in (CHAT, PLAIN):
        fields = {"max_tokens": 2, "stream_options": RUNNING}
        plain = await events(http, request, **fields)
        asked = await events(http, request, **fields | IDS, timings_per_token=True)
        for one, other in zip(plain, asked, strict=True):
            for ids in {each.partition("]")[0] for each in other.split('token_ids":[')[1:]}:
                other = other.replace(f'token_ids":[{ids}]', 'token_ids":null')
            assert masked(one) == masked(other)


async def test_a_chat_goes_on_from_the_ids_in_kv_transfer_params(http):
    prompt, (_, *choices) = await ids_of(http, CHAT, max_tokens=6)
    ids = [each for choice in choices for each in choice["token_ids"]]
    assert await spelled(http, ids) == "".join(choice["delta"]["content"] for choice in choices)
    given = {"kv_transfer_params": {"prompt_token_ids": prompt + ids[:3]}}
    shown, (_, *rest) = await ids_of(http, CHAT, max_tokens=3, **given)
    assert (shown, rest) == (prompt + ids[:3], choices[3:])
    ignored = await answer(http, CHAT, max_tokens=1, echo=True, **given)
    assert ignored["usage"]["prompt_tokens"] == len(prompt)


async def test_after_half_a_character_it_sends_the_whole_prompt(http):
    reply = await http.post("/tokenize", json={"model": MODEL, "prompt": " night 🙂 日本語" * 4})
    ids = (await reply.json())["tokens"]
    while not (await spelled(http, ids)).endswith("\ufffd"):
        ids.pop()
    assert (await answer(http, PLAIN, prompt=ids, max_tokens=4))["content"].count("night") >= 4


@pytest.mark.parametrize(
    ("request_", "fields"),
    [
        pytest.param(CHAT, {"stop": ["never said"]}, id="a stop string"),
        pytest.param(RARE, {}, id="characters of several tokens"),
        pytest.param(RARE, {"stop": ["@@@"]}, id="both"),
        pytest.param(CHAT, {"n": 2, "temperature": 0.5, "top_p": 0.001}, id="two choices"),
        pytest.param(CHAT, {"logprobs": True, "extra_body": {"return_token_ids": True}}, id="ids"),
    ],
)
async def test_a_stream_is_whole_wherever_its_engine_dies(engine, request_, fields):
    request = request_ | GREEDY | fields
    expected = (await engine.uncut(request)).whole
    for after in range(5, 11):
        reading, second = await engine.killed(request, after)
        assert reading.whole == expected, after
    assert second.asked[0]["max_tokens"] < 12  # so it did not just start again


async def test_a_clients_own_ids_are_continued_and_not_its_messages(engine, http):
    prompt, _ = await ids_of(http, CHAT, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    request = CHAT | GREEDY | {"extra_body": {"kv_transfer_params": {"prompt_token_ids": prompt}}}
    reading, _ = await engine.killed(request, 6)
    assert reading.whole == (await engine.uncut(request)).whole


async def test_an_engine_that_ignores_ids_goes_on_from_whole_tokens_of_text(engine):
    request = CHAT | GREEDY | {"stop": ["never said"]}
    reading, second = await engine.killed(request, 8, edit=ignore_ids)
    assert reading.whole == (await engine.uncut(request)).whole
    assert [len(body["messages"]) for body in second.asked] == [1, 2]
