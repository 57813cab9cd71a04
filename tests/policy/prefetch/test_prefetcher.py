import attrs
import pytest

from gpupoold.api.names import Connection, DrainReason
from gpupoold.api.records import Taint
from gpupoold.api.resources.pool import Pause
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Fetch
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Assignment
from gpupoold.settings.units import format_time
from tests.support.world import MONDAY_NOON, World

HOUR, DAY = 3600, 86_400
DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
EVENINGS = {"mode": "scheduled", "windows": [{"days": DAYS, "start": "13:00", "end": "20:00"}]}
POOL = {"schedule": EVENINGS, "cache": {"enabled": True}, "prefetch": {"enabled": True}}
DUE = HOUR / 2  # after noon, when every World begins


def before_opening(replicas=1, nodes=None, workload=None, **pool):
    world = World(**nodes or {"a": 2, "b": 2}).pool(**POOL | pool)
    world.workload("chat", replicas, **workload or {})
    world.think()
    world.now = DUE
    return world


def running(**options):
    world = before_opening(**options)
    world.think()
    for name in list(world.ledger.prefetching):
        world.update(name, bound=True)
    return world


def pods(world):
    return sorted(each.node for each in world.ledger.prefetching.values())


def end_all(world, error=""):
    for name in list(world.ledger.prefetching):
        world.update(name, bound=True, failed=True, succeeded=not error, error=error)
    world.think()
    world.end_drains()


def state(world):
    (found,) = (each for each in world.statuses["pool"].conditions if each.type == "Prefetch")
    return found.reason, found.message


def restarted(world):
    """A new operator, which finds the same objects and the status that the old one wrote."""
    new = World()
    new.now = world.now
    pool = attrs.evolve(world.pools["pool"], status=unstructure(world.statuses["pool"]))
    objects = *world.nodes.values(), pool, *world.workloads.values(), *world.ledger.borrowers()
    for each in objects:
        new.observe(None, each)
    new.think()
    return new


def test_nothing_is_prefetched_until_the_lead_time_has_begun():
    world = before_opening()
    world.think(after=-10)
    assert (pods(world), state(world)[0]) == ([], "Waiting")
    world.think(after=10)
    assert (pods(world), state(world)) == (
        ["a"],
        ("Running", "0 of 1 likely nodes are warm so far"),
    )


def test_it_is_no_replica_and_holds_no_gpu_but_takes_its_room():
    world = running()
    world.think(after=300)
    status, spare = world.statuses["pool"], world.ledger.nodes["a"].spare
    assert (status.phase, status.lent, status.workloads, status.pending) == ("Inactive", 0, 0, 0)
    assert (world.progress["chat"].pods, world.drains) == (0, [])
    assert (spare["cpu"], spare["pods"], spare["nvidia.com/gpu"]) == (127_000, 109, 2)
    assert world.core.may_create(world.starts[0], MONDAY_NOON + world.now)


def test_replicas_go_where_it_has_been_and_the_next_evening_needs_none():
    world = running(nodes={"z": 2})
    end_all(world)
    world.node("a", 2).think(after=60)
    assert world.events == [Why.PREFETCHED]
    assert state(world) == ("Done", "1 of 1 likely nodes are warm")
    assert world.settle(after=DUE).lent(node="z") == 1
    world.settle(after=8 * HOUR).now = DAY + DUE
    world.think()
    assert (pods(world), state(world)[0]) == ([], "Done")


@pytest.mark.parametrize(
    ("replicas", "busy", "pool", "expected"),
    [
        pytest.param(4, "", {}, ["a", "b"], id="as many nodes as placement fills"),
        pytest.param(2, "", {}, ["a", "b"], id="two, as a workload spans them"),
        pytest.param(1, "a", {}, ["b"], id="idle nodes first"),
        pytest.param(4, "ab", {}, ["a", "c"], id="then those that tenants may leave"),
        pytest.param(6, "abc", {"capacity": {"maxGPUs": 1}}, ["a"], id="within the cap"),
        pytest.param(6, "bc", {"capacity": {"reserveGPUs": 5}}, ["a"], id="and the reserve"),
        pytest.param(6, "", {"prefetch": {"enabled": True, "parallelism": 2}}, ["a", "b"], id="2"),
        pytest.param(0, "", {}, [], id="none for a workload that is scaled to zero"),
    ],
)
def test_likely_nodes(replicas, busy, pool, expected):
    world = before_opening(replicas, {"a": 2, "b": 2, "c": 2}, **pool)
    for node in busy:
        world.tenant(f"job-{node}", 2, node=node)
    world.think()
    assert pods(world) == expected


def test_a_node_that_the_workload_cannot_use_is_not_likely():
    assert pods(running(nodes={"a": 1, "b": 2}, workload={"gpus": 2})) == ["b"]


def test_two_workloads_take_turns_on_a_node():
    world = running(nodes={"a": 2})
    world.workload("code", 1).think()
    assert [each.workload.name for each in world.starts] == ["chat"]
    end_all(world)
    world.think()
    assert [each.workload.name for each in world.starts] == ["chat", "code"]


@pytest.mark.parametrize(
    ("pool", "workload", "expected"),
    [
        ({}, {}, [Fetch.WEIGHTS, Fetch.WEIGHTS]),
        ({"cache": {}}, {}, [Fetch.IMAGE, Fetch.IMAGE]),
        ({"cache": {"enabled": True, "claimName": "models"}}, {}, [Fetch.WEIGHTS, Fetch.IMAGE]),
        ({}, {"args": ["--load-format", "dummy"]}, [Fetch.IMAGE, Fetch.IMAGE]),
    ],
)
def test_what_is_fetched(pool, workload, expected):
    world = running(replicas=4, workload=workload, **pool)
    end_all(world)
    world.think(after=120)
    assert ([each.fetch for each in world.starts], state(world)[0]) == (expected, "Done")


def test_an_image_that_cannot_run_the_command_has_been_pulled_all_the_same():
    world = running(cache={})
    end_all(world, "exit code 128: exec: true: executable file not found")
    assert state(world)[0] == "Done"


@pytest.mark.parametrize(
    ("resource", "amount"), [("cpu", 127_500), ("memory", (2 << 40) - (1 << 30)), ("pods", 110)]
)
def test_a_tenant_that_needs_its_room_has_it_drained(resource, amount):
    world = running(nodes={"a": 2})
    assert world.tenant("job", 0, requests={resource: amount}).think() == ["TenantReclaim"]
    assert world.drains[0].borrower.grace == 0
    world.end_drains()
    world.bind("job", "a")
    world.think(after=120)
    assert pods(world) == []


def test_a_tenant_that_needs_only_the_gpus_leaves_it_be():
    world = running(nodes={"a": 2})
    assert world.tenant("job", 2).think() == []
    world.bind("job", "a")
    assert (world.think(), pods(world)) == ([], ["a"])


def grow_tenant(world):
    world.tenant("job", 0, node="a", requests={"cpu": 128_000}, growing=True)


def lose_hub(world):
    world.core.observe_sync(SyncState(("*",), connection=Connection.DRAINING, tried=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.change("pool", pause=Pause()),
        lambda world: world.change("pool", pause=Pause(until=MONDAY_NOON + HOUR - 60)),
        lambda world: world.pool(**POOL, workloads={"inference": False}),
        lambda world: world.pool(**POOL | {"prefetch": {"enabled": False}}),
        lambda world: world.pool(**POOL | {"cache": {}}),
        lambda world: world.remove("pool"),
        lambda world: world.remove("chat"),
        lambda world: world.workload("chat", 0),
        lambda world: world.workload("chat", 1, model="another"),
        lambda world: world.change("a", pressure="DiskPressure"),
        lambda world: world.change("a", cordoned=True),
        lambda world: world.change("a", labels={"gpupoold.dev/lend": "false"}),
        lambda world: world.change("a", taints=(Taint("team", "NoSchedule"),)),
        grow_tenant,
        lose_hub,
    ],
)
def test_what_stops_it(change):
    world = running(nodes={"a": 2})
    change(world)
    assert (world.think(), world.events) == ([None], [Why.PREFETCH_STOPPED])


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.change("a", pressure="DiskPressure"),
        lambda world: world.change("a", pressure="DiskPressure").change("a", pressure=""),
        lambda world: world.tenant("job", 0, node="a", requests={"ephemeral-storage": 70 << 30}),
        lambda world: world.watches(stale="pods"),
        lose_hub,
    ],
)
@pytest.mark.parametrize("changed", [False, True])
def test_what_keeps_it_from_starting(change, changed):
    world = before_opening(nodes={"a": 2})
    world.change("a", allocatable=world.nodes["a"].allocatable | {"ephemeral-storage": 100 << 30})
    if changed:
        change(world)
    world.think()
    assert pods(world) == ([] if changed else ["a"])


def test_it_is_gone_before_the_opening():
    world = running()
    assert world.starts[0].closes_at == MONDAY_NOON + HOUR
    assert world.think(after=DUE - 10) == [None]
    world.end_drains()
    assert (world.settle(after=10).lent(), pods(world)) == (1, [])


def test_it_gives_up_the_quota_that_a_replica_of_an_open_pool_may_need():
    world = running(workload={"pool": "pool"}).node("x", 2, labels={"open": "yes"})
    world.pool("open", nodeSelector={"open": "yes"}).workload("code", 1, pool="open").think()
    world.act(world.core.create_refused(world.starts[-1], "exceeded quota", world.now, MONDAY_NOON))
    assert (world.think(), world.events[-1]) == ([None], Why.PREFETCH_STOPPED)


@pytest.mark.parametrize(
    ("cache", "prefetch", "expected"),
    [(True, None, ["a"]), (True, False, []), (False, None, []), (False, True, ["a"])],
)
def test_a_pool_with_a_cache_prefetches_unless_it_says_otherwise(cache, prefetch, expected):
    assert pods(running(cache={"enabled": cache}, prefetch={"enabled": prefetch})) == expected


def test_it_runs_before_a_blackout_ends():
    blackouts = [{"start": "2027-01-04T00:00", "end": "2027-01-04T13:00"}]
    assert pods(running(schedule={"blackouts": blackouts})) == ["a"]


@pytest.mark.parametrize(("since", "expected"), [(0, ["a"]), (DUE + 1, [])])
def test_it_runs_before_a_pause_ends_unless_that_began_within_the_lead_time(since, expected):
    world = World(a=2).pool(prefetch={"enabled": True}).workload("chat", 1)
    began = format_time(MONDAY_NOON + since)
    status = {"conditions": [{"type": "Paused", "status": "True", "lastTransitionTime": began}]}
    world.change("pool", pause=Pause(until=MONDAY_NOON + HOUR), status=status).think(after=DUE + 2)
    assert pods(world) == expected


def test_under_a_hub_it_prepares_for_replicas_that_other_clusters_have_now():
    world = World(a=2).pool(**POOL)
    share = Assignment(
        {"chat": WorkloadSpec(model="chat", replicas=0)}, {}, {"chat": 0}, {"chat": 2}
    )
    world.core.observe_sync(SyncState(("*",), share, Connection.CONNECTED, tried=True, error=""))
    world.think(after=DUE)
    assert pods(world) == ["a"]
    world.update(*world.ledger.prefetching, bound=True)
    assert world.tenant("job", 0, requests={"cpu": 128_000}).think() == ["TenantReclaim"]
    (pool,), _ = sync_report(world.view(), world.drains)
    assert pool.draining == ()


@pytest.mark.parametrize(
    ("nodes", "error", "tries"),
    [(1, "exit code 1: 403", 3), (1, "Evicted: disk", 1), (8, "no", 12)],
)
def test_failures_are_told_and_tried_only_so_often_and_are_not_the_workloads(nodes, error, tries):
    world = running(replicas=nodes, nodes={f"n{number}": 1 for number in range(nodes)})
    while world.now < HOUR - 120:
        end_all(world, error)
        world.think(after=30)
    assert len(world.starts) == tries
    assert set(world.events) == {Why.PREFETCH_FAILED}
    assert state(world)[0] == "Failed" and state(world)[1].endswith(error)
    assert not world.core.observed.health.errors
    assert world.settle(after=120).lent() == nodes


@pytest.mark.parametrize(
    "fields", [{"bound": True, "error": "ErrImagePull: denied"}, {"gates": "kueue"}, {}]
)
def test_one_that_is_stuck_makes_way_for_the_next(fields):
    world = before_opening()
    world.think()
    world.update(*world.ledger.prefetching, **fields)
    assert (world.think(after=61), world.events) == ([None], [Why.PREFETCH_FAILED])


def test_a_refused_or_rewritten_pod_is_no_failure_of_the_workload():
    world = before_opening(replicas=4)
    world.think()
    refused, rewritten = world.starts
    world.act(world.core.create_refused(refused, "no", world.now, MONDAY_NOON))
    world.update(rewritten.name, prefetches="", model="chat")
    assert [each.reason for each in world.drains] == [DrainReason.UNHEALTHY]
    world.think()
    assert (state(world)[0], world.core.observed.health.errors) == ("Failed", {})


def test_one_that_must_be_forced_costs_its_node_no_rest():
    world = running().remove("chat")
    world.think()
    (name,) = world.ledger.drains
    world.send(name)
    world.send(name, after=5)
    assert world.events[-1] is Why.FORCE_DELETED and not world.ledger.nodes["a"].resting_until


def test_a_new_operator_lets_it_finish_and_starts_no_second():
    world = restarted(running())
    assert (pods(world), world.starts, world.drains) == (["a"], [], [])
    end_all(world)
    assert state(world)[0] == "Done"


def test_a_new_operator_knows_the_warm_nodes():
    world = running(nodes={"z": 2})
    end_all(world)
    world.node("a", 2).think(after=30)
    world = restarted(world)
    assert (pods(world), state(world)[0]) == ([], "Done")
    assert world.settle(after=DUE).lent(node="z") == 1
