"""Small replicas on shared H100s, of 81,559Mi each, through the whole core."""

import random
from collections import Counter, defaultdict

import attrs
import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import MOST_SHARES
from gpupoold.controller.dry_run.imaginary import IMAGINARY, DryRunCore
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.explain import explain_workload
from gpupoold.sandbox import objects
from gpupoold.sandbox.devices import CLASS, with_claims
from tests.support.dra import RESOURCE, DraWorld
from tests.support.world import World


def small(gib=12, isolation="soft", compute=None, **spec):
    resources = {"vram": {"limit": f"{gib}Gi"}} | ({"computePercent": compute} if compute else {})
    return {"isolation": isolation, "resources": resources, "cpu": "1", "memory": "1Gi", **spec}


def cards(world):
    """The workloads on each card."""
    found = defaultdict(list)
    for each in world.ledger.live.values():
        found[each.claim].append(each.workload)
    return sorted("".join(sorted(each)) for each in found.values())


def with_models(names, world=None, **spec):
    world = world or DraWorld(a=2)
    for name in names:
        world.workload(name, 1, **small(**spec))
    return world.settle()


def job(name, gpus):
    return with_claims(objects.tenant(name, gpus))


def refuse(world, name, gpus):
    *others, pod = job(name, gpus)
    return world.put(*others).refused(pod)


def test_six_fill_a_card_before_the_next_is_taken_and_each_card_counts_once():
    world = with_models("abcdef")
    assert (cards(world), world.statuses["pool"].lent) == (["abcdef"], 1)
    with_models("ghijklm", world)
    assert (cards(world), world.statuses["pool"].lent) == (["abcdef", "ghijkl"], 2)
    assert world.statuses["m"].unplaced == str(Why.CARDS_FULL(Why.NO_FREE_GPU(), "soft"))


def test_a_cap_counts_cards():
    world = with_models(
        "abcdefg", DraWorld(a=4).pool(deviceClassName=CLASS, capacity={"maxGPUs": 1})
    )
    assert cards(world) == ["abcdef"]


def test_a_lower_cap_gives_up_one_whole_card():
    world = with_models("abcdefghijkl").pool(deviceClassName=CLASS, capacity={"maxGPUs": 1})
    assert world.think() == [DrainReason.OVER_CAPACITY] * 6
    assert len(world.draining()) == 1


@pytest.mark.parametrize(
    ("spec", "fit"),
    [
        (small(12), 6),
        (small(13), 5),  # six would fit but for each engine's overhead
        (small(78), 1),
        (small(1), MOST_SHARES),
        (small(4, "soft", {"request": 30, "limit": 100}), 3),
        (small(4, "soft", {"limit": 50}), 2),
        (small(4, "hard", {"request": 10, "limit": 50}), 2),
        (small(12, "hard"), 6),
        (small(12, "shared", {"request": 90}), 6),
    ],
)
def test_how_many_fit_on_a_card(spec, fit):
    assert cards(DraWorld(a=1).workload("x", 99, **spec).settle()) == ["x" * fit]


def test_a_card_serves_one_mode_and_no_workload_without_one():
    world = DraWorld(a=4).workload("w", 1, resources={"vram": {"limit": "4Gi"}})
    for name, mode in zip("abcdef", ("soft", "hard", "shared") * 2, strict=True):
        world.workload(name, 1, **small(isolation=mode))
    assert cards(world.settle()) == ["ad", "be", "cf", "w"]


def test_the_engines_of_a_card_start_in_turn_and_cards_side_by_side():
    world = DraWorld(a=2)
    for name in "abcdefghijkl":
        world.workload(name, 1, **small())
    for each in range(1, 7):
        world.think()
        assert list(map(len, cards(world))) == [each, each]
        if each == 1:
            waiting = [status.unplaced for name, status in world.statuses.items() if name != "pool"]
            assert waiting.count(str(Why.AWAITING_TURN())) == 10
        world.start_all()


def test_a_slow_start_holds_up_its_card_for_five_minutes_only():
    world = with_models("a", DraWorld(a=1)).workload("b", 1, **small(startupTimeout="1h"))
    world.think()
    world.update(world.starts[-1].name, bound=True)
    world.workload("c", 1, **small()).think(299)
    assert cards(world) == ["ab"]
    world.think(31)
    assert cards(world) == ["abc"]


def test_a_tenant_gets_one_card_by_one_round_of_drains():
    world = with_models("abcdefghijkl")
    assert len(refuse(world, "job", 1)) == 1
    assert [each.reason for each in world.drains] == [DrainReason.TENANT_RECLAIM] * 6


def test_a_tenant_gets_the_card_whose_most_important_borrower_matters_least():
    world = with_models("abcde", qos="low")
    with_models("f", world, qos="high")
    with_models("ghijkl", world)
    refuse(world, "job", 1)
    assert cards(world) == ["abcdef"]


def test_a_tenant_that_lacks_only_cpu_drains_no_more_than_it_needs():
    world = with_models("abcdef", DraWorld(a=1))
    world.refused(objects.tenant("job", 0, requests={"cpu": "124"}, preempts=False))
    world.think(5)
    assert len(world.drains) == 2


def test_a_card_that_empties_is_given_up():
    world = with_models("ab")
    assert world.remove("a").settle().gpus() == {"lent": 1, "free": 1}
    assert world.remove("b").settle().gpus() == {"free": 2}


def test_nothing_joins_a_card_whose_pods_are_all_leaving():
    world = with_models("a", DraWorld(a=1))
    world.remove("a").think()
    world.workload("b", 1, **small()).think()
    assert not cards(world)
    assert cards(world.settle()) == ["b"]
    assert world.starts[0].claim != world.starts[1].claim


def test_a_leaving_engines_memory_is_not_given_out_before_it_has_gone():
    world = with_models("abcdef", DraWorld(a=1))
    world.remove("a").workload("g", 1, **small()).think()
    assert cards(world) == ["bcdef"]
    assert cards(world.settle()) == ["bcdefg"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_rollout_leaves_the_neighbours_alone(gpus):
    world = with_models("abcdef", DraWorld(a=gpus))
    world.workload("c", 1, **small(args=["--seed=1"])).settle()
    assert [each.borrower.workload for each in world.drains] == ["c"]
    assert world.progress["c"].complete


def test_a_crash_leaves_the_neighbours_alone():
    world = with_models("abc")
    world.update(world.starts[0].name, ready=False, failed=True, error="it crashed")
    assert cards(world.settle().settle(60)) == ["abc"]
    assert [each.borrower.workload for each in world.drains] == ["a"]


def test_two_replicas_take_two_cards_so_that_one_outlasts_a_reclaim():
    world = DraWorld(a=2).workload("z", 2, **small())
    assert all("z" in each for each in cards(with_models("abcdefghij", world)))


def test_a_second_replica_moves_to_a_card_that_has_become_free():
    world = DraWorld(a=2).workload("w", 1).settle().workload("z", 2, **small()).settle()
    assert cards(world) == ["w", "zz"]
    assert cards(world.remove("w").settle().settle(600)) == ["z", "z"]


@pytest.mark.parametrize(
    ("spec", "left"),
    [(small(), "abcdez"), (small(25), "abcdz"), (small(isolation="hard"), "z"), ({}, "z")],
)
def test_a_higher_qos_displaces_no_more_than_it_needs(spec, left):
    world = with_models("abcdef", DraWorld(a=1))
    assert cards(world.workload("z", 1, qos="high", **spec).settle()) == [left]


def test_a_small_workload_of_higher_qos_displaces_a_whole_card_one():
    world = DraWorld(a=1).workload("w", 1).settle()
    assert cards(with_models("ab", world, qos="high")) == ["ab"]


def test_equals_share_the_room_of_a_card():
    world = DraWorld(a=1).workload("a", 9, **small()).settle()
    assert cards(world.workload("b", 9, **small()).settle()) == ["aaabbb"]


@pytest.mark.parametrize("gpus", [2, 3, 4, 6])
@pytest.mark.parametrize("spec", [{}, small(isolation="hard")])
def test_an_equal_that_cannot_join_gets_half_of_the_cards(gpus, spec):
    world = DraWorld(a=gpus).workload("x", 99, **small()).settle()
    assert world.workload("w", 99, **spec).settle().lent(workload="w") in {gpus // 2, -(-gpus // 2)}


def test_two_workloads_whose_qos_is_lowered_do_not_take_turns():
    world = DraWorld(a=1).workload("x", 6, qos="high", **small()).settle()
    world.workload("y", 4, qos="high", **small(25)).settle()
    world.workload("x", 4, **small()).settle().workload("y", 4, **small()).settle()
    assert len(world.drains) < 20


def test_a_change_of_mode_says_that_it_needs_another_card():
    world = with_models("ab", DraWorld(a=1))
    with_models("ab", world, isolation="hard")
    assert str(Why.OTHER_MODE("soft")) in world.statuses["a"].conditions[1].message


def test_a_dry_run_counts_a_card_once_when_a_tenant_binds(monkeypatch):
    monkeypatch.setattr("tests.support.world.Core", DryRunCore)
    world = DraWorld(a=3).workload("x", 12, **small())
    for _ in range(6):
        world.think()
        for each in [each for each in world.ledger.live.values() if not each.uid]:
            world.observe(None, attrs.evolve(each, uid=IMAGINARY, bound=True, ready=True))
    for name, drains in (("fits", 0), ("does-not", 6)):
        assert len(world.tenant(name, 0, node="a", requests={RESOURCE: 1}).drains) == drains


@pytest.mark.parametrize(("model", "warnings"), [(None, 1), ("L4", 0)])
def test_explain_warns_of_a_percentage_only_over_different_cards(model, warnings):
    world = (
        World()
        .pool()
        .workload("x", 1, resources={"computePercent": {"request": 30}}, gpuModel=model)
    )
    for name, product in (("a", objects.H100), ("b", "NVIDIA-L4")):
        world.node(name, 1, labels={"nvidia.com/gpu.product": product})
    fields = [each["field"] for each in explain_workload(world.view(), "x")["advice"]]
    assert fields == ["spec.resources.computePercent"] * warnings


def test_a_new_leader_goes_on_packing_the_same_cards():
    world = with_models("abc")
    world.core.stand_by()
    world.act(world.core.take_over(world.now))
    assert cards(with_models("defg", world)) == ["abcdef", "g"]


@pytest.mark.parametrize("mode", ["shared", "soft", "hard"])
def test_a_device_plugins_pool_says_why_it_shares_no_card(mode):
    world = World(a=2).pool().workload("x", 1, **small(isolation=mode)).settle()
    assert world.statuses["x"].unplaced == str(Why.NEEDS_DRA(mode))


def test_partitioned_takes_the_slice_that_holds_its_limit_and_never_a_card():
    world, mig = World().pool(), "nvidia.com/gpu.product"
    world.node("whole", 1, labels={mig: objects.H100})
    for profile, mib in (("1g.10gb", "9984"), ("2g.20gb", "20096")):
        labels = {mig: f"{objects.H100}-MIG-{profile}", "nvidia.com/gpu.memory": mib}
        world.node(profile, 1, labels=labels)
    world.workload("x", 3, **small(isolation="partitioned")).settle()
    assert [each.node for each in world.ledger.live.values()] == ["2g.20gb"]


@pytest.mark.parametrize("seed", range(40))
def test_no_history_overfills_a_card_passes_a_cap_or_keeps_a_tenant_waiting(seed):
    rng, world, cap = random.Random(seed), DraWorld(a=2, b=2), 4

    def check():
        used, modes = defaultdict(Counter), defaultdict(set)
        for each in world.ledger.borrowers():
            if share := each.share:
                used[each.claim].update(vram=share.vram, compute=share.compute)
                modes[each.claim].add((share.isolation, each.node))
        assert all(each["vram"] <= 81559 and each["compute"] <= 100 for each in used.values())
        assert all(len(each) == 1 for each in modes.values())
        for node in "ab":
            assert len({b.claim for b in world.ledger.borrowers() if b.node == node}) <= 2
        assert world.lent() <= cap

    for _ in range(40):
        name, roll = rng.choice("cdefghi"), rng.random()
        if roll < 0.45:
            compute = rng.choice([None, {"request": 20, "limit": 40}])
            spec = small(rng.choice([4, 12, 30]), rng.choice(["soft", "soft", "hard"]), compute)
            qos = rng.choice(["low", "medium", "medium", "high"])
            world.workload(name, rng.randint(0, 4), qos=qos, **(spec if roll > 0.07 else {}))
        elif roll < 0.55:
            world.pool(deviceClassName=CLASS, capacity={"maxGPUs": (cap := rng.randint(1, 4))})
        elif roll < 0.75:
            world.start_all()
        elif roll < 0.95:
            world.end_drains()
        elif name in world.workloads:
            world.remove(name)
        world.think(rng.choice([0, 1, 5]))
        check()
    world.settle().settle(700)
    check()
    refuse(world, "job", 2)
    assert not all(world.lent(node) for node in "ab")
