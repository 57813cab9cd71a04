"""Jobs that each fit a quota, but not together."""

import attrs
import pytest

from gpupoold.api.records.demand import Quota
from gpupoold.policy.demand import schedulers
from gpupoold.policy.reclaim.states import State
from tests.support.world import World


@pytest.fixture
def world(monkeypatch):
    """Four lent nodes, and four GPUs of quota for the tenants whose names begin alike."""
    plain = schedulers.pod_demand

    def with_quota(pod, waiting):
        quota = Quota(pod.name[0], pod.shape.requests["nvidia.com/gpu"], 4)
        return attrs.evolve(plain(pod, waiting), quotas=(quota,))

    monkeypatch.setattr(schedulers, "pod_demand", with_quota)
    return World(a=3, b=3, c=3, d=3).pool().workload("chat", 12).settle()


def drained_for(world):
    world.think()
    return sorted(
        key for key, each in world.reclaim.tenants.items() if each.state is State.RESERVED
    )


def test_only_as_many_as_fit_together_are_drained_for(world):
    world.tenant("x1", 3).tenant("x2", 3).tenant("x3", 1).tenant("y1", 3)
    assert drained_for(world) == ["x1", "x3", "y1"]
    assert len(world.drains) == 7
    assert "use up its quota" in world.statuses["pool"].tenants[-1].message


def test_the_next_has_its_turn_when_the_first_gives_up(world):
    assert drained_for(world.tenant("x1", 3).tenant("x2", 3).tenant("x3", 3)) == ["x1"]
    assert drained_for(world.remove("x1")) == ["x2"]


def test_a_job_that_leaves_its_room_unused_holds_up_no_other(world):
    world.tenant("x1", 3).tenant("x2", 3).settle().settle(after=15)
    assert "x2" in drained_for(world)


def test_nor_does_one_that_fits_nowhere_or_has_a_lower_priority(world):
    assert drained_for(world.tenant("x1", 4).tenant("x2", 3)) == ["x2"]
    assert drained_for(world.tenant("x3", 3, priority=1)) == ["x2", "x3"]


def test_nothing_is_left_behind(world):
    drained_for(world.tenant("x1", 3).tenant("x2", 3))
    drained_for(world.remove("x2").remove("x1"))
    assert not any(each for each in vars(world.reclaim._turns).values() if isinstance(each, dict))
