import pytest

from gpupoold.api.gateway_report import GatewayReport
from gpupoold.policy.lending.hangs import PERIOD, Hangs
from tests.support.world import World


def serving(replicas):
    world = World(a=8).pool().workload("chat", replicas).settle()
    return world, list(world.ledger.live)


def report(world, at, names, tokens=7):
    """Returns how many are drained for it."""
    world.now, before = at, len(world.drains)
    reports = [GatewayReport(hung=dict.fromkeys(names, 1))]
    suspects = world.core.engines_reported_hung(reports)
    world.act(world.core.observe_hangs({each.name: tokens for each in suspects}, at))
    return len(world.drains) - before


@pytest.mark.parametrize("tokens", [7, None])
def test_an_engine_is_replaced_after_a_minute_and_gets_no_grace_period(tokens):
    world, names = serving(1)
    assert [report(world, at, [*names, "stranger"], tokens) for at in (0, 59, 60)] == [0, 0, 1]
    assert (world.drains[0].reason, world.drains[0].grace) == ("Unhealthy", 1)
    world.think()
    assert "has generated nothing for 1m" in world.statuses["chat"].last_error
    assert world.settle(after=10).lent() == 1


def test_an_engine_that_counts_tokens_is_left_alone_whatever_a_gateway_says():
    world, names = serving(1)
    assert not any(report(world, at, names, tokens=at) for at in range(0, 1000, 50))


def test_an_engine_that_recovers_gets_its_whole_time_again():
    world, names = serving(1)
    readings = (0, names), (50, []), (55, names), (114, names), (115, names)
    assert [report(world, *each) for each in readings] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(("replicas", "budget"), [(2, 1), (7, 1), (8, 2)])
def test_a_workload_loses_a_quarter_at_most_until_the_replacements_are_ready(replicas, budget):
    world, names = serving(replicas)
    assert [report(world, at, names) for at in (0, 60, 65)] == [0, budget, 0]
    world.settle(after=10)
    assert report(world, 59 + PERIOD, names) == 0
    assert report(world, 60 + PERIOD, names) == min(budget, replicas - budget)


def test_a_start_that_outlasts_the_period_holds_the_next_replacement_back():
    world, names = serving(3)
    assert [report(world, at, names) for at in (0, 60)] == [0, 1]
    world.end_drains()
    world.think(after=10)
    assert report(world, 100 + PERIOD, names) == 0
    world.start_all()
    assert report(world, 101 + PERIOD, names) == 1


def test_a_patience_of_zero_replaces_none():
    world, (name,) = serving(1)
    hangs = Hangs(world.ledger, 0)
    assert [drain for at in (0, 1e6) for drain in hangs.observe({name: 7}, at)] == []
