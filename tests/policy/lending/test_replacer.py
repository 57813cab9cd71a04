"""Rollouts that start the new borrower first, and those that a quota makes drain first."""

import os
import random

import pytest

from gpupoold.api.names import Connection, DrainReason
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.specs.allowlist import Allowlist
from tests.support.serving_world import ServingWorld

SEEDS = range(int(os.environ.get("ROLLOUT_SEEDS", "25")))  # set it higher for a longer search
CLOSES = ["2027-01-04T16:00", "2027-01-04T17:00", "2027-01-28T12:00"]


def deploy(world, model, replicas=4, enabled=None, **spec):
    rollout = {"enabledReplicas": enabled}
    return world.workload("chat", replicas, model=model, rollout=rollout, **spec)


def running(replicas=4, gpus=5, **spec):
    return deploy(ServingWorld(a=gpus).pool(), "v1", replicas, **spec).settle().watch()


def surging(replicas=4, **spec):
    world = deploy(running(replicas, replicas + 1, **spec), "v2", replicas, **spec).run(30)
    assert (world.models(), world.drains) == ({"v1": replicas, "v2": 1}, [])
    return world


def reasons(world):
    return [drain.reason for drain in world.drains]


@pytest.mark.parametrize("replicas", [1, 4])
def test_the_old_borrower_serves_until_the_new_one_is_ready_under_any_leader(replicas):
    world = surging(replicas)
    assert world.said("Updated").message.endswith("the next goes once its replacement is ready")
    for _ in range(80):
        world.restart().run(5)
        assert len(list(world.ledger.borrowers())) <= replicas + 1
    assert (world.models(), world.fewest["chat"]) == ({"v2": replicas}, replicas)
    assert reasons(world) == [DrainReason.SPEC_CHANGED] * replicas
    assert world.said("Updated").reason == "Complete"


def test_a_spec_that_fails_costs_no_replica_and_is_tried_three_times():
    world = surging()
    world.broken = lambda pod: pod.model == "v2"
    assert world.run(3600, step=10).models() == {"v1": 4}
    assert (world.fewest["chat"], reasons(world)) == (4, [DrainReason.UNHEALTHY] * 3)
    assert (world.said("Updated").reason, world.progress["chat"].halted) == ("Halted", True)


@pytest.mark.parametrize(("replicas", "then"), [(4, "v2"), (1, "v1")])
def test_after_a_failure_and_with_no_gpu_left_only_the_last_replica_stays(replicas, then):
    world = surging(replicas)
    world.update(world.starts[-1].name, failed=True)
    world.tenant("job", 1, node="a").run(600)
    assert world.models() == {then: replicas}


def test_a_rollout_drains_first_once_a_tenant_has_taken_the_free_gpu():
    world = surging().tenant("job", 1)
    assert world.think() == [DrainReason.TENANT_RECLAIM]
    world.run(10).run(5).bind("job", "a")
    assert (world.run(600).models(), world.fewest["chat"]) == ({"v2": 4}, 3)


def test_a_surge_displaces_nobody_and_starts_past_no_limit():
    world = running(qos="high").workload("low", 1, qos="low").settle()
    deploy(world, "v2", qos="high").run(600)
    deploy(world.node("b", 4).pool(capacity={"maxGPUs": 5}), "v3", qos="high").run(600)
    assert (reasons(world), world.most["chat"]) == ([DrainReason.SPEC_CHANGED] * 8, 4)


@pytest.mark.parametrize("capacity", [{"maxGPUs": 2}, {"reserveGPUs": 2}])
def test_a_pool_at_its_limit_rolls_out_a_spec_that_needs_other_nodes(capacity):
    world = running(2, gpus=2).pool(capacity=capacity).node("b", 2, labels={"disk": "fast"})
    term = {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    deploy(world, "v2", 2, podTemplate={"spec": {"affinity": {"nodeAffinity": required}}})
    assert (world.run(300).spread(), world.fewest["chat"], len(world.drains)) == ({"b": 2}, 1, 2)


def test_a_rollout_does_not_wait_for_the_gpu_of_a_drain_that_is_stuck():
    world = running(2).pool(capacity={"maxGPUs": 3}, preemption={"forceDelete": False})
    world.workload("other", 1).settle().workload("other", 0).think()
    (stuck,) = world.ledger.drains
    world.send(stuck)
    world.send(stuck, after=60)
    assert deploy(world, "v2", 2).run(300).models() == {"v2": 2}
    assert list(world.ledger.drains) == [stuck]


def test_a_surge_gives_its_gpu_to_any_workload_that_comes_short():
    world = surging(qos="critical").workload("low", 1, qos="low")
    world.run(20)
    assert (world.drains[0].borrower.model, reasons(world)[0]) == ("v2", DrainReason.DISPLACED)
    assert world.lent(workload="low") == 1
    assert (world.run(600).models(), len(world.drains)) == ({"v2": 4}, 5)


def test_a_lower_cap_takes_the_surge_before_a_lower_qos():
    world = running(gpus=6, qos="high").workload("low", 1, qos="low").settle()
    deploy(world, "v2", qos="high").run(30).pool(capacity={"maxGPUs": 5}).think()
    assert (world.drains[0].borrower.model, world.lent(workload="low")) == ("v2", 1)


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (lambda world: deploy(world, "v2", 0), {}),
        (lambda world: deploy(world, "v2", 2), {"v1": 2, "v2": 1}),
        (lambda world: deploy(world, "v2", 5), {"v1": 4, "v2": 1}),
        (lambda world: deploy(world, "v2", enabled=0), {"v1": 4}),
        (lambda world: deploy(world, "v1"), {"v1": 4}),
        (lambda world: deploy(world, "v3"), {"v1": 4}),
    ],
)
def test_an_edit_meanwhile_keeps_the_surge_only_if_it_is_still_of_use(edit, left):
    world = edit(surging())
    world.think()
    assert world.models() == left


def test_a_surge_that_is_abandoned_is_not_mistaken_for_the_replica_before_it():
    world = running().pool(preemption={"gracePeriod": "5s"}).run(65)
    deploy(deploy(world, "v2").run(30), "v3").run(600)
    assert (world.models(), world.fewest["chat"]) == ({"v3": 4}, 4)


def test_stages_are_raised_and_lowered_with_every_replica_serving():
    world = running()
    for enabled in (1, 3, 1, 0, 4):
        models = deploy(world, "v2", enabled=enabled).run(400).models()
        assert (models["v1"], models["v2"]) == (4 - enabled, enabled)
    assert (world.fewest["chat"], len(world.starts)) == (4, 1 + 2 + 2 + 1 + 4)


def test_the_surge_is_one_above_what_an_autoscaler_or_a_hub_wants():
    scaling = {"autoscaling": {"minReplicas": 2}}
    world = deploy(running(8, 8, **scaling), "v2", 8, **scaling).run(300)
    assert (world.models(), world.fewest["chat"], world.most["chat"]) == ({"v2": 2}, 2, 3)

    world = ServingWorld(a=8).pool()
    for model in ("v1", "v2"):
        share = Allowlist(("*",)).judge([{"name": "chat", "model": model, "replicas": 2}])
        world.core.observe_sync(SyncState(("*",), share, Connection.CONNECTED))
        world.run(300)
    assert (world.models(), world.most["chat"], len(world.starts)) == ({"v2": 2}, 3, 4)


def under_quota(quota, replicas, gpus=8, **spec):
    world = deploy(ServingWorld(a=gpus).pool(), "v1", replicas, **spec)
    world.quota = quota
    return world.run(120).watch()


@pytest.mark.parametrize(
    ("quota", "replicas", "gpus"),
    [(2, 4, 8), (2, 2, 8), (2, 2, 2), (1, 1, 8), (1, 4, 8), (4, 4, 5)],
)
def test_under_a_full_quota_a_rollout_drains_first_and_is_not_halted(quota, replicas, gpus):
    world = deploy(under_quota(quota, replicas, gpus), "v2", replicas)
    for _ in range(100):
        assert world.run(5).said("Updated").reason != "Halted"
        assert not world.said("ReplicaFailure") or quota < replicas
    assert (world.models(), world.fewest["chat"]) == ({"v2": quota}, quota - 1)
    assert reasons(world) == [DrainReason.SPEC_CHANGED] * quota
    assert world.said("Updated").reason == "Complete"


def test_nor_is_it_halted_when_the_new_replica_is_ready_while_an_old_one_is_being_created():
    world = deploy(under_quota(2, 4), "v2")
    think = world.think

    def think_and_start(after=0):
        think(after)
        if any(each.model == "v1" and not each.uid for each in world.replicas()):
            for new in [each for each in world.replicas() if each.uid and not each.ready]:
                world.update(new.name, ready=True)
                think()

    world.think = think_and_start
    assert world.run(900).models() == {"v2": 2}


def test_nor_is_it_halted_when_the_new_replica_is_ready_before_the_next_try():
    world = under_quota(2, 4)
    world.start_takes, think, reasons = 0, world.think, set()

    def think_and_look(after=0):
        think(after)
        reasons.add(world.said("Updated").reason)

    world.think = think_and_look
    deploy(world, "v2").run(120)
    assert reasons == {"Replacing", "Complete"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gpus": 8}, "needs 8"),
        ({"podTemplate": {"spec": {"nodeSelector": {"zone": "b"}}}}, "podTemplate"),
    ],
)
def test_a_rollout_with_no_place_says_why(change, cause):
    world = deploy(running(), "v1", **change).run(60)
    assert world.drains == []
    assert cause in world.said("Updated").message.partition("node cannot give: ")[2]


def test_nor_is_it_halted_by_a_plan_in_which_a_missing_replica_is_tried_again():
    world = deploy(under_quota(2, 4), "v2")
    world.think(after=15)
    for start in world.starts:
        world.act(world.core.create_refused(start, world._refusal(start), world.now, 0))
    assert world.think(after=15) == []
    assert world.said("Updated").reason == "Replacing"


@pytest.mark.parametrize(("quota", "replicas"), [(2, 4), (2, 2), (1, 1)])
def test_nothing_is_drained_for_a_spec_that_the_quota_cannot_admit_until_it_is_raised(
    quota, replicas
):
    world = deploy(under_quota(quota, replicas, 16), "v2", replicas, gpus=2).run(900)
    assert (world.models(), world.drains) == ({"v1": quota}, [])
    assert world.said("Updated").message.startswith("the present spec has no room in a Resource")
    assert world.progress["chat"].halted
    world.quota = 2 * replicas + 1
    assert world.run(900).models() == {"v2": replicas}


def test_in_a_full_pool_the_stable_spec_comes_back_and_a_raised_quota_resumes_the_rollout():
    world = under_quota(0, 2, 2)
    world.counted = lambda pod: pod.model == "v2"  # as if it named another PriorityClass
    deploy(world.run(120).watch(), "v2", 2).run(3600)
    assert (world.models(), len(world.drains), world.fewest["chat"]) == ({"v1": 2}, 1, 1)
    world.quota = 2
    assert world.run(600).models() == {"v2": 2}


def test_a_lone_replica_in_a_full_pool_stays_until_a_dry_run_has_shown_room_for_a_larger_one():
    world = under_quota(1, 1, gpus=1)
    assert deploy(world, "v2", 1, memory="20Gi").run(600).drains == []
    assert world.said("Updated").reason == "Halted"
    world.quota = 2
    assert world.run(120).models() == {"v2": 1}


def test_but_not_for_long_if_no_answer_comes():
    world = deploy(running(1, gpus=1), "v2", 1, memory="20Gi")
    assert (world.think(), world.think(after=20)) == ([], [DrainReason.SPEC_CHANGED])


def test_a_drain_that_frees_nothing_in_the_quota_is_not_repeated():
    world = under_quota(2, 4).workload("other", 0)
    world.counted = lambda pod: pod.model != "v1"
    deploy(world.workload("other", 2).run(200).watch(), "v2").run(3600)
    assert (world.models(), len(world.drains)) == ({"v1": 4}, 1)


def test_the_room_that_a_rollout_frees_in_a_quota_does_not_go_to_another_workload():
    world = under_quota(1, 1).workload("another", 1, qos="high").run(60)
    assert deploy(world, "v2", 1).run(300).models() == {"v2": 1}


def edit_at_random(world, pick, spec, pool):
    match pick.randrange(7):
        case 0 | 1:
            spec["model"] = f"v{pick.randrange(4)}"
        case 2:
            spec["enabled"] = pick.choice([None, None, 0, 1, 2])
        case 3:
            pool["preemption"] = {"gracePeriod": f"{pick.randrange(1, 60)}s", "cooldown": "0s"}
        case 4:
            close = {"start": pick.choice(CLOSES), "end": "2027-02-01T00:00"}
            pool["schedule"] = {"blackouts": [close] * pick.randrange(2)}
        case 5:
            world.node(f"n{len(world.nodes)}", pick.choice([1, 4]))
        case 6:
            world.restart().think()
    deploy(world.pool(**pool), **spec)


def comes_to_rest(world):
    world.run(3600, step=20)
    changes = len(world.drains), {each.name for each in world.ledger.live.values()}
    world.run(1500, step=30)
    return changes == (len(world.drains), {each.name for each in world.ledger.live.values()})


@pytest.mark.parametrize("seed", SEEDS)
def test_with_a_free_gpu_no_edit_costs_a_ready_replica(seed):
    pick = random.Random(seed)
    spec, pool = {"model": "v1", "replicas": (replicas := pick.randint(1, 5))}, {}
    world = running(replicas, replicas + 1)
    world.broken = lambda pod: pod.model == "v3"
    for _ in range(12):
        edit_at_random(world, pick, spec, pool)
        world.run(pick.choice([5, 15, 40, 70, 200]))
    assert comes_to_rest(world.pool(**{**pool, "schedule": {}}))
    assert (world.fewest["chat"], len(world.replicas())) == (replicas, replicas)
    assert world.most["chat"] <= replicas + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_happens_there_is_no_loop_and_at_most_one_replica_too_many(seed):
    pick = random.Random(seed)
    spec, pool, other = {"model": "v1", "replicas": pick.randint(1, 5)}, {}, 0
    world = running(spec["replicas"], pick.randint(2, 6))
    for number in range(25):
        match pick.randrange(9):
            case 0:
                spec["replicas"] = pick.randint(0, 5)
            case 1:
                other = pick.randint(0, 3)
                world.workload("other", other, qos=pick.choice(["low", "medium", "high"]))
            case 2:
                world.quota = pick.choice([2, 3, 4, 99])
            case 3:
                pool["capacity"] = {"maxGPUs": pick.randint(2, 9)}
            case 4 if world.tenants:
                world.remove(next(iter(world.tenants)))
            case 4:
                world.tenant(f"job-{number}", 1, node=pick.choice(sorted(world.nodes)))
        edit_at_random(world, pick, spec, pool)
        world.think()
        world.most.clear()
        world.run(pick.choice([5, 15, 40, 70, 200]))
        assert world.most["chat"] <= spec["replicas"] + 1
        assert world.most["other"] <= other + 1
    world.quota = 99
    assert comes_to_rest(world.pool(**{**pool, "schedule": {}}))
    assert len(world.replicas()) <= spec["replicas"]
    if spec.get("enabled") is None:
        assert set(world.models()) <= {spec["model"]}
