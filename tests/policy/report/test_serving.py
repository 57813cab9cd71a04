import math

import pytest

from gpupoold.api.resources.pool import Pause
from gpupoold.policy.lending.desired import SyncState
from tests.hub.test_sharing import tell
from tests.support.world import MONDAY_NOON, World

HOUR = 3600


def hours(start, end):
    return {"mode": "scheduled", "timezone": "UTC", "windows": [{"start": start, "end": end}]}


def serving(world):
    world.think()
    return world.statuses["chat"].serving


def test_a_model_starts_serves_is_reclaimed_and_is_stopped():
    world = World(a=1).pool().workload("chat", 1)
    world.think()
    (name,) = world.ledger.live
    world.update(name, bound=True)
    assert (serving(world).reason, serving(world).started_at) == (
        "Starting",
        "2027-01-04T12:00:00Z",
    )
    assert serving(world.settle()).reason == "Ready"
    assert serving(world.tenant("job", 1)).reason == "NoGPU"
    assert serving(world.workload("chat", 0)).reason == "Stopped"


def test_replicas_that_fail_are_told_apart_from_a_lack_of_gpus():
    world = World(a=1).pool().workload("chat", 1)
    world.think()
    world.update(*world.ledger.live, bound=True, failed=True, error="secret")
    assert serving(world).reason == "Failing"
    assert "secret" not in repr(serving(world))


@pytest.mark.parametrize(
    ("schedule", "paused", "opens"),
    [
        (hours("18:00", "08:00"), 0, "2027-01-04T18:00:00Z"),
        (hours("18:00", "08:00"), HOUR, "2027-01-04T18:00:00Z"),
        (hours("18:00", "08:00"), 7 * HOUR, "2027-01-04T19:00:00Z"),
        (hours("18:00", "08:00"), math.inf, None),
        (hours("06:00", "12:01"), 0, "2027-01-05T06:00:00Z"),  # it is draining for the close
    ],
)
def test_a_closed_pool_says_when_it_opens(schedule, paused, opens):
    world = World(a=1).pool(schedule=schedule, preemption={"gracePeriod": "2m"})
    if paused:
        world.change("pool", pause=Pause("annotation", MONDAY_NOON + paused))
    found = serving(world.workload("chat", 1))
    assert (found.reason, found.opens_at) == ("Closed", opens)


def test_the_context_length_outlasts_the_replicas_but_not_their_spec():
    world = World(a=1).pool().workload("chat", 1).settle()
    world.core.observe_max_model_len({"chat": 8192})
    world.settle().store_statuses().core.observe_max_model_len({})
    assert serving(world.tenant("job", 1)).max_model_len == 8192
    status = world.workloads["chat"].status
    world.workload("chat", 1, model="other").change("chat", status=status)
    assert serving(world).max_model_len is None


def test_a_pool_names_a_hubs_models_even_while_a_new_leader_cannot_sync():
    entries = [{"name": "chat", "model": "a/b"}, {"name": "far", "model": "a/c", "pool": "other"}]
    world = tell(World(a=1).pool(), entries).store_statuses()
    (model,) = world.statuses["pool"].models
    assert (model.workload, model.served_names, model.reason) == ("chat", ("a/b",), "Ready")
    world.core.stand_by()
    world.act(world.core.take_over(world.now))
    world.core.observe_sync(SyncState(("*",), tried=True))
    assert world.settle().statuses["pool"].models == (model,)
    assert tell(world, []).statuses["pool"].models == ()
