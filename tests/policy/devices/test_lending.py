"""What a DRA pool counts and lends."""

import pytest

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from gpupoold.policy.reasons import Why
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.devices import CLASS, gpu, request, resource_slice, template
from tests.support import dra
from tests.support.dra import DraWorld, claimant

TAINT = {"key": "gpu.nvidia.com/xid", "effect": "NoSchedule"}


def skipped(world, pool="pool"):
    return {
        name: node.skip.why for name, node in world.view().pools[pool].nodes.items() if node.skip
    }


def test_limits_hold_as_in_any_pool():
    world = DraWorld(a=4, b=4).allocate("job", "a/gpu-1", "a/gpu-3")
    assert world.lent_in_full(gpuModel="H100").gpus() == {"tenant": 2, "lent": 6}
    assert world.pool(deviceClassName=CLASS, capacity={"reserveGPUs": 2}).settle().lent() == 4
    assert world.pool(deviceClassName=CLASS, capacity={"maxGPUs": 1}).settle().lent() == 1


def test_a_pool_selects_by_product_although_no_label_has_it():
    world = DraWorld(a=2, b=0).put(resource_slice("b", [gpu("b", 0, "NVIDIA-L4")]))
    world.pool(deviceClassName=CLASS, nodeSelector={"nvidia.com/gpu.product": "L4"})
    assert {each.node for each in world.lent_in_full().ledger.live.values()} == {"b"}


def test_a_device_counts_as_lent_until_its_claim_is_deallocated():
    world = DraWorld(a=2).pool(deviceClassName=CLASS, capacity={"maxGPUs": 1}).lent_in_full()
    (name,) = world.ledger.live
    world.observe(world.ledger.live[name], None)
    world.think(after=3600)
    assert world.gpus() == {"draining": 1, "free": 1}
    world.deallocate(name)
    assert world.settle().gpus() == {"lent": 1, "free": 1}


def test_a_device_that_a_tenant_has_left_cools_down():
    world = DraWorld(a=2).pool(deviceClassName=CLASS, preemption={"cooldown": "1m"})
    world.allocate("job", "a/gpu-0").lent_in_full().deallocate("job")
    assert world.settle(59).gpus() == {"lent": 1, "cooling": 1}
    assert world.settle(2).gpus() == {"lent": 2}


@pytest.mark.parametrize(
    "tainting",
    [
        resource_slice("a", [gpu("a", 0), gpu("a", 1, taints=[TAINT]), gpu("a", 2)]),
        dra.taint_rule("rule", pool="a", device="gpu-1"),
    ],
)
def test_only_the_borrower_on_a_tainted_device_leaves_and_that_is_not_lent_again(tainting):
    world = DraWorld(a=3).lent_in_full().put(tainting)
    assert (world.think(), world.draining()) == ([DrainReason.NODE_UNAVAILABLE], ["a/gpu-1"])
    assert world.settle().settle(3600).gpus() == {"lent": 2}


def test_a_taint_that_only_informs_changes_nothing():
    informing = [gpu("a", 0, taints=[TAINT | {"effect": "None"}])]
    assert DraWorld(a=1).put(resource_slice("a", informing)).lent_in_full().lent() == 1


def test_borrowers_outlast_a_driver_that_restarts_but_not_the_loss_of_their_device():
    world = DraWorld(a=3).lent_in_full()
    world.delete(resource_slice("a", []))
    assert world.think(after=5) == []
    world.put(resource_slice("a", [gpu("a", 1), gpu("a", 2)])).think(after=60)
    assert world.draining() == ["a/gpu-0"]


def test_only_the_newest_whole_generation_of_a_pool_counts():
    def part(name, generation, slices, *indexes):
        pool = {"name": "a", "generation": generation, "resourceSliceCount": slices}
        made = resource_slice("a", (gpu("a", each) for each in indexes), pool=pool)
        return made | {"metadata": {"name": name}}

    world = DraWorld(a=4)
    assert world.put(part("one", 2, 2, 0)).gpus() == {"free": 4}
    world.put(part("two", 2, 2, 1)).think(after=3600)
    assert world.gpus() == {"free": 2}


def test_a_card_whose_partition_a_tenant_holds_is_not_lent():
    world = DraWorld(a=0).put(dra.partitioned("a", 3)).allocate("job", "a/gpu-1-mig-0")
    assert world.lent_in_full().gpus() == {"tenant": 1, "lent": 2}


def test_a_card_and_its_partitions_are_lent_by_one_pool_only():
    world = DraWorld(a=0).put(dra.partitioned("a", 2), devices.device_class("mig", "mig"))
    world.pool("slices", deviceClassName="mig").lent_in_full()
    assert (world.gpus(), world.gpus("slices")) == ({"lent": 2}, {"skipped": 4})
    assert world.remove("pool").settle().gpus("slices") == {"lent": 4}


def test_a_node_that_offers_its_cards_both_ways_is_lent_only_as_a_resource():
    world = DraWorld(a=2).lent_in_full().pool("plugin").put(objects.node("a", 2))
    world.think()
    assert skipped(world, "plugin") == {"a": Why.LENT_THROUGH_DRA}
    assert {each.pool for each in world.settle().ledger.live.values()} == {"plugin"}
    assert (world.lent(), skipped(world)) == (2, {"a": Why.ALSO_A_RESOURCE})
    world.allocate("job", "a/gpu-0")
    assert (world.settle().lent(), skipped(world, "plugin")) == (0, {"a": Why.HELD_THROUGH_DRA})


def test_nor_is_one_lent_whose_tenant_has_outlived_the_device_plugin():
    world = DraWorld(a=2).put(objects.tenant("old", 1, nodeName="a"))
    assert (world.lent_in_full().lent(), skipped(world)) == (0, {"a": Why.ALSO_A_RESOURCE})


@pytest.mark.parametrize(
    ("driver", "lent"),
    [(dra.NIC, 2), ("compute-domain.nvidia.com", 2), ("gpu.amd.com", 2), ("gpu.nvidia.com", 0)],
)
def test_a_claim_for_something_else_does_not_close_a_device_plugins_node(driver, lent):
    world = DraWorld().pool().put(objects.node("a", 2))
    world.put(claimant("job", devices.claim("other"), nodeName="a"))
    assert world.lent_in_full().lent() == 2
    assert world.allocate("other", "a/thing", driver=driver).settle().lent() == lent
    assert world.watches(no_devices="forbidden").settle().lent() == 0


def test_a_claim_with_admin_access_holds_nothing():
    world = DraWorld(a=1).put(
        devices.claim("monitor") | {"status": dra.allocated("a", adminAccess=True)}
    )
    assert world.lent_in_full().lent() == 1
    watcher = template("watcher", request(0, allocationMode="All", adminAccess=True))
    assert world.put(watcher).refused(claimant("job", watcher)) == []


def test_a_tenant_that_asks_by_an_extended_resource_is_counted_by_its_claim():
    world = DraWorld(a=2).put(devices.device_class(extendedResourceName=NVIDIA_GPU))
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "made"}}
    world.put(objects.tenant("job", 1, nodeName="a") | {"status": status})
    assert world.allocate("made", "a/gpu-0").lent_in_full().gpus() == {"tenant": 1, "lent": 1}


@pytest.mark.parametrize("created", [1, 2**33], ids=["our clock is ahead", "it is behind"])
def test_a_borrower_whose_claim_was_never_created_is_replaced(created):
    world = DraWorld(a=1).workload("chat", 1)
    world.think()
    world.update(next(iter(world.ledger.live)), created=created)
    assert world.think(after=10) == []
    assert world.think(after=5) == [DrainReason.NODE_UNAVAILABLE]


def test_a_pool_that_cannot_see_claims_gives_its_devices_back():
    world = DraWorld(a=1).lent_in_full().watches(no_devices="grant it")
    assert world.settle().lent() == 0
    assert world.watches(no_devices="", devices_listed=False).settle().lent() == 0
    assert world.watches(devices_listed=True).settle().lent() == 1
