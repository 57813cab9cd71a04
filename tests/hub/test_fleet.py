"""The division of replicas, on virtual time."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.reporting_cluster import ReportingCluster
from gpupoold.api.names import DrainReason, QoS
from gpupoold.hub.config import Config, HubWorkload
from gpupoold.hub.fleet import Fleet


class World:
    def __init__(self, gpus, **replicas):
        self.clusters = {name: ReportingCluster(name, count) for name, count in gpus.items()}
        self.wanted = {}
        self.now = 0
        self.fleet = Fleet(self._config())
        self.want(**replicas)

    def __getitem__(self, name):
        return self.clusters[name]

    def want(self, **replicas):
        for name, count in replicas.items():
            plain = HubWorkload({"name": name, "model": name}, count)
            self.wanted[name] = count if isinstance(count, HubWorkload) else plain
        self.fleet.configure(self._config())

    def restart_hub(self):
        self.fleet = Fleet(self._config())

    def sync(self, name):
        self[name].apply(self.fleet.sync(self[name].report(), self.now))

    def run(self, rounds=6, only=None):
        """Each round is one interval, over which the clusters' syncs are spread."""
        for _ in range(rounds):
            for name in self.clusters:
                self.now += 30 / len(self.clusters)
                if only is None or name in only:
                    self.sync(name)
        return self

    def running(self, workload="chat"):
        return {name: cluster.running[workload] for name, cluster in self.clusters.items()}

    def drains(self):
        return sum((cluster.drains for cluster in self.clusters.values()), Counter())

    def _config(self):
        return Config(dict(self.wanted), tuple(self.clusters))


def test_replicas_are_divided_by_capacity_whoever_reports_first():
    world = World({"a": 8, "b": 24, "c": 48}, chat=10).run()
    assert world.running() == {"a": 1, "b": 3, "c": 6}
    assert not world.drains()


def test_no_cluster_is_assigned_more_than_it_can_hold():
    world = World({"a": 4, "b": 2}, chat=100).run()
    assert [cluster.assigned for cluster in world.clusters.values()] == [{"chat": 4}, {"chat": 2}]


def test_workloads_are_not_promised_the_same_free_gpus():
    world = World({"a": 8, "b": 8}, chat=HubWorkload({"name": "chat"}, 8, clusters=("a",)), code=8)
    world.run(3)
    assert (world.running(), world.running("code")) == ({"a": 8, "b": 0}, {"a": 0, "b": 8})
    assert "chat" not in world["b"].assigned


def test_reclaimed_replicas_move_within_one_interval_and_do_not_move_back():
    world = World({"a": 8, "b": 8}, chat=6).run()
    world["a"].tenants_take(8)
    assert world.run(1).running() == {"a": 0, "b": 6}
    world["a"].tenants_take(0)
    assert world.run(40).running() == {"a": 0, "b": 6}
    assert world.drains() == {DrainReason.TENANT_RECLAIM: 3}
    world.want(chat=10)
    assert world.run().running() == {"a": 4, "b": 6}


def test_replicas_with_nowhere_to_go_return_when_gpus_do():
    world = World({"a": 4, "b": 4}, chat=8).run()
    world["a"].tenants_take(4)
    world.run()
    world["a"].tenants_take(0)
    assert world.run(1).running() == {"a": 4, "b": 4}


def test_a_cluster_whose_cards_do_not_fit_is_never_assigned_any():
    world = World({"a": 80, "b": 8}, chat=4)
    world["a"].unfit.add("chat")
    assert world.run(3).running() == {"a": 0, "b": 4}


def test_replicas_that_a_cluster_cannot_start_move_and_it_is_passed_over_for_a_while():
    world = World({"a": 80, "b": 8}, chat=4)
    world["a"].failing.add("chat")
    assert world.run(4).running() == {"a": 0, "b": 4}
    world.want(chat=5)
    assert world.run(1)["a"].assigned == {"chat": 0}
    world["a"].failing.clear()
    world.run(10).want(chat=6)
    assert world.run().running() == {"a": 1, "b": 5}


def test_a_higher_qos_is_assigned_to_full_clusters_so_that_they_can_displace():
    world = World({"a": 4, "b": 4}, batch=8).run()
    world.want(chat=HubWorkload({"name": "chat"}, 4, QoS.HIGH))
    world.run()
    assert [cluster.assigned["chat"] for cluster in world.clusters.values()] == [2, 2]


def test_a_silent_cluster_loses_its_replicas_after_the_timeout_and_not_before():
    world = World({"a": 8, "b": 8}, chat=6).run()
    assert world.run(3, only="b").running()["b"] == 3
    assert world.run(1, only="b").running()["b"] == 6


def test_a_cluster_that_returns_keeps_its_ready_replicas_if_their_successors_are_not_ready():
    world = World({"a": 8, "b": 8}, chat=6).run().run(4, only="b")
    assert world["b"].ready["chat"] == 3
    assert world.run().running() == {"a": 3, "b": 3}
    assert not world["a"].drains


def test_wanting_fewer_drains_exactly_the_difference_and_unready_replicas_first():
    world = World({"a": 8, "b": 8}, chat=8)
    world["b"].tenants_take(8)
    world.run()["b"].tenants_take(0)
    world.want(chat=10)
    world.sync("b")
    world.want(chat=7)
    assert world.run().running() == {"a": 7, "b": 0}
    assert world.drains() == {DrainReason.SCALE_DOWN: 3}


def test_a_replica_that_is_being_replaced_keeps_its_place():
    world = World({"a": 2, "b": 8}, chat=5).run()
    report = world["a"].report()
    (pool,), (chat,) = report.pools, report.workloads
    leaving = replace(pool.running[0], reason=DrainReason.SPEC_CHANGED)
    report = replace(
        report,
        pools=(replace(pool, running=(), draining=(leaving,)),),
        workloads=(replace(chat, reason="no GPU is free to lend"),),
    )
    assert world.fleet.sync(report, world.now)[0]["replicas"] == 1


@pytest.fixture
def lopsided():
    """A division that no hub would arrive at afresh."""
    world = World({"a": 8, "b": 8, "c": 8}, chat=9)
    world["a"].tenants_take(8)
    world.run()["a"].tenants_take(0)
    assert world.run().running() == {"a": 0, "b": 5, "c": 4}
    return world


def test_a_restarted_hub_neither_adds_nor_drains_until_it_has_heard_from_all(lopsided):
    before = lopsided.running()
    lopsided.restart_hub()
    assert lopsided.run(3, only="ab").running() == before
    assert lopsided.run().running() == before
    assert not lopsided.drains()


def test_a_restarted_hub_gives_up_on_a_cluster_after_the_timeout(lopsided):
    lopsided.restart_hub()
    running = lopsided.run(6, only="ab").running()
    assert running["a"] + running["b"] == 9


def test_a_hub_and_an_operator_that_restart_together_drain_nothing(lopsided):
    before = lopsided.running()
    lopsided.restart_hub()
    lopsided["b"].assigned = {}
    assert lopsided.run().running() == before
    assert not lopsided.drains()


@pytest.mark.parametrize("rounds", range(1, 8))
def test_a_hub_that_nobody_could_reach_takes_no_cluster_for_silent(lopsided, rounds):
    before = lopsided.running()
    assert lopsided.run(rounds, only="").run().running() == before
    assert not lopsided.drains()


def test_a_second_outage_does_not_end_the_wait_for_clusters_unheard_since_the_first(lopsided):
    before = lopsided.running()
    lopsided.run(6, only="").run(1, only="a").run(1, only="").run(2, only="a")
    assert lopsided.running() == before
    for _ in range(10):
        lopsided.run(1, only="").run(2, only="a")
    assert lopsided.running()["a"] == 8


def test_a_cluster_that_never_calls_does_not_hold_up_a_flaky_one_for_ever():
    world = World({"a": 8, "never": 8}, chat=4)
    for _ in range(12):
        world.run(1, only="").run(2, only="a")
    assert world.running() == {"a": 4, "never": 0}


@pytest.mark.parametrize(("blank_reports", "kept"), [(1, 4), (2, 1)])
def test_a_restarted_operator_keeps_the_replicas_that_it_has_scaled_in(blank_reports, kept):
    world = World({"a": 8, "b": 8}, chat=8).run()
    world["a"].running["chat"] = world["a"].ready["chat"] = 1
    blank = replace(world["a"].report(), workloads=())
    for _ in range(blank_reports):
        (entry,) = world.fleet.sync(blank, world.now)
    assert entry["replicas"] == kept


def test_claiming_to_run_replicas_that_were_never_granted_drains_no_other_cluster(lopsided):
    lopsided["a"].running["chat"] = lopsided["a"].ready["chat"] = 8
    assert lopsided.run().running() == {"a": 0, "b": 5, "c": 4}


def claiming(world, name, **fields):
    """That cluster goes on syncing with the others, whatever its reports say."""
    honest = world[name].report
    world[name].report = lambda: replace(honest(), **fields)
    return world


def test_a_cluster_that_claims_a_tiny_interval_does_not_stop_the_division():
    world = claiming(World({"a": 8, "b": 8, "odd": 0}, chat=2).run(), "odd", interval=1e-9)
    world.want(chat=16)
    world.run(1, only=["odd"]).sync("a")
    assert world["a"].assigned == {"chat": 8}


def test_a_cluster_that_claims_a_huge_interval_is_not_long_awaited_for_an_answer():
    world = claiming(World({"a": 8, "odd": 8}, chat=4), "odd", interval=3600, workloads=())
    assert world.run(6).running() == {"a": 4, "odd": 0}


def test_a_cluster_that_claims_a_huge_interval_does_not_prolong_the_wait_after_a_restart():
    world = claiming(World({"odd": 0, "a": 8, "never": 8}, chat=4), "odd", interval=3600)
    assert world.run(6, only=["odd", "a"]).running()["a"] == 4


def test_a_fleet_that_syncs_seldom_is_awaited_for_longer_than_the_silence_timeout():
    world = World({"a": 8, "b": 8}, chat=4)
    for cluster in world.clusters.values():
        cluster.interval = 400
    for name in "aabbab":
        world.now += 200
        world.sync(name)
    assert world.running() == {"a": 2, "b": 2}


def test_a_removed_workload_leaves_the_reply_and_a_removed_cluster_its_replicas(lopsided):
    del lopsided.clusters["c"]
    lopsided.want()
    assert lopsided.run().running() == {"a": 4, "b": 5}
    lopsided.wanted.clear()
    lopsided.want()
    assert lopsided.run(1)["a"].assigned == {}


def test_a_fleet_too_large_to_balance_at_each_sync_still_settles(monkeypatch):
    monkeypatch.setattr("gpupoold.hub.fleet._VISITS", 10)
    world = World({f"c{i}": 2 for i in range(30)}, **{f"w{i}": 10 for i in range(6)}).run(5)
    assert [sum(world.running(name).values()) for name in world.wanted] == [10] * 6
    assert not world.drains()


names = st.sampled_from("abc")
events = st.one_of(
    st.tuples(st.just("tenants"), names, st.integers(0, 8)),
    st.tuples(st.just("want"), st.sampled_from(["chat", "code"]), st.integers(0, 20)),
    st.tuples(st.just("round"), st.sets(names), st.integers(1, 6)),
    st.tuples(st.just("restart"), st.none(), st.none()),
)


def play(world, history):
    for kind, which, count in history:
        if kind == "tenants":
            world[which].tenants_take(count)
        elif kind == "want":
            world.want(**{which: count})
        elif kind == "round":
            world.run(count, only=which)
        else:
            world.restart_hub()


@settings(max_examples=40)
@given(st.lists(events, max_size=15), st.permutations("abc"))
def test_after_any_history_the_fleet_fills_up_then_rests_even_through_a_restart(history, order):
    world = World(dict.fromkeys("abc", 8), chat=5, code=7).run()
    play(world, history)
    world.run(20)
    totals = {name: sum(world.running(name).values()) for name in world.wanted}
    assert all(totals[name] <= wanted.replicas for name, wanted in world.wanted.items())
    capacity = sum(cluster.capacity for cluster in world.clusters.values())
    assert sum(totals.values()) == min(capacity, sum(w.replicas for w in world.wanted.values()))

    settled = (world.running(), world.running("code"), world.drains())
    world.restart_hub()
    for name in order:
        world.sync(name)
    world.run(15)
    assert (world.running(), world.running("code"), world.drains()) == settled
