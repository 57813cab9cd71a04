"""The record of each tenant that meets a borrower."""

import attrs
import pytest

from gpupoold.api.records import Waiting
from gpupoold.api.records.waits import MOST_DRAINS, MOST_PODS
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.scheduled_world import ScheduledWorld
from tests.support.world import MONDAY_NOON, NEVER

NOMINATED = Waiting(verdict="Unschedulable", nominated="a")


def owned(made, kind, name):
    owner = {"kind": kind, "name": name, "uid": "owner", "controller": True}
    return made | {"metadata": made["metadata"] | {"ownerReferences": [owner]}}


def bound(pod, node="a"):
    return pod | {"spec": pod["spec"] | {"nodeName": node}, "status": {"phase": "Running"}}


def drain(world, seconds):
    world.think(after=seconds)
    world.end_drains()
    world.think()


def record(world):
    world.think()
    [only] = world.waited
    return only.wait


def times(wait):
    return wait.waited_seconds, wait.ours_seconds, [each.took_seconds for each in wait.drains]


@pytest.mark.parametrize("victim_first", [True, False])
def test_the_schedulers_victims_are_those_of_the_tenant_that_it_nominates(victim_first):
    world = ScheduledWorld(a=2)
    victim = next(iter(world.ledger.live))
    steps = [
        lambda: world.tenant("job", 1, waiting=NOMINATED),
        lambda: world.update(victim, preempted=True, deleting=True),
    ]
    for step in reversed(steps) if victim_first else steps:
        step()
        world.think()
    drain(world, 4)
    world.think(after=1)
    world.bind("job", "a")

    wait = record(world)
    assert str(wait) == "pod /job got its room after 5s; lending caused 4s of that, with 1 drain"
    [each] = wait.drains
    assert (each.borrower, each.workload, each.node) == (victim, "chat", "a")
    assert (each.began_by, each.reason, each.took_seconds) == ("scheduler", "TenantReclaim", 4)
    assert world.waited[0].pools == {"pool": "pool"}


def test_a_preemption_that_is_over_before_the_next_step_is_recorded():
    world = ScheduledWorld(a=1).tenant("job", 1, waiting=NOMINATED)
    world.update(*world.ledger.live, preempted=True, deleting=True)
    world.now += 2
    world.end_drains()
    world.bind("job", "a")
    assert [(each.began_by, each.took_seconds) for each in record(world).drains] == [
        ("scheduler", 2)
    ]


def test_so_is_a_drain_of_our_own():
    world = ScheduledWorld(a=1).tenant("job", 1)
    world.act(world.core.reclaim(world.now).actions)
    world.now += 2
    world.end_drains()
    world.bind("job", "a")
    assert times(record(world)) == (2, 2, [2])


def test_a_drain_is_over_once_its_pod_has_ended_since_the_scheduler_then_binds():
    world = ScheduledWorld(a=1).tenant("job", 1)
    world.think()
    world.think(after=2)
    world.update(*world.ledger.drains, deleting=True, failed=True)
    world.bind("job", "a")
    assert times(record(world)) == (2, 2, [2])


def test_patience_before_a_drain_is_ours_and_the_schedulers_delay_after_it_is_not():
    world = ScheduledWorld(a=1).tenant("job", 1, waiting=Waiting())
    world.think()
    world.think(after=3)
    drain(world, 2)
    world.think(after=10)
    world.bind("job", "a")
    assert times(record(world)) == (15, 5, [2])
    assert (record(world).drains[0].began_by, world.waits) == ("gpupoold", [15])


def test_a_wait_behind_other_tenants_is_not_ours():
    world = ScheduledWorld(a=1).node("a", 2).tenant("first", 1, node="a").tenant("job", 2)
    assert world.think() == []
    world.think(after=600)
    world.remove("first").think()
    drain(world, 2)
    world.bind("job", "a")
    assert times(record(world)) == (602, 2, [2])


def test_a_drain_for_another_cause_counts_from_when_the_tenant_came():
    world = ScheduledWorld(a=1)
    world.workload("chat", 0).think()
    world.think(after=20)
    world.tenant("job", 1).think()
    drain(world, 5)
    world.bind("job", "a")
    assert (times(record(world)), record(world).drains[0].reason) == ((5, 5, [25]), "ScaleDown")
    assert world.waits == []  # the histogram counts only reclaims


def test_a_tenant_that_gives_up_is_recorded_but_not_in_the_histogram():
    world = ScheduledWorld(a=1).tenant("job", 1)
    world.think()
    world.think(after=7)
    world.remove("job")
    assert (times(record(world)), record(world).bound, world.waits) == ((7, 7, [None]), False, [])


def test_a_back_off_is_ours_once_it_ends_in_a_drain():
    world = ScheduledWorld(a=1).tenant("job", 1)
    world.think()
    drain(world, 2)
    world.settle(after=15).settle(after=45)  # its room has stood free for a minute
    assert world.lent() == 1
    assert world.think(after=1000) == ["TenantReclaim"]
    drain(world, 3)
    world.bind("job", "a")
    assert times(record(world)) == (1065, 1005, [3, 2])


def test_a_victim_that_is_stuck_is_still_waited_for():
    world = ScheduledWorld(a=1).pool(preemption={"forceDelete": False})
    [victim] = world.ledger.live
    world.tenant("job", 1, waiting=NOMINATED).update(victim, preempted=True, deleting=True)
    world.think()
    world.send(victim, after=40)
    assert world.ledger.drains[victim].stuck
    world.think()
    drain(world, 60)
    world.bind("job", "a")
    assert times(record(world)) == (100, 100, [100])


@pytest.mark.parametrize("gpus", [1, 9], ids=["free room", "no room at all"])
def test_a_tenant_that_no_borrower_is_in_the_way_of_has_no_record(gpus):
    world = ScheduledWorld(a=2).node("a", 3).tenant("job", gpus)
    world.think()
    world.workload("chat", 1).think()
    drain(world, 5)
    world.remove("job").think()
    assert (len(world.drains), world.waited) == (1, [])


@pytest.mark.parametrize(
    ("labels", "jobs"),
    [
        ({}, ("owner",)),
        ({"jobset.sigs.k8s.io/jobset-name": "bert", "job-name": "owner"}, ("owner", "bert")),
        ({"training.kubeflow.org/job-name": "bert"}, ("owner", "bert")),
        ({"ray.io/cluster": "bert"}, ("owner", "bert")),
        ({"volcano.sh/job-name": "bert"}, ("owner", "bert")),
    ],
)
def test_a_pods_record_names_its_job(labels, jobs):
    pod = owned(o.pod("worker", 1, labels=labels), "Job", "owner")
    world = ScheduledWorld(a=1).put(pod)
    world.drained()
    wait = record(world.delete(pod))
    assert (wait.pods, wait.controller, wait.jobs) == (("worker",), "Job/owner", jobs)


def test_a_large_gang_has_one_record_of_bounded_size():
    pods = [owned(o.volcano_pod("big", i, 1), "K" * 5000, "n" * 5000) for i in range(40)]
    world = ScheduledWorld(a=20, b=20).put(o.volcano_group("big", 40, 40), *pods)
    world.drained()
    slow = world.drains[-1].borrower.name
    world.end_drains(*(world.ledger.drains.keys() - {slow}))
    drain(world, 9)

    wait = record(world.put(*(bound(pod, "ab"[i % 2]) for i, pod in enumerate(pods))))
    assert (wait.bound, wait.drain_count, wait.drains[0].borrower) == (True, 40, slow)
    assert (len(wait.drains), len(wait.pods), len(wait.controller)) == (MOST_DRAINS, MOST_PODS, 317)
    assert (wait.ours_seconds, wait.jobs[0]) == (13, "big")


def queued_job():
    job = k.kueue_workload("job-bert-1f0c2", 2, o.pod_spec(1), required=k.HOST)
    return owned(job, "Job", "bert")


def test_a_queued_job_has_one_record_from_before_its_pods_until_they_are_bound():
    job = queued_job()
    world = ScheduledWorld({"a": {k.HOST: "a"}}, a=2).put(job)
    world.think()
    drain(world, 2)
    world.put(k.admitted(job, ready=False)).think(after=8)
    pods = [k.kueue_pod("job-bert-1f0c2", index, 1, gated=True) for index in range(2)]
    world.put(*pods).think(after=1)

    wait = record(world.put(*map(bound, pods)))
    assert (times(wait), wait.controller, wait.bound) == ((11, 2, [2, 2]), "Job/bert", True)
    assert wait.pods == ("job-bert-1f0c2-0", "job-bert-1f0c2-1")
    assert world.waited[0].since == MONDAY_NOON - 3600


def test_the_time_that_room_is_kept_for_a_deleted_job_is_no_part_of_its_wait():
    world = ScheduledWorld({"a": {k.HOST: "a"}}, a=2).put(queued_job())
    world.think()
    drain(world, 2)
    world.delete(queued_job()).think(after=1)
    world.think(after=15)
    assert (times(record(world)), world.waited[0].ago) == ((3, 2, [2, 2]), 15)
    assert (record(world).bound, record(world).jobs) == (False, ("job-bert-1f0c2", "bert"))


def test_a_job_that_has_run_before_has_not_waited_since_its_creation():
    job = queued_job()
    job["status"]["conditions"].append(o.condition("Requeued", "True", "Preempted"))
    world = ScheduledWorld({"a": {k.HOST: "a"}}, a=2).put(job)
    world.think()
    world.delete(job).think()
    world.think(after=15)
    assert [each.since for each in world.waited] == [0]


def test_siblings_that_wait_for_the_same_node_each_have_a_record():
    world = ScheduledWorld(a=2)
    for name in "xy":
        world.tenant(name, 1, waiting=attrs.evolve(NEVER, owner="job"))
    world.think()
    drain(world, 2)
    for name in "xy":
        world.bind(name, "a")
    world.think()
    assert {e.wait.pods: e.wait.ours_seconds for e in world.waited} == {("x",): 2, ("y",): 2}
