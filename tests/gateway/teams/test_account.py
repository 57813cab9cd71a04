import random

import pytest

from gpupoold.gateway.settings import Team
from gpupoold.gateway.teams.account import Account, Others, RateLimited


def account(**limits):
    return Account("a", Team(**limits), 0)


def refusal(account, now, estimate=0):
    account.advance(now)
    try:
        account.take(estimate)
    except RateLimited as error:
        return error.reason, error.retry_after
    return None


def test_a_minutes_requests_may_come_at_once_and_then_return_evenly():
    own = account(requests_per_minute=3)
    assert [refusal(own, 0) for _ in range(4)] == [None] * 3 + [("requests_per_minute", 20)]
    assert [refusal(own, now) for now in (19, 20.1)] == [("requests_per_minute", 1), None]
    assert [bool(refusal(own, 3600)) for _ in range(4)] == [False] * 3 + [True]


def test_tokens_past_the_limit_are_a_debt_and_the_longest_wait_is_told():
    own = account(tokens_per_minute=600, requests_per_minute=1)
    own.take(10)
    own.settle(10, 1800)
    assert refusal(own, 0, 10) == ("tokens_per_minute", 121)
    assert own.headers() == {
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1m0s",
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "3m0s",
    }


def test_open_prompts_are_reserved_and_one_above_the_limit_fits_alone():
    own = account(tokens_per_minute=100)
    assert [bool(refusal(own, 0, 40)) for _ in range(3)] == [False, False, True]
    own = account(tokens_per_minute=100)
    assert [bool(refusal(own, 0, 500)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("others", [Others(open=2), Others(claimed=2), Others(reserved=100)])
def test_what_other_gateways_hold_counts(others):
    own = account(max_requests=2, tokens_per_minute=100)
    own.others = others
    assert refusal(own, 0, 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_client_that_obeys_retry_after_is_admitted_and_keeps_to_the_rates(seed):
    rng = random.Random(seed)
    per_minute, tokens = rng.randint(1, 100), rng.randint(100, 10_000)
    own, now, used = account(requests_per_minute=per_minute, tokens_per_minute=tokens), 0, 0
    for count in range(1, 300):
        estimate, cost = rng.randint(0, 500), rng.randint(0, 1000)
        if refused := refusal(own, now, estimate):
            now += refused[1] + 1e-6
            assert not refusal(own, now, estimate)
        assert count <= per_minute * (1 + now / 60) and used <= tokens * (1 + now / 60)
        own.settle(estimate, cost)
        used += cost
