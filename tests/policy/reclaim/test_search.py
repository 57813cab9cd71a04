"""Victims, against a search of every way to put every pod on a node of a small cluster."""

import random
from collections import Counter
from itertools import combinations_with_replacement, product

import attrs
import pytest

from gpupoold.api.names import HOSTNAME, QoS
from gpupoold.api.records import HostPort, Requirement
from gpupoold.api.records.demand import PodSet, TopologyRequest
from gpupoold.policy.reclaim.search import find_room
from tests.support.ledgers import borrower, demand, ledger_of, node, shape, tenant, term

CLUSTERS = 900
PORT = (HostPort(80),)


@attrs.frozen
class World:
    nodes: dict
    tenants: list
    borrowers: list  # in the order in which they should be taken
    pod_sets: list

    def fits_without(self, gone):
        choices = (combinations_with_replacement(self.nodes, m.count) for m in self.pod_sets)
        return any(
            self.allows(
                [(m, n) for m, on in zip(self.pod_sets, way, strict=True) for n in on], gone
            )
            for way in product(*choices)
        )

    def allows(self, pods, gone):
        """The rules, written out once more and sharing no code with the policy."""
        staying = [each for each in self.borrowers if each not in gone]
        old = [(each.shape, each.node) for each in (*self.tenants, *staying)]
        new = [(pod_set.shape, on) for pod_set, on in pods]
        for index, (pod_set, on) in enumerate(pods):
            own, here = pod_set.shape, self.nodes[on]
            others = old + new[:index] + new[index + 1 :]
            beside = [other for other, where in others if where == on]
            if (
                any(
                    sum(each.requests.get(name, 0) for each in (own, *beside))
                    > here.allocatable[name]
                    for name in own.requests
                )
                or any(here.labels[each.key] not in each.values for each in own.node_selector)
                or (own.host_ports and any(other.host_ports for other in beside))
                or (pod_set.whole_node and any(each.node == on for each in staying))
                or any(
                    self.clash(own, on, *other) or self.clash(*other, own, on) for other in others
                )
            ):
                return False
        racks = {self.nodes[on].labels["rack"] for pod_set, on in pods if pod_set.topology}
        return len(racks) <= 1

    def clash(self, one, on, other, where):
        return any(
            other.labels.get("app") in each.selector[0].values
            and self.nodes[on].labels[each.topology_key]
            == self.nodes[where].labels[each.topology_key]
            for each in one.anti_affinity
        )


def make_world(seed, kinds):
    pick = random.Random(seed)

    def sometimes(value, otherwise=()):
        return value if pick.random() < 0.15 else otherwise

    def wishes(app):
        apart = term(pick.choice(["job", "other"]), pick.choice([HOSTNAME, HOSTNAME, "rack"]))
        return {"app": app, "host_ports": sometimes(PORT), "anti_affinity": sometimes((apart,))}

    nodes = [
        node(f"n{index}", pick.choice([2, 4, 8]), 16, {"rack": pick.choice("ab")})
        for index in range(pick.randint(2, 4))
    ]
    tenants, borrowers, ages = [], [], iter(pick.sample(range(100), 100))
    for each in nodes:
        gpus, cpu = each.allocatable["nvidia.com/gpu"], 16
        while gpus and cpu and pick.random() < 0.9:
            takes = min(gpus, pick.choice([1, 1, 2, 4])), min(cpu, pick.choice([1, 2, 6]))
            gpus, cpu, age = gpus - takes[0], cpu - takes[1], next(ages)
            if pick.random() < 0.2:
                tenants.append(
                    tenant(f"t{age}", each.name, takes[0], cpu=takes[1], **wishes("other"))
                )
            else:
                qos = pick.choice(list(QoS))
                borrowers.append(
                    borrower(f"b{age}", each.name, takes[0], cpu=takes[1], qos=qos, created=age)
                )
    in_rack = (Requirement("rack", "In", ("a",)),)
    pod_sets = [
        PodSet(
            shape(
                pick.choice([0, 1, 2, 4]),
                pick.choice([1, 3, 8]),
                node_selector=sometimes(in_rack),
                **wishes("job"),
            ),
            pick.randint(1, 4 - kinds),
            whole_node=sometimes(True, False),
            topology=sometimes(TopologyRequest("rack"), None),
        )
        for _ in range(kinds)
    ]
    borrowers.sort(key=lambda each: (each.priority, -each.created))
    return World({each.name: each for each in nodes}, tenants, borrowers, pod_sets)


def search(world):
    ledger = ledger_of(*world.nodes.values(), *world.tenants, *world.borrowers)
    room = find_room(ledger, demand(*world.pod_sets))
    if room:
        pods = [
            (m, on) for on, placed in room.placement.items() for m in placed for _ in range(m.count)
        ]
        assert len(pods) == sum(pod_set.count for pod_set in world.pod_sets)
        assert world.allows(pods, room.victims), "the room is not real"
    return room


def needless(world, victims):
    return [one for one in victims if world.fits_without([v for v in victims if v is not one])]


def test_like_pods_get_room_whenever_there_is_any_from_exactly_the_right_victims():
    seen = Counter()
    for seed in range(CLUSTERS):
        world = make_world(seed, kinds=1)
        room = search(world)
        assert bool(room) == world.fits_without(world.borrowers), seed
        seen["never" if not room else "drain" if room.victims else "free"] += 1
        if room and room.victims:
            assert not needless(world, room.victims), seed
            last = max(map(world.borrowers.index, room.victims))
            assert not world.fits_without(world.borrowers[:last]), f"{seed}: went too far"
    assert min(seen[outcome] for outcome in ("never", "drain", "free")) > CLUSTERS / 10


@pytest.mark.parametrize("kinds", [2, 3])
def test_a_mixed_gang_gets_only_real_room_and_nearly_always_the_best(kinds):
    """Packing unlike pods is NP-hard, so the search is greedy, and this bounds what that costs."""
    seen = Counter()
    for seed in range(CLUSTERS // 3):
        world = make_world(seed, kinds)
        room = search(world)
        seen["possible"] += bool(room) or world.fits_without(world.borrowers)
        seen["found"] += bool(room)
        seen["wasteful"] += bool(room and needless(world, room.victims))
    assert seen["found"] >= 0.99 * seen["possible"] > CLUSTERS / 20
    assert seen["wasteful"] <= 0.02 * seen["found"]


@pytest.mark.parametrize(
    ("operator", "names", "nodes"),
    [
        ("In", ["b"], {"b"}),
        ("In", ["gone", "c"], {"c"}),
        ("In", ["gone"], None),
        ("NotIn", ["a", "c"], {"b"}),
    ],
)
def test_a_pod_that_names_nodes_gets_room_on_those_alone(operator, names, nodes):
    lent = borrower("on-b", "b", 1), borrower("on-c", "c", 1)
    ledger = ledger_of(*(node(name, 1) for name in "abc"), *lent)
    pin = Requirement("metadata.name", operator, tuple(names))
    room = find_room(ledger, demand(PodSet(shape(1, node_selector=(pin,)), 1)))
    assert (room and {each.node for each in room.victims}) == nodes
