"""Topology spread for several pods. tests/controller/test_fit.py checks single pods against
kube-scheduler."""

import random
from collections import Counter

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Requirement, Spread
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.reclaim.search import find_room
from tests.support.ledgers import borrower, demand, ledger_of, node, shape, tenant, term
from tests.support.world import NEVER, World

WORKERS = (Requirement("app", "In", ("w",)),)


def placed_one_by_one(rule, running, free, count):
    """How many of the pods kube-scheduler would bind. Both counters are by zone."""
    running, free = dict(running), dict(free)
    for placed in range(count):
        least = min(running.values()) if len(running) >= rule.min_domains else 0
        allowed = (z for z in running if free[z] and running[z] + 1 - least <= rule.max_skew)
        if (zone := next(allowed, None)) is None:
            return placed
        running[zone], free[zone] = running[zone] + 1, free[zone] - 1
    return count


def test_a_gang_gets_room_if_there_is_any_and_every_victim_is_needed():
    found = Counter()
    for seed in range(600):
        rng = random.Random(seed)
        rule = Spread(WORKERS, "zone", rng.randint(1, 2), rng.choice([1, 1, 4]))
        zones = {f"n{index}": rng.choice("xyz") for index in range(rng.randint(2, 6))}
        apart, count = rng.random() < 0.3, rng.randint(2, 7)
        records, running, idle, lent = [], dict.fromkeys(zones.values(), 0), {}, []
        for name, zone in zones.items():
            held, borrowed, idle[name] = (rng.choice([0, 0, 1, 2]) for _ in range(3))
            held, running[zone] = held * (not apart), running[zone] + held * (not apart)
            lent += [borrower(f"{name}-b{n}", name, created=rng.random()) for n in range(borrowed)]
            records += [node(name, held + borrowed + idle[name], labels={"zone": zone})]
            records += [tenant(f"{name}-t{n}", name, 1, app="w") for n in range(held)]

        def binds(gone, idle=idle, zones=zones, apart=apart, case=(rule, running), count=count):
            free = dict.fromkeys(zones.values(), 0)
            for name, room in (Counter(idle) + Counter(each.node for each in gone)).items():
                free[zones[name]] += 1 if apart else room
            return placed_one_by_one(*case, free, count) == count

        pod = shape(1, app="w", spread=(rule,), anti_affinity=(term("w"),) * apart)
        room = find_room(ledger_of(*records, *lent), demand(PodSet(pod, count)))
        assert bool(room) == binds(lent), seed
        found[bool(room and room.victims)] += 1
        if room:
            assert binds(room.victims), seed
            assert not any(binds(set(room.victims) - {each}) for each in room.victims), seed
            reserved = Counter()
            for name, (pods,) in room.placement.items():
                reserved[zones[name]] += pods.count
            assert (
                placed_one_by_one(rule, running, dict.fromkeys(running, 0) | reserved, count)
                == count
            )
    assert min(found.values()) > 50


def test_a_constraint_that_counts_several_kinds_of_pod_does_not_hold_a_gang_back():
    rule = Spread(WORKERS, "zone")
    ledger = ledger_of(*(node(name, labels={"zone": name}) for name in "ab"))
    sets = (
        PodSet(shape(1, app="w", spread=(rule,), node_selector=only), 2)
        for rule in [attrs.evolve(rule, honors_affinity=False)]
        for only in [(Requirement("zone", "In", (name,)),) for name in "ab"]
    )
    assert set(find_room(ledger, demand(*sets)).placement) == {"a", "b"}


def spread_over_zones(world, name, **fields):
    world.tenant(name, 1, **fields)
    plain = world.tenants[name].shape
    rules = () if "node" in fields else (Spread(WORKERS, "zone"),)
    return world.change(name, shape=attrs.evolve(plain, labels={"app": "w"}, spread=rules))


def two_zones():
    world = World().node("lent", 4, labels={"zone": "x"}).pool().workload("chat", 4).settle()
    return world.node("free", 4, labels={"zone": "y"}).node("other", 1, labels={"zone": "y"})


def test_replicas_that_wait_together_are_spread_as_they_will_be_bound():
    world = two_zones()
    for name in "abcde":
        spread_over_zones(world, name)
    assert world.think() == [DrainReason.TENANT_RECLAIM] * 2


def test_room_that_a_pod_on_another_node_has_spoilt_is_replaced_within_seconds():
    world = two_zones().node("other", 0, labels={"zone": "y"})
    assert spread_over_zones(world, "job").think() == []
    spread_over_zones(world, "sibling", node="other")
    assert world.think(after=3) == [DrainReason.TENANT_RECLAIM]


def test_room_is_not_moved_to_where_a_pod_that_is_placed_later_spoils_it():
    world = two_zones().remove("other").node("free", 8, labels={"zone": "y"})
    for name, gpus, rules in (("large", 4, (Spread(WORKERS, "zone"),)), ("small", 1, ())):
        plain = world.tenant(name, gpus).tenants[name].shape
        world.change(name, shape=attrs.evolve(plain, labels={"app": "w"}, spread=rules))
        world.think(after=1)
    assert world.think(after=3) == [DrainReason.TENANT_RECLAIM] * 4


def test_no_other_room_is_tried_while_it_waits_for_a_sibling_s_slow_drain():
    world = World().node("x", 4, labels={"zone": "x"}).node("y", 4, labels={"zone": "y"})
    world.pool().workload("chat", 8).settle().node("free", 4, labels={"zone": "y"})
    for name in "abc":
        spread_over_zones(world, name, waiting=attrs.evolve(NEVER, owner="job"))
    assert sum(len(world.think(after=5)) for _ in range(6)) == 1
