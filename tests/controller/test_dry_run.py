"""A dry run reports the drains that the operator makes."""

import json

import attrs
import pytest

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Requirement, Shape
from gpupoold.controller.dry_run.imaginary import IMAGINARY, DryRunCore
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.proxy import Proxy
from tests.support.world import World

ON_A = Shape({NVIDIA_GPU: 2}, node_selector=(Requirement("metadata.name", "In", ("a",)),))


@pytest.mark.parametrize("flags", [(), ("--dry-run",)], ids=["the operator", "its dry run"])
async def test_each_tenant_costs_the_same_drains(cluster, flags):
    def on(name):
        return {"nodeSelector": {"kubernetes.io/hostname": name}}

    def drains():
        return [line["reason"] for line in operator.lines("would drain" if flags else "drain")]

    async def costs(count, lent):
        await eventually(lambda: operator.metric("gpupoold_gpus", state="lent"), lent)
        await eventually(drains, ["TenantReclaim"] * count)

    cooling = pool(preemption={"cooldown": "1h"})
    await cluster.create(node("a", 8), node("b", 8), cooling, workload(replicas=16))
    operator = await cluster.operator(*flags, overlay={"operator": {"reclaim": {"patience": "1s"}}})
    await costs(0, lent=16)
    if not flags:
        await cluster.lent(16)

    # One that kube-scheduler places, and one that asks only for CPU.
    await cluster.running(first := await cluster.create(tenant("first", 2, **on("a"))))
    await costs(2, lent=14)
    cpu = tenant("cpu", 0, requests={"cpu": "114"}, **on("b"))
    await cluster.running(await cluster.create(cpu))
    await costs(3, lent=13)

    # One whose scheduler says nothing.
    await cluster.create(tenant("slow", 1, schedulerName="other", **on("a")))
    await costs(4, lent=12)

    # One that finds GPUs in their cooldown, but in a dry run can have the node that it prefers.
    await cluster.delete(first, 0)
    await eventually(lambda: operator.metric("gpupoold_gpus", state="cooling"), 2)
    b = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["b"]}
    preferred = [{"weight": 100, "preference": {"matchExpressions": [b]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    second = await cluster.create(tenant("second", 2, affinity=affinity))
    assert await cluster.running(second) == ("b" if flags else "a")
    await eventually(lambda: operator.metric("gpupoold_gpus", state="tenant"), 2)
    await costs(4, lent=12)


async def test_a_dry_run_from_files_reads_no_crd_and_writes_nothing(cluster, tmp_path):
    file = tmp_path / "pool.yaml"
    file.write_text(json.dumps(pool(capacity={"maxGPUs": 3})))
    await cluster.create(node("a", 4))
    async with Proxy(cluster.plane) as proxy:
        operator = await cluster.operator("--dry-run", "-f", file, kubeconfig=proxy.kubeconfig())
        await eventually(lambda: len(operator.lines("would lend")), 3)

        await cluster.running(await cluster.create(tenant("job", 3)))

        await eventually(lambda: len(operator.lines("would drain")), 2)
        await eventually(lambda: operator.metric("gpupoold_gpus", state="lent"), 1)
    assert {line["reason"] for line in operator.lines("would drain")} == {"TenantReclaim"}
    assert await cluster.items("v1", "Pod", NAMESPACE) == []
    for call in proxy.calls:
        assert (
            call.method == "GET" or call.path.endswith("reviews") or call.query["dryRun"] == "All"
        )
    assert not [call for call in proxy.calls if "gpupool" in call.path]


@pytest.fixture
def world(monkeypatch):
    """Node a is lent whole, and node b is free."""
    monkeypatch.setattr("tests.support.world.Core", DryRunCore)
    world = World(a=4).pool().workload("chat", 4).settle().node("b", 4)
    for borrower in list(world.ledger.live.values()):
        world.observe(borrower, attrs.evolve(borrower, uid=IMAGINARY))
    return world


@pytest.mark.parametrize(
    ("change", "drains"),
    [
        (lambda w: w, 0),
        (lambda w: w.tenant("other", 3, node="b"), 2),
        (lambda w: w.node("b", 4, cordoned=True), 2),
        (lambda w: w.change("job", shape=ON_A), 2),
    ],
    ids=["free", "too full", "cordoned", "not selected"],
)
def test_a_tenant_that_had_free_gpus_to_go_to_costs_no_drain(world, change, drains):
    change(world.tenant("job", 2)).think()
    world.end_drains()
    world.bind("job", "a")
    world.think()
    assert [drain.reason for drain in world.drains] == ["TenantReclaim"] * drains
    assert world.lent("a") == 2


def test_a_tenant_that_is_bound_beside_the_room_cleared_for_it_is_not_drained_for_twice(world):
    world.workload("chat", 8).think()
    for name in [each.name for each in world.ledger.live.values() if not each.uid]:
        world.observe(None, attrs.evolve(world.ledger.live[name], uid=IMAGINARY, bound=True))
    assert len(world.tenant("job", 2).think()) == 2
    world.end_drains()
    world.bind("job", "a" if world.drains[0].borrower.node == "b" else "b")
    world.think()
    assert (len(world.drains), world.lent()) == (2, 6)


def test_a_card_that_fails_is_not_blamed_on_a_tenant(world):
    assert world.node("a", 3).think(after=30) == ["OverCapacity"]
