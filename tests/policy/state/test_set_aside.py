"""Objects that cannot be read, and faults of our own that one object brings out."""

import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Unreadable
from gpupoold.api.resources.pool import Pause
from gpupoold.policy.reasons import Why
from tests.support.world import World

RECLAIM = DrainReason.TENANT_RECLAIM


def full():
    return World(a=2, b=2).pool().workload("chat", 4).settle()


def named(world):
    return [note.name for note in world.statuses["pool"].set_aside or ()]


def test_a_running_pod_that_cannot_be_read_may_hold_all_of_its_node():
    world = full()
    world.observe(None, odd := Unreadable("u", "pod", "team", "odd", "why", "a"))
    assert world.think() == [DrainReason.NODE_UNAVAILABLE] * 2
    assert world.settle().tenant("job", 1).think() == [RECLAIM]
    assert named(world) == ["pod team/odd"]
    world.remove("job").observe(odd, None)
    assert (world.settle().lent(), named(world)) == (4, [])


def test_but_a_tenant_that_fits_nowhere_else_counts_on_that_node():
    world = full()
    world.observe(None, Unreadable("u", "pod", "team", "odd", "why", "a"))
    for name in "xy":
        world.settle().tenant(name, 2, group="gang")
    assert world.think() + world.think(after=3) == [RECLAIM] * 2


@pytest.mark.parametrize(("kind", "name", "left"), [("node", "a", 2), ("pool", "pool", 0)])
def test_nothing_is_lent_from_a_node_or_a_pool_that_cannot_be_read(kind, name, left):
    world = full()
    world.observe((world.nodes | world.pools)[name], Unreadable("u", kind, "", name, "why"))
    assert world.settle().lent() == left


def test_a_node_that_offers_more_gpus_than_any_machine_has_is_skipped():
    world = full().node("huge", 2**63 - 1).tenant("job", 2**62, node="huge").remove("job").settle()
    assert world.view().pools["pool"].nodes["huge"].skip.why is Why.TOO_MANY_GPUS
    assert world.statuses["pool"].gpus == 4


def failing_for(monkeypatch, target, is_odd):
    """Makes a function raise when it is about the object named `odd`."""
    module, name = target.rsplit(".", 1)
    real = getattr(__import__(f"gpupoold.policy.{module}", fromlist=[name]), name)
    monkeypatch.setattr(
        f"gpupoold.policy.{target}", lambda *a, **k: 1 / 0 if is_odd(*a) else real(*a, **k)
    )


@pytest.mark.parametrize(
    ("target", "is_odd", "add", "name"),
    [
        (
            "demand.schedulers.needs",
            lambda pod, _: pod.name == "odd",
            lambda world: world.tenant("odd", 1),
            "pod /odd",
        ),
        (
            "reclaim.reclaimer.find_room",
            lambda _, demand: demand.key == "odd",
            lambda world: world.tenant("odd", 1),
            "pod /odd",
        ),
        (
            "demand.kubernetes.from_pod_group",
            lambda job: job.name == "gang",
            lambda world: world.tenant("odd", 9, group="gang"),
            "Kubernetes job /gang",
        ),
        (
            "state.inventory.skip_reason",
            lambda _, node, __: node.name == "odd",
            lambda world: world.node("odd", 0),
            "node odd",
        ),
        (
            "lending.planner.next_revision",
            lambda _, wanted, __: wanted.workload.name == "odd",
            lambda world: world.workload("odd", 1),
            "workload odd",
        ),
        (
            "lending.desired.resolve",
            lambda name, *_: name == "odd",
            lambda world: world.workload("odd", 1),
            "workload odd",
        ),
        (
            "lending.availability._availability",
            lambda pool, *_: pool.name == "odd",
            lambda world: world.pool("odd", nodeSelector={"no": "node"}),
            "pool odd",
        ),
    ],
    ids=["pod", "search", "job", "node", "replica", "workload", "pool"],
)
def test_a_fault_in_judging_one_object_is_logged_once_and_harms_no_other(
    monkeypatch, target, is_odd, add, name
):
    world, logged = full(), []
    world.core.observed.set_aside.on_error = lambda name, _: logged.append(name)
    failing_for(monkeypatch, target, is_odd)
    add(world).settle().settle(after=60)
    assert (logged, named(world)) == ([name], [name])
    assert world.tenant("job", 1).think() == [RECLAIM]
    world.remove("job").remove("odd").settle(after=60)
    assert (world.lent(), named(world)) == (4, [])


@pytest.mark.parametrize(
    "target",
    [
        "reclaim.reclaimer.Reclaimer.notice",
        "lending.desired.Desired.refresh",
        "core.enforce_limits",
    ],
)
@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        (lambda world: world.change("pool", pause=Pause()), [DrainReason.INFERENCE_DISABLED] * 4),
        (lambda world: world.pool(capacity={"maxGPUs": 3}), [DrainReason.OVER_CAPACITY]),
        (
            lambda world: world.pool(
                schedule={"blackouts": [{"start": "2027-01-04T11:00", "end": "2027-01-04T13:00"}]}
            ),
            [DrainReason.SCHEDULE_INACTIVE] * 4,
        ),
    ],
    ids=["brake", "cap", "window"],
)
def test_limits_still_drain_when_the_rest_of_a_round_fails(monkeypatch, target, change, reasons):
    world = full()
    monkeypatch.setattr(f"gpupoold.policy.{target}", lambda *_: 1 / 0)
    step = change(world).lend()
    assert isinstance(step.error, ZeroDivisionError)
    assert [each.drain.reason for each in step.actions] == reasons
