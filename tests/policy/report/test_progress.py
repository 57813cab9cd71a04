"""What is reported of borrowers that do not come to serve."""

import pytest

from gpupoold.api.names import Connection
from gpupoold.api.resources.pool import Pause
from gpupoold.api.schema.convert import unstructure
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.report.workload_events import news
from gpupoold.policy.specs.allowlist import Assignment
from tests.support.world import MONDAY_NOON, World

PULL = "ImagePullBackOff: no such image"


def said(world, name, kind):
    return next((each for each in world.statuses[name].conditions if each.type == kind), None)


def started(replicas=4, **fields):
    world = World(a=4).pool().workload("chat", replicas)
    world.think()
    for name in list(world.ledger.live) if fields else ():
        world.update(name, **fields)
    world.think()
    return world


@pytest.mark.parametrize(
    ("fields", "lent", "pending", "reason", "words"),
    [
        ({}, 0, 4, "Pending", "4 GPUs wait"),
        ({"gates": "kueue.x-k8s.io/admission"}, 0, 4, "SchedulingGated", "exempt namespace ours"),
        ({"scheduler": "yunikorn"}, 0, 4, "NotScheduled", "scheduler yunikorn has neither"),
        ({"bound": True}, 4, 0, "AllLent", "every idle GPU"),
        ({"bound": True, "error": PULL}, 4, 0, "Unhealthy", f"workload chat: {PULL}"),
    ],
)
def test_only_bound_borrowers_are_lent_and_the_cause_is_named(fields, lent, pending, reason, words):
    world = started(**fields)
    world.think(after=10)
    status, lending = world.statuses["pool"], said(world, "pool", "Lending")
    assert (status.lent, status.pending) == (lent, pending)
    assert (lending.status, lending.reason) == (str(lent > 0), reason)
    assert words in lending.message
    assert len(world.starts) == 4


def test_a_pod_that_the_kubelet_refuses_is_named_once_it_has_gone():
    world = started(bound=True, failed=True, error="UnexpectedAdmissionError: no devices")
    world.end_drains()
    world.think()
    assert world.statuses["pool"].lent == 0
    assert "UnexpectedAdmissionError" in said(world, "pool", "Lending").message


def test_a_scheduler_is_given_ten_seconds_and_is_not_blamed_for_a_broken_watch():
    world = started(bound=False)
    assert (said(world, "pool", "Lending").reason, world.core.next_plan) == ("Pending", 10)
    world.watches(stale="pods", pods_fresh=False).think(after=10)
    assert not said(world, "chat", "ReplicaFailure")


def test_a_start_that_is_withdrawn_before_its_pod_is_seen_was_never_lent():
    world = started().pool(workloads={"inference": False})
    world.think()
    assert (world.statuses["pool"].lent, world.statuses["pool"].pending) == (0, 4)


def test_a_spec_is_complete_once_it_has_served_and_stays_so_without_gpus():
    world = started(1, bound=True)
    assert said(world, "chat", "Updated").reason == "Progressing"
    assert said(world, "pool", "Lending").message == "workload chat: 0 of 1 replicas are ready"
    world.think(after=20 * 60)
    assert said(world, "chat", "Updated").reason == "Halted"
    assert said(world.settle(after=5), "chat", "Updated").reason == "Complete"
    assert said(world, "pool", "Lending").reason == "NoDemand"
    world.tenant("job", 4, node="a").settle()
    assert (world.lent(), said(world, "chat", "Updated").reason) == (0, "Complete")


def test_a_lone_replica_of_a_changed_spec_is_not_complete_before_it_is_ready():
    world = started(1).settle().workload("chat", 1, model="v2")
    world.think()
    world.end_drains()
    world.think()
    world.update(world.starts[-1].name, bound=True)
    world.think()
    assert said(world, "chat", "Updated").status == "False"


def test_a_rollout_that_was_given_up_is_the_workloads_trouble_and_not_the_pools():
    world = started(1).settle().workload("chat", 1, model="v2")
    for _ in range(10):
        world.think(after=60)
        world.end_drains()
        for each in list(world.ledger.live.values()):
            world.update(
                each.name, bound=True, **{"failed" if each.model == "v2" else "ready": True}
            )
    assert (world.progress["chat"].halted, world.progress["chat"].ready) == (True, 1)
    assert said(world, "chat", "ReplicaFailure").reason == "Unhealthy"
    assert said(world, "pool", "Lending").reason == "NoDemand"


def test_an_invalid_workload_is_not_taken_for_no_demand():
    world = World(a=1).pool().workload("chat", 1, profile="lost").settle()
    assert "no InferenceProfile 'lost'" in said(world, "pool", "Lending").message


@pytest.mark.parametrize(
    ("change", "down"),
    [
        (lambda world: world, True),
        (lambda world: world.workload("chat", 1, pool="typo"), True),
        (lambda world: world.workload("chat", 1, profile="lost"), True),
        (lambda world: world.pool(hfTokenSecretRef={"name": "lost", "key": "token"}), True),
        (lambda world: world.workload("chat", 0), False),
        (lambda world: world.workload("chat", 0, profile="lost"), False),
        (lambda world: world.change("pool", pause=Pause()), False),
        (lambda world: world.change("pool", pause=Pause(until=MONDAY_NOON + 60)), False),
        (lambda world: world.pool(capacity={"maxGPUs": 0}), False),
        (lambda world: world.tenant("job", 4, node="a"), False),
        (
            lambda world: world.pool(
                schedule={"mode": "scheduled", "windows": [{"days": ["sun"]}]}
            ),
            False,
        ),
    ],
)
def test_a_workload_is_not_down_for_want_of_gpus_whatever_failed_before(change, down):
    world = started(1, bound=True, failed=True)
    world.end_drains()
    change(world).think(after=5)
    assert world.progress["chat"].down == down
    assert down or not world.progress["chat"].failure


def test_a_workload_stays_down_while_its_failed_replica_holds_the_only_gpu():
    world = World(a=1).pool().workload("chat", 1)
    world.think()
    world.update(*world.ledger.live, bound=True)
    for after in (20 * 60, 5, 20):  # the back-off ends long before the drain does
        world.think(after)
        assert world.progress["chat"].down
        assert said(world, "pool", "Lending").reason == "Unhealthy"


def test_a_workload_stays_down_while_another_has_the_gpu_that_it_failed_on():
    world = World(a=2).pool().workload("chat", 1).workload("greedy", 2)
    for _ in range(90):
        world.think(after=60)
        assert world.progress["chat"].down
        world.end_drains()
        world.think()
        for each in list(world.ledger.live.values()):
            world.update(each.name, bound=True, ready=each.workload == "greedy")
    assert {each.reason for each in world.drains} == {"Unhealthy", "Displaced"}


def test_a_gated_pod_that_runs_out_of_time_is_still_put_down_to_its_gate():
    world = started(1, gates="example.com/gate")
    assert world.think(after=20 * 60) == ["Unhealthy"]
    world.end_drains()
    world.think()
    assert said(world, "chat", "ReplicaFailure").reason == "SchedulingGated"


def test_each_pool_names_the_gate_that_holds_its_borrowers():
    world = World().node("a", 1, labels={"in": "a"}).node("b", 1, labels={"in": "b"})
    world.pool("one", nodeSelector={"in": "a"}).pool("two", nodeSelector={"in": "b"})
    world.workload("chat", 2).think()
    for name in list(world.ledger.live):
        world.update(name, gates="example.com/gate")
    world.think(after=10)
    assert {said(world, each, "Lending").reason for each in world.pools} == {"SchedulingGated"}


def test_a_replica_that_recovers_does_not_hide_one_that_has_not():
    world = started(2, bound=True, error=PULL)
    world.update([*world.ledger.live][-1], error="", ready=True)
    world.think()
    assert said(world, "chat", "ReplicaFailure").message == PULL


def test_a_hub_is_told_of_bound_borrowers_only_and_why_the_rest_are_not():
    world = World(a=4).pool()
    spec = World().workload("chat", 4).workloads["chat"].spec
    assignment = Assignment({"chat": spec}, {}, {"chat": 4})
    sync = SyncState(("*",), assignment, Connection.CONNECTED, tried=True, error="")
    world.core.observe_sync(sync)
    world.think()
    bound, gated, *_ = world.ledger.live
    world.update(bound, bound=True)
    world.core.create_refused(world.starts[2], "a secret rule", world.now, MONDAY_NOON)
    world.think()
    _, (chat,) = sync_report(world.view(), ())
    assert chat.reason == "its pods cannot be created here; the pool's status says why"

    world.update(gated, gates="example.com/gate")
    world.think(after=10)
    (pool,), (chat,) = sync_report(world.view(), ())
    assert ([each.name for each in pool.running], pool.nodes[0].lent) == ([bound], 1)
    assert "example.com/gate" in chat.reason
    assert world.progress["chat"].bound == 1


def test_a_workloads_events_tell_each_change_once():
    world, events, stored = World(a=1).pool().workload("chat", 1), [], []

    def think(after=0):
        world.think(after)
        conditions = unstructure(world.statuses["chat"])["conditions"]
        events.extend((each.reason, each.warning) for each in news(stored, conditions))
        stored[:] = conditions

    think()
    for fields in ({"bound": True}, {"error": PULL}, {"error": PULL}, {"error": "", "ready": True}):
        world.update(*world.ledger.live, **fields)
        think(after=1)
    world.tenant("job", 1, node="a")
    think()
    assert events == [
        ("Starting", False),
        ("Unhealthy", True),
        ("Serving", False),
        ("RolloutComplete", False),
        ("Unplaced", False),
    ]
