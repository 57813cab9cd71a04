"""Claims and volumes as they change while a tenant waits. tests/controller/test_fit.py has the
rules themselves checked against kube-scheduler."""

import json

import attrs
import msgspec
import pytest

from gpupoold.api.names import HOSTNAME, DrainReason
from gpupoold.api.records import Waiting
from gpupoold.api.records.schedulers import Group, Scheduler
from gpupoold.objects import storage
from gpupoold.policy.fit.filters import why_unschedulable
from gpupoold.policy.reasons import Why
from tests.support import scheduler_objects as o
from tests.support import storage as s
from tests.support.feed import read
from tests.support.storage import ZONE
from tests.support.world import World

RECLAIM = DrainReason.TENANT_RECLAIM
READERS = {
    "PersistentVolumeClaim": (storage.ClaimObject, storage.read_claim),
    "PersistentVolume": (storage.VolumeObject, storage.read_volume),
    "StorageClass": (storage.StorageClassObject, storage.read_storage_class),
}


class Zones(World):
    """Nodes a and b are lent and c is free, each in a zone of its name."""

    def __init__(self, *objects):
        super().__init__()
        self.stored = {}
        for name in "abc":
            self.node(name, 2, labels={ZONE: name, HOSTNAME: name})
            if name == "b":
                self.pool().workload("chat", 4).settle()
        self.store(s.storage_class("local"), *objects)

    def store(self, *objects):
        for made in objects:
            wire, reader = READERS[made["kind"]]
            record = reader(msgspec.json.decode(json.dumps(made), type=wire))
            self._put(self.stored, (made["kind"], made["metadata"]["name"]), record)
        return self

    def room(self):
        self.think()
        return sorted(node for each in self.reclaim.tenants.values() for node in each.placement)

    def causes(self):
        return {c.why for c in why_unschedulable(self.ledger, self.reclaim.tenants["job"].demand)}


def waiting(world, *claims, name="job", **more):
    return world.tenant(name, 1, claims=tuple(f"default/{each}" for each in claims), **more)


def local(name, node, **more):
    return s.volume(name, (HOSTNAME, node), "local", **more)


def test_a_free_node_in_another_zone_is_no_room():
    world = waiting(Zones(*s.bound_pair("data", (ZONE, "a"))), "data")
    assert (world.think(), world.room()) == ([RECLAIM], ["a"])


@pytest.mark.parametrize("order", [1, -1])
def test_nothing_is_kept_or_drained_until_its_claim_is_bound(order):
    world = waiting(Zones(), "data")
    assert (world.room(), world.causes()) == ([], {Why.CLAIM_UNBOUND})
    first, second = s.bound_pair("data", (ZONE, "b"))[::order]
    assert world.store(s.claim("data"), first).room() == (["b"] if order == 1 else [])
    assert world.store(second).room() == ["b"]


def test_a_volume_that_becomes_available_is_noticed():
    world = waiting(Zones(s.claim("data", "local")), "data")
    assert (world.room(), world.causes()) == ([], {Why.NO_VOLUME})
    assert world.store(local("disk", "a")).think(after=2) == [RECLAIM]


def test_it_keeps_its_room_while_the_scheduler_binds_the_volume():
    world = waiting(Zones(s.claim("data", "local"), local("disk", "a")), "data").settle()
    world.store(local("disk", "a", claimRef={"namespace": "default", "name": "data"}))
    assert (world.settle().room(), world.lent("a")) == (["a"], 1)


def test_a_released_volume_is_not_its_own_although_it_names_its_claim():
    old = local("old", "b", claimRef={"namespace": "default", "name": "data"})
    world = Zones(
        s.claim("data", "local"), local("disk", "a"), old | {"status": {"phase": "Released"}}
    )
    assert waiting(world, "data").room() == ["a"]


@pytest.mark.parametrize("group", ["", "gang"])
@pytest.mark.parametrize(("claims", "room"), [("xy", {"a", "b"}), ("xx", {"a"})])
def test_each_claim_uses_up_a_volume_and_a_shared_one_counts_once(claims, room, group):
    disks = [local(node, node) for node in room]
    world = Zones(s.claim("x", "local"), s.claim("y", "local"), *disks)
    for name, claim in zip("pq", claims, strict=True):
        waiting(world, claim, name=name, group=group)
    assert world.think() + world.think(after=3) == [RECLAIM] * 2
    assert set(world.room()) == room


def test_pods_with_a_claim_each_in_one_zone_are_one_pod_set():
    world = Zones(*s.bound_pair("x", (ZONE, "a")), *s.bound_pair("y", (ZONE, "a")))
    for name in "xy":
        waiting(world, name, name=name, group="gang").think()
    [demand] = world.core.observed.demands.current.values()
    assert [each.count for each in demand.pod_sets] == [2]


def test_a_claim_that_may_only_be_unseen_holds_no_tenant_back():
    world = Zones().remove("c").watches(storage_fresh=False)
    assert waiting(world, "data").think() == [RECLAIM]
    assert world.watches(storage_fresh=True).room() == []


def test_a_claim_may_be_bound_once_its_watch_alone_has_been_broken_for_a_while():
    world = waiting(Zones().remove("c"), "data")
    assert world.watches(storage_fresh=False, pods_fresh=False).think() + world.think(60) == []
    assert world.watches(pods_fresh=True).think() + world.think(after=9) == []
    assert world.think(after=1) == [RECLAIM]


def test_a_change_of_storage_class_is_noticed():
    world = waiting(Zones(s.claim("data", "later")), "data")
    assert world.room() == []
    assert world.store(s.storage_class("later", provisioner="x", zones=["a"])).room() == ["a"]


def test_a_claim_survives_the_removal_of_its_deleted_namesake():
    world = waiting(Zones(*s.bound_pair("data", (ZONE, "a"))), "data")
    old = world.stored["PersistentVolumeClaim", "data"]
    world.observe(None, attrs.evolve(old))
    world.observe(old, None)
    assert world.room() == ["a"]


def test_a_gang_s_spare_pod_whose_claim_is_unbound_does_not_hold_it_back():
    world = Zones(*s.bound_pair("x", (ZONE, "a")), *s.bound_pair("y", (ZONE, "b")))
    world.observe(None, Group(Scheduler.KUBERNETES, "PodGroup", "", "gang", minimum=2))
    for name in "xy":
        waiting(world, name, name=name, group="gang")
    waiting(world, "z", name="z", group="gang", priority=1)
    assert world.room() == ["a", "b"]


def test_nothing_is_left_behind():
    world = waiting(Zones(*s.bound_pair("data"), local("disk", "a")), "data", waiting=Waiting())
    world.change("job", node="a", waiting=None, claims=())
    for record in world.stored.values():
        world.observe(record, None)
    assert not any(each for each in vars(world.ledger.storage).values() if isinstance(each, dict))


def test_a_pod_names_its_claims_and_those_of_its_ephemeral_volumes():
    volumes = [
        *s.mounting("data", "data")["volumes"],
        {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}},
        {"name": "shm", "emptyDir": {}},
    ]
    assert read(o.pod("a", volumes=volumes)).claims == ("default/data", "default/a-scratch")
    assert read(o.pod("a", volumes=volumes, nodeName="n")).claims == ()


def test_too_many_claims_or_constraints_are_left_out():
    rules = [{"topologyKey": str(n), "whenUnsatisfiable": "DoNotSchedule"} for n in range(5)]
    pod = read(o.pod("a", topologySpreadConstraints=rules, **s.mounting(*map(str, range(65)))))
    assert (pod.claims, pod.shape.spread) == ((), ())
    assert pod.ignored == "spec.topologySpreadConstraints is too long; spec.volumes is too long"
