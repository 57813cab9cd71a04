"""Which borrowers leave for a tenant's claims. Each has one card, and the newest has the last."""

import pytest

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.policy.fit.filters import why_unschedulable
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.states import State
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.devices import claim, gpu, request, resource_slice, template, with_claims
from tests.support import dra, kueue_objects, scheduler_objects
from tests.support.dra import ATTRIBUTES, SAME_ROOT, DraWorld, claimant, first_available, uuid_in

ALL = {"allocationMode": "All"}
NO_SUCH_CARD = f"{ATTRIBUTES}.productName == 'NVIDIA B200'"


def cards(*indexes, node="a"):
    return [f"{node}/gpu-{each}" for each in indexes]


def plain(name, gpus, **fields):
    return next(with_claims(objects.tenant(name, gpus, **fields)))


@pytest.fixture
def world():
    """A tenant has the fifth of six cards, so the sixth has no neighbour on its PCIe root."""
    return DraWorld(a=6).allocate("running", "a/gpu-4").lent_in_full()


@pytest.mark.parametrize(
    ("requests", "constraints", "drained"),
    [
        ([request(2)], [], cards(3, 5)),
        ([request(6)], [], []),
        ([request(1, uuid_in("a", 1, 4))], [], cards(1)),
        ([request(1, NO_SUCH_CARD)], [], []),
        ([request(1, deviceClassName="absent")], [], []),
        ([request(0, uuid_in("a", 0, 2), **ALL)], [], cards(0, 2)),
        ([request(0, **ALL)], [], []),
        ([request(0, NO_SUCH_CARD, **ALL)], [], []),
        ([first_available(request(1, NO_SUCH_CARD), request(6), request(2))], [], cards(3, 5)),
        ([request(2)], [SAME_ROOT], cards(2, 3)),
        ([request(3)], [SAME_ROOT], []),
        ([request(1)], [{"matchAttribute": "example.com/absent"}], []),
        ([request(2), request(name="more")], [SAME_ROOT | {"requests": ["gpus"]}], cards(2, 3, 5)),
        ([request(1), request(1, uuid_in("a", 5), name="last")], [], cards(3, 5)),
    ],
)
def test_exactly_the_borrowers_on_devices_that_it_can_use(world, requests, constraints, drained):
    asked = template("asked", *requests, constraints=constraints)
    assert world.put(asked).refused(claimant("job", asked)) == drained
    assert world.think(after=5) == []


def test_a_card_is_chosen_beside_the_network_card_that_it_must_match(world):
    nic = request(name="nic", deviceClassName=dra.NIC)
    asked = template("asked", request(1), nic, constraints=[SAME_ROOT])
    world.put(dra.nic_class(), dra.nics("a", 0), asked)
    assert world.refused(claimant("job", asked)) == cards(1)


def test_a_request_for_devices_that_no_node_owns_is_taken_as_met(world):
    remote = dra.nics("", 0)
    asked = template("asked", request(1), request(name="nic", deviceClassName=dra.NIC))
    assert world.put(dra.nic_class(), remote, asked).refused(claimant("job", asked)) == cards(5)


def test_one_whole_card_is_drained_for_two_partitions():
    world = DraWorld(a=0).put(dra.partitioned("a", 2), devices.device_class("mig", "mig"))
    asked = template("asked", request(2, deviceClassName="mig"))
    assert world.lent_in_full().put(asked).refused(claimant("job", asked)) == cards(1)
    world.end_drains()
    assert world.settle().lent() == 1


@pytest.mark.parametrize(
    ("tolerations", "drained"), [([], cards(0)), ([{"operator": "Exists"}], [])]
)
def test_a_tainted_device_is_room_only_for_a_tenant_that_tolerates_it(tolerations, drained):
    tainted = gpu("a", 1, taints=[{"key": "repair", "effect": "NoSchedule"}])
    world = DraWorld(a=0).put(resource_slice("a", [gpu("a", 0), tainted])).lent_in_full()
    asked = template("asked", request(1, tolerations=tolerations))
    assert world.put(asked).refused(claimant("job", asked)) == drained


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (template("asked", request(1, f"isURL({ATTRIBUTES}.type)")), "gpupoold lacks"),
        (template("asked", request(1, capacity={"requests": {"memory": "1Gi"}})), "capacity"),
        (template("asked", request(1), constraints=[{"distinctAttribute": "a/b"}]), "constraint"),
        (template("asked", *(request(name=f"r{n}") for n in range(17))), "too many requests"),
    ],
)
def test_a_claim_that_cannot_be_judged_has_one_node_cleared_and_kept(asked, cause):
    world = DraWorld(a=2, b=2, c=0).lent_in_full().put(asked)
    assert world.refused(claimant("job", asked)) in (cards(0, 1), cards(0, 1, node="b"))
    assert all(d.cause.why is Why.FOR_UNCLEAR_CLAIM and cause in str(d.cause) for d in world.drains)
    assert world.settle().gpus() == {"lent": 2, "kept": 2}


def test_such_a_claim_for_other_devices_drains_nothing(world):
    asked = template("asked", request(1, "isURL(device.driver)", deviceClassName=dra.NIC))
    assert world.put(dra.nic_class(), dra.nics("a", 0), asked).refused(claimant("job", asked)) == []


def test_tenants_that_wait_together_do_not_count_on_the_same_device(world):
    asked = template("asked", request(1, uuid_in("a", 5)))
    assert world.put(asked).refused(plain("any", 1), claimant("picky", asked)) == cards(3, 5)
    assert world.settle().gpus() == {"tenant": 1, "lent": 3, "kept": 2}


def test_pods_that_share_a_claim_need_its_devices_once_and_on_one_node():
    world, shared = DraWorld(a=2, b=2).lent_in_full(), claim("shared", request(2))
    pods = [claimant(name, shared) for name in "xyz"]
    assert len(world.put(shared).refused(*pods)) == 2
    assert len({node for each in world.reclaim.tenants.values() for node in each.placement}) == 1


def test_a_pod_whose_claim_is_allocated_can_only_go_there():
    world, shared = DraWorld(a=2, b=2), claim("shared", request(1))
    world.put(shared).allocate("shared", "b/gpu-0").lent_in_full()
    assert world.refused(claimant("job", shared, requests={"cpu": "128"})) == ["b/gpu-1"]


def test_a_missing_template_drains_nothing_until_it_comes(world):
    asked = template("asked", request(1))
    assert world.refused(claimant("job", asked)) == []
    (demand,) = world.core.observed.demands.current.values()
    assert [each.why for each in why_unschedulable(world.ledger, demand)] == [
        Why.RESOURCE_CLAIM_MISSING
    ]
    world.put(asked).think(after=5)
    assert world.draining() == cards(5)


def test_a_pods_own_claim_counts_once_its_template_is_gone(world):
    pod = claimant("job", template("gone"))
    verdict = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    made = [{"name": "c0", "resourceClaimName": "made"}]
    pod["status"] = {"conditions": [verdict], "resourceClaimStatuses": made}
    world.put(pod).think()
    world.put(claim("made", request(2))).think()
    assert world.draining() == cards(3, 5)


def test_its_own_allocation_does_not_pass_for_the_loss_of_its_room(world):
    world.refused(plain("job", 1))
    world.end_drains()
    world.allocate("made", "a/gpu-5", pods=["uid-job"])
    assert world.think(after=5) == []
    assert (world.reclaim.tenants, len(world.waits)) == ({}, 1)
    world.deallocate("made")  # its binding has failed
    world.think()
    assert world.reclaim.tenants["uid-job"].state is State.RESERVED


@pytest.mark.parametrize("gone", [False, True])
def test_a_claim_that_is_about_to_be_deallocated_is_waited_for_but_not_for_ever(gone):
    world, old = DraWorld(a=2), plain("old", 1, nodeName="a")
    world.put(old).allocate("made", "a/gpu-0", pods=["uid-old"]).lent_in_full()
    old["metadata"]["deletionTimestamp"] = "2027-01-04T12:00:00Z"
    world.delete(old) if gone else world.put(old)
    assert world.refused(plain("new", 1)) == []
    world.think(after=46)
    assert world.draining() == cards(1)


def test_a_gang_is_drained_for_as_a_whole_or_not_at_all():
    def gang(name, size):
        pods = (scheduler_objects.volcano_pod(name, n, 2) for n in range(size))
        return scheduler_objects.volcano_group(name, size, 2 * size), *with_claims(*pods)

    world = DraWorld(a=3, b=3).lent_in_full().put(*_templates(scheduler_objects.NAMESPACE))
    assert world.put(*gang("large", 3)).think(after=5) == []
    world.put(*gang("small", 2)).think(after=5)
    assert world.draining() == [*cards(1, 2), *cards(1, 2, node="b")]


def test_a_queued_job_with_no_pods_yet_is_drained_for():
    world = DraWorld(a=3).lent_in_full().put(*_templates(scheduler_objects.NAMESPACE))
    world.put(*with_claims(kueue_objects.job("queued", count=2, gpus=1))).think()
    assert world.draining() == cards(1, 2)


def _templates(namespace):
    for each in devices.installation()[1:]:
        yield each | {"metadata": each["metadata"] | {"namespace": namespace}}


def test_a_request_for_an_extended_resource_is_met_with_devices(world):
    job = objects.tenant("job", 2, preempts=False)
    job["spec"]["preemptionPolicy"] = "Never"
    assert world.refused(job) == []
    world.put(devices.device_class(extendedResourceName=NVIDIA_GPU)).think(after=5)
    assert world.draining() == cards(3, 5)


def test_selectors_that_take_long_do_not_hold_up_another_tenant():
    world = DraWorld(**{f"n{n}": 8 for n in range(40)}).workload("chat", 320).settle()
    asked = template("asked", request(1, uuid_in("n17", 3)))
    verdict = {
        "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]
    }
    world.put(asked, claimant("picky", asked) | {"status": verdict})
    world.act(world.core.reclaim(world.now).actions)
    assert world.draining() == []
    world.refused(plain("other", 1))
    assert [each.cause.facts for each in world.drains] == [
        ("pod default/other",),
        ("pod default/picky",),
    ]
    assert "n17/gpu-3" in world.draining()
