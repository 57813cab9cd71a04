import attrs
import pytest

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.api.records import Shape, Tenant
from tests.support.world import World


def planned(replicas=1):
    world = World(a=4).pool().workload("chat", replicas)
    world.think()
    return world


def requesting(**more):
    return {"shape": Shape({"pods": 1, "cpu": 2000, NVIDIA_GPU: 1} | more)}


@pytest.mark.parametrize(
    ("fields", "part"),
    [
        ({"workload": ""}, "labels"),
        ({"workload": "other"}, "labels"),
        ({"node": ""}, "annotations"),
        ({"model": ""}, "annotations"),
        ({"revision": ""}, "annotations"),
        ({"asked_grace": 1}, "annotations"),
        ({"closes_at": 1.0}, "annotations"),
        ({"priority": 0}, "priority"),
        ({"node": "b", "bound": True}, "node"),
        (requesting(**{NVIDIA_GPU: 2}), "requests"),
        (requesting(cpu=129_000), "requests"),
    ],
)
def test_a_borrower_that_admission_has_altered_is_drained_and_its_workload_backs_off(fields, part):
    world = planned(4)
    for _ in range(100):
        for name in list(world.ledger.live):
            world.update(name, **fields)
        world.end_drains()
        world.think(after=0.1)
    assert len(world.starts) == 4 + 1
    assert {drain.reason for drain in world.drains} == {DrainReason.UNHEALTHY}
    assert f"changed the pod's {part}; exempt namespace ours" in world.statuses["chat"].last_error
    assert world.settle(after=10).lent() == 4


@pytest.mark.parametrize("fields", [requesting(cpu=3000, memory=1 << 30), {"grace": 60}])
def test_a_sidecar_that_fits_and_a_longer_grace_period_are_welcome(fields):
    world = planned()
    world.update(world.starts[0].name, **fields)
    assert world.settle().drains == []


@pytest.mark.parametrize("field", ["workload", "revision"])
def test_a_borrower_whose_labels_or_annotations_are_overwritten_later_is_drained(field):
    world = planned().settle()
    world.update(world.starts[0].name, **{field: ""})
    assert [drain.reason for drain in world.drains] == [DrainReason.UNHEALTHY]


@pytest.mark.parametrize(
    ("differs", "ours"), [({}, True), ({"priority": 0}, True), ({"shape": Shape({}, "x")}, False)]
)
def test_a_pod_admitted_without_its_owner_is_ours_by_its_name_and_namespace(differs, ours):
    world = planned()
    (start,) = world.ledger.live.values()
    pod = Tenant("uid", start.name, start.shape, "a", priority=start.priority)
    world.observe(None, pod := attrs.evolve(pod, **differs))
    assert [drain.borrower.uid for drain in world.ledger.drains.values()] == ["uid"] * ours
    world.observe(pod, leaving := attrs.evolve(pod, terminating=True))
    world.observe(leaving, None)
    assert not world.ledger.drains
    assert world.ledger.nodes["a"].spare[NVIDIA_GPU] == (4 if ours else 3)


def test_a_tenant_that_already_had_a_planned_name_stays_a_tenant():
    world = planned()
    (start,) = world.ledger.live.values()
    pod = Tenant("uid", start.name, start.shape, "a")
    world.ledger.tenant_changed(None, pod, 0)
    world.observe(pod, attrs.evolve(pod, growing=True))
    assert (world.drains, list(world.ledger.nodes["a"].tenants)) == ([], ["uid"])


def test_a_borrower_that_is_orphaned_becomes_a_tenant():
    world = planned().settle()
    (was,) = world.ledger.live.values()
    world.observe(was, Tenant(was.uid, was.name, was.shape, "a", priority=was.priority))
    assert (world.drains, list(world.ledger.nodes["a"].tenants)) == ([], [was.uid])
