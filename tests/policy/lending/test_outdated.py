"""Which edits of a pool replace its borrowers, and when."""

import pytest

from gpupoold.policy.lending.outdated import MARGIN
from gpupoold.policy.reasons import Why
from tests.support.serving_world import ServingWorld
from tests.support.world import MONDAY_NOON

DAY = 86400


def blackout(days):
    return {"blackouts": [{"start": f"2027-01-{4 + days:02}T12:00", "end": "2027-02-01T00:00"}]}


def serving(gpus=4, **pool):
    world = ServingWorld(a=gpus).pool(**pool).workload("chat", 4).settle().watch()
    world.start_takes = 19 * 60
    return world


EDITS = {
    "booked": ({}, blackout(24)),
    "put off": (blackout(24), blackout(26)),
    "brought forward": (blackout(26), blackout(24)),
    "removed": (blackout(24), {}),
}


@pytest.mark.parametrize(("gpus", "ready"), [(4, 3), (5, 4)])
@pytest.mark.parametrize("edit", EDITS)
def test_a_distant_close_replaces_nothing_until_it_must_and_then_one_at_a_time(edit, gpus, ready):
    before, after = EDITS[edit]
    world = serving(gpus, schedule=before).pool(schedule=after)
    world.run(24 * DAY - 8 * 3600, step=4 * 3600)
    assert not (world.starts or world.drains)

    world.restart().run(8 * 3600 - int(MARGIN) + 600, step=60)
    close = world.view().availability["pool"].closes_at
    assert [(each.ready, each.closes_at) for each in world.replicas()] == [(True, close)] * 4
    assert [drain.cause.why for drain in world.drains] == [Why.CLOSE_CHANGED] * 4
    assert (world.fewest["chat"], len(world.starts)) == (ready, 4)


def test_a_blackout_that_is_withdrawn_in_time_has_cost_nothing():
    world = serving().pool(schedule=blackout(24)).run(20 * DAY, step=DAY)
    assert not world.pool().run(20 * DAY, step=DAY).drains


def test_booking_one_during_a_rollout_does_not_cost_the_replica_that_is_starting():
    world = serving(5).workload("chat", 4, model="v2").run(60).pool(schedule=blackout(24))
    assert world.run(2 * 3600, step=60).models() == {"v2": 4}
    assert len(world.starts) == 4


@pytest.mark.parametrize("edit", [{"schedule": blackout(1)}, {"preemption": {"gracePeriod": "5s"}}])
@pytest.mark.parametrize(("gpus", "down"), [(3, 1), (4, 0)])
def test_lone_replicas_of_one_pool_take_turns(edit, gpus, down):
    world = ServingWorld(a=gpus).pool().workload("x", 1).workload("y", 1).workload("z", 1).settle()
    world.now = DAY - MARGIN
    world.pool(**edit)
    ready = [sum(each.ready for each in world.run(5).ledger.live.values()) for _ in range(100)]
    assert (min(ready), ready[-1], len(world.drains)) == (3 - down, 3, 3)


def test_they_wait_for_nobody_when_time_is_short():
    world = ServingWorld(a=2).pool().workload("x", 1).workload("y", 1).settle()
    world.pool(schedule=blackout(1)).run(DAY - 1800, step=DAY - 1800).run(120)
    assert [each.closes_at for each in world.ledger.live.values()] == [MONDAY_NOON + DAY] * 2
    assert len({each.created for each in world.ledger.live.values()}) == 1


@pytest.mark.parametrize("spec", [{}, {"profile": "missing"}, {"gpus": 8}])
def test_those_that_cannot_be_replaced_do_not_count_on_an_operator_for_the_close(spec):
    world = serving(4 if spec else 5).workload("chat", 4, **spec).pool(schedule=blackout(1))
    world.broken = lambda pod: True
    world.run(DAY - 3900, step=300)
    assert sum(each.ready for each in world.replicas()) == 4
    assert all(each.closes_at for each in world.run(600, step=300).replicas())
    assert [drain.cause.why for drain in world.drains].count(Why.NOT_REPLACED) == 4


def test_a_close_at_short_notice_leaves_a_rollout_to_go_on_with_every_replica_serving():
    world = serving(5)
    world.now = DAY - 3600
    world.pool(schedule=blackout(1)).run(3540, step=60)
    assert world.fewest["chat"] == 4


def test_a_longer_grace_period_replaces_nothing():
    assert not serving(5).pool(preemption={"gracePeriod": "5m"}).run(3600, step=60).starts


def test_an_edit_of_the_pool_keeps_a_staged_rollout_as_it_is():
    world = serving(5).workload("chat", 4, model="v2", rollout={"enabledReplicas": 1}).settle()
    world.watch().pool(preemption={"gracePeriod": "5s"}).run(2 * 3600, step=60)
    assert (world.models(), {each.grace for each in world.replicas()}) == (
        {"chat": 3, "v2": 1},
        {5},
    )
    assert (len(world.starts), world.fewest["chat"]) == (4, 4)
