from collections import Counter

import attrs
import pytest

from gpupoold.api.names import DrainReason
from gpupoold.policy.lending.rollout import Replicas, is_rolled_out
from tests.support.world import World


def deploy(world, version, replicas=4, enabled=None, **spec):
    return world.workload(
        "chat", replicas, model=version, rollout={"enabledReplicas": enabled}, **spec
    )


def running(replicas=4, gpus=4):
    return deploy(World(a=gpus).pool(), "v1", replicas).settle()


def versions(world):
    return Counter(each.model for each in world.ledger.live.values())


def play(world, rounds, broken=""):
    """Yields the number of ready replicas after each decision."""
    for _ in range(rounds):
        world.think(after=10)
        yield sum(each.ready for each in world.ledger.live.values())
        world.end_drains()
        for each in list(world.ledger.live.values()):
            world.update(
                each.name, bound=True, **{"failed" if each.model == broken else "ready": True}
            )


@pytest.mark.parametrize(("gpus", "ready"), [(4, 3), (5, 4), (8, 4)])
def test_a_changed_spec_replaces_one_replica_at_a_time(gpus, ready):
    world = deploy(running(gpus=gpus), "v2")
    assert min(play(world, 12)) == ready
    assert versions(world) == {"v2": 4}
    assert [drain.reason for drain in world.drains] == [DrainReason.SPEC_CHANGED] * 4


def test_nothing_is_drained_for_a_spec_that_has_no_place():
    assert not deploy(running(), "v2", gpus=8).settle().drains


def test_a_failing_spec_costs_one_replica_and_is_given_up_for_the_last_that_worked():
    world = deploy(running(), "v2")
    assert min(play(world, 40, broken="v2")) == 3
    assert versions(world) == {"v1": 4}
    assert [start.workload.model for start in world.starts].count("v2") == 3
    assert versions(deploy(world, "v3").settle()) == {"v3": 4}


def test_a_lone_replica_is_not_left_down_by_a_failing_spec():
    world = deploy(running(1), "v2", 1)
    assert list(play(world, 40, broken="v2"))[-1] == 1


def test_a_rollout_goes_on_after_a_passing_failure():
    world = deploy(running(), "v2")
    list(play(world, 3, broken="v2"))
    assert min(play(world, 15)) == 3
    assert versions(world) == {"v2": 4}


def test_enabled_replicas_hold_a_change_whether_raised_or_lowered():
    world = running()
    for enabled in (0, 1, 3, 1, 0, 4):
        assert min(play(deploy(world, "v2", enabled=enabled), 12)) >= 3
        assert versions(world) == Counter(v1=4 - enabled, v2=enabled)


def test_a_staged_rollout_outlasts_a_reclaim_and_a_scale_up():
    world = deploy(running(gpus=6), "v2", enabled=1).settle()
    world.tenant("job", 6)
    world.think()
    world.end_drains()
    world.bind("job", "a")
    world.think()
    assert not versions(world)
    world.remove("job")
    assert versions(deploy(world, "v2", 6, enabled=1).settle(after=600)) == {"v1": 5, "v2": 1}


def test_a_second_change_takes_the_place_of_the_first_ones_replica():
    world = deploy(running(3), "v2", 3, enabled=1).settle(after=10)
    deploy(world, "v2", 4, enabled=1).settle(after=10)  # the newest replica is now a stable one
    before = len(world.drains)
    assert versions(deploy(world, "v3", enabled=1).settle()) == {"v1": 3, "v3": 1}
    assert len(world.drains) == before + 1


def test_an_autoscaler_that_leaves_only_the_enabled_replicas_does_not_end_the_staging():
    world = deploy(running(), "v2", enabled=1)
    wanted = attrs.evolve(world.view().desired.wanted["chat"], replicas=1)
    alone = Replicas(count=1, ready=1, updated=1, updated_ready=1)
    assert not is_rolled_out(wanted, alone)
    assert is_rolled_out(attrs.evolve(wanted, stable=None), alone)


def test_a_grace_period_that_admission_has_changed_is_no_reason_to_replace():
    world = running()
    for name in list(world.ledger.live):
        world.update(name, grace=60)
    assert world.think(after=10) == []


def test_a_new_pool_or_grace_period_replaces_one_at_a_time_too():
    world = running()
    world.node("b", 4, labels={"pool": "night"})
    world.pool("night", nodeSelector={"pool": "night"})
    assert min(play(deploy(world, "v1", pool="night"), 12)) == 4
    assert world.lent("b") == 4
    world.pool("night", nodeSelector={"pool": "night"}, preemption={"gracePeriod": "5s"})
    assert min(play(world, 12)) == 3
    assert [each.grace for each in world.ledger.live.values()] == [5] * 4
