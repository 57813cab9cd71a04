"""Pods, claims, slices and classes that change, in whatever order their watches show it."""

import random
from itertools import chain

import pytest

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.devices import claim, request, template, with_claims
from tests.support import dra, kueue_objects, scheduler_objects
from tests.support.dra import ATTRIBUTES, DraWorld, claimant, uuid_in

REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def seconds_until_drain(world, most=900):
    start = world.now
    while not world.ledger.drains and world.now - start < most:
        world.think(after=1 if world.now - start < 30 else 10)
    return world.now - start if world.ledger.drains else None


def causes(world):
    return [each.cause.why.name for each in world.drains]


def test_extended_resource_tenant_being_bound_does_not_clear_the_node():
    world = DraWorld(a=4).put(devices.device_class(extendedResourceName=NVIDIA_GPU))
    world.workload("chat", 3).settle().put(objects.tenant("job", 1)).think()
    world.allocate("made", "a/gpu-3", pods=["uid-job"]).think()  # the pod's status comes next
    assert causes(world) == []


def test_extended_resource_tenant_is_drained_for_at_once():
    world = DraWorld(a=2).put(devices.device_class(extendedResourceName=NVIDIA_GPU)).lent_in_full()
    world.refused(objects.tenant("job", 1))
    assert seconds_until_drain(world) == 0


def migrated():
    node, cards = with_claims(objects.node("a", 2))
    for part in ("capacity", "allocatable"):
        node["status"][part][NVIDIA_GPU] = "0"
    return node, cards


def test_a_node_whose_device_plugin_left_a_zero_is_lent():
    assert DraWorld().put(*migrated()).lent_in_full().lent() == 2


def test_a_claim_that_is_made_anew_is_judged_anew():
    world, wrong = DraWorld(a=2).lent_in_full(), claim("mine", request(3))
    assert world.put(wrong).refused(claimant("job", wrong)) == []
    world.think(after=5)
    world.delete(wrong)
    world.think(after=1)
    world.put(claim("mine", request(1)))
    assert seconds_until_drain(world) is not None


def test_a_template_that_is_made_anew_is_judged_anew():
    def made(count):
        each = template("gpus-1", request(count))
        each["metadata"]["namespace"] = scheduler_objects.NAMESPACE
        return each

    world = DraWorld(a=2).lent_in_full().put(made(3))
    world.put(*with_claims(kueue_objects.job("queued", count=1, gpus=1))).think(after=5)
    world.delete(made(3))
    world.put(made(1))
    assert seconds_until_drain(world) is not None


def test_a_slice_that_no_node_owns_wakes_a_tenant():
    asked = template("asked", request(1), request(name="nic", deviceClassName=dra.NIC))
    world = DraWorld(a=2).lent_in_full().put(dra.nic_class(), asked)
    assert world.refused(claimant("job", asked)) == []
    world.put(dra.nics("", 0))
    assert seconds_until_drain(world) is not None


def test_a_pod_with_one_of_two_claims_allocated_still_waits():
    gpus, nic = claim("gpus", request(1)), claim("nic", request(deviceClassName=dra.NIC))
    world = DraWorld(a=2).lent_in_full().put(dra.nic_class(), dra.nics("a", 0), gpus, nic)
    world.allocate("nic", "a/nic-0", pods=["uid-job"], driver=dra.NIC)
    world.refused(claimant("job", nic, gpus))
    assert seconds_until_drain(world) is not None


def plugin_world():
    world = DraWorld().put(objects.node("a", 2), dra.nic_class(), dra.nics("a", 0))
    return world.pool().lent_in_full()


def test_a_nic_claim_seen_to_go_before_its_pod_drains_nothing():
    world, nic = plugin_world(), claim("nic", request(deviceClassName=dra.NIC))
    world.put(nic).allocate("nic", "a/nic-0", pods=["uid-job"], driver=dra.NIC)
    world.put(claimant("job", nic, nodeName="a")).think()
    assert (world.lent(), causes(world)) == (2, [])
    world.delete(nic)
    world.think()
    assert causes(world) == []


def test_a_pool_that_does_not_select_a_node_takes_nothing_from_one_that_does():
    world = DraWorld(a=2).lent_in_full().put(devices.device_class("other"))
    world.pool("elsewhere", deviceClassName="other", precedence=10, nodeSelector={"zone": "far"})
    assert (world.settle(after=900).lent(), causes(world)) == (2, [])


def test_a_remote_card_that_does_not_match_is_no_room():
    other = devices.gpu("x", 0)
    other["attributes"]["productName"] = {"string": "Tesla T4"}
    world = DraWorld(a=2, cpu=0).put(devices.resource_slice("", [other])).lent_in_full()
    asked = template("asked", request(1, f"{ATTRIBUTES}.productName != 'Tesla T4'"))
    world.put(asked).refused(claimant("job", asked))
    assert seconds_until_drain(world) == 0


def test_pods_that_share_a_claim_keep_its_devices_once():
    world, shared = DraWorld(a=8), claim("shared", request(2))
    world.put(shared).refused(*(claimant(name, shared) for name in "xyz"))
    assert world.lent_in_full().gpus()["kept"] == 2


@pytest.mark.parametrize("seed", range(20))
def test_random_history(seed):
    """A tenant that would fit is served, nothing flaps, and nothing is left."""
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 6) for name in "abc"}
    world, running, taken = DraWorld(**sizes).workload("chat", 100, gpus=rng.choice([1, 2])), [], {}
    world.settle()

    def leave(pod, made):
        for each in rng.sample([pod, made], 2):
            world.delete(each)
            world.think()
        taken.pop(pod["metadata"]["name"], None)

    for n in range(10):
        if running and rng.random() < 0.4:
            leave(*running.pop(rng.randrange(len(running))))
            world.settle()
        count, kind, name = rng.randint(1, 3), rng.randrange(3), f"p{n}"
        node = rng.choice("abc")
        picks = rng.sample(range(6), 4)
        asked = request(count, uuid_in(node, *picks)) if kind == 1 else request(count)
        made = claim(name, asked, constraints=[dra.SAME_ROOT] * (kind == 2))
        groups = [
            [f"{each}/gpu-{i}" for i in ids if i < size]
            for each, size in sizes.items()
            for ids in ([range(6)], [picks] * (each == node), [(0, 1), (2, 3), (4, 5)])[kind]
        ]

        def room(held, groups=groups, count=count):
            free = ([each for each in group if each not in held] for group in groups)
            return next((each[:count] for each in free if len(each) >= count), None)

        def held():
            claims = world.ledger.catalog.claims.values()
            return {d.partition("/")[2] for each in claims for d in each.devices}

        could, was_free, before = room({*chain(*taken.values())}), room(held()), len(world.drains)
        pod = claimant(name, made)
        for each in rng.sample([made, pod | {"status": REFUSED}], 2):
            world.put(each).think()
        world.think(after=3)
        assert bool(could and not was_free) == (len(world.drains) > before)
        world.settle()
        got = room(held())
        assert bool(could) == bool(got)
        if got:
            taken[name] = got
            world.allocate(name, *got, pods=[f"uid-{name}"]).think()
            world.put(pod := claimant(name, made, nodeName=got[0][0]))
            running.append((pod, made))
        else:
            leave(pod, made)
        world.settle(after=60)
    for each in running:
        leave(*each)
    world.remove("chat").settle(after=100).settle(after=100)
    inner, catalog = world.core.observed._devices, world.ledger.catalog
    assert not (inner._waiting or inner._users or inner._reserved)
    assert not (catalog.claims or catalog.allocated or catalog.leaving or world.reclaim.tenants)


def test_an_unclear_claim_reaches_a_lent_node_that_has_a_free_device():
    world = DraWorld(a=3).workload("chat", 2).settle()
    node = objects.node("b", 2)
    node["metadata"]["labels"]["gpupoold.dev/lend"] = "false"
    asked = template("asked", request(1, f"isURL({ATTRIBUTES}.type)"))
    world.put(*with_claims(node), asked).refused(claimant("job", asked))
    assert seconds_until_drain(world, 3600) is not None


def test_borrowers_outlast_slices_that_are_not_listed_yet():
    """As after a restart: the required watches are synced, and DRA's are not."""
    before = DraWorld(a=2).lent_in_full()
    world = DraWorld().watches(devices_listed=False).workload("chat", 100)
    world.put(next(with_claims(objects.node("a", 2))))
    for each in before.ledger.live.values():
        world.observe(None, each)
    world.think(after=1)
    assert causes(world) == []


def test_plugin_borrowers_outlast_claims_that_are_not_listed_yet():
    world = plugin_world().watches(devices_listed=False)
    world.put(claimant("job", claim("nic"), nodeName="a")).think(after=1)
    assert causes(world) == []
