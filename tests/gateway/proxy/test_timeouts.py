import json

import pytest

from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.proxy.timeouts import first_token_timeout, give_up_timeout
from gpupoold.gateway.routing.upstream import Upstream

STALL = 10
ENDED = {"draining": True, "reachable": False}


@pytest.mark.parametrize(
    ("state", "has_token", "seconds"),
    [
        ({}, True, 100),
        ({}, False, 600),
        ({"draining": True}, True, 100),
        (ENDED, True, 1),
        (ENDED, False, 10),
        ({"reachable": False}, True, 30),
        ({"reachable": False}, False, 30),
        ({"gone": True}, False, 1),
    ],
)
def test_an_idle_request_is_given_up_sooner_the_more_else_is_known(state, has_token, seconds):
    move_after = STALL if has_token else 60
    assert give_up_timeout(Upstream("a", "", **state), move_after, STALL, has_token) == seconds


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"stream": True}, 30),
        ({"stream": True, "messages": [{"content": "four" * 100_000}]}, 130),
        ({"max_tokens": 500}, 130),
        ({"max_tokens": None}, 430),
        ({"stream": True, "include_reasoning": False}, 430),
    ],
)
def test_a_long_prompt_or_a_reply_that_comes_whole_is_given_longer(fields, seconds):
    request = ChatCompletions().parse(
        json.dumps({"model": "m", "messages": [{}], **fields}).encode()
    )
    assert round(first_token_timeout(request, STALL)) == seconds
