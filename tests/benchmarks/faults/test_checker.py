"""Doctored histories: each promise is kept in one, and broken by a small change to it."""

import subprocess
import sys

import attrs
import pytest

from benchmarks.faults import check_drains, check_requests, check_starts, excuses
from benchmarks.faults.check import check
from benchmarks.faults.history import Calm, Doubt, Ending, Fault, History, Read, Rejection, Request
from benchmarks.faults.layout import HOSTNAME, POOL, ZONE
from benchmarks.faults.world import Node, Pod, Pool, Workload, World
from gpupoold.api.names import DrainReason
from tests.support.audit import Write

GRACE = 8
OTHER = Pool("other")


def nodes(**gpus):
    """A node's zone is the first letter of its name. Pool `q` has those of zone z."""
    return {
        name: Node(count, {HOSTNAME: name, ZONE: name[0], POOL: "q" if name[0] == "z" else "p"})
        for name, count in gpus.items()
    }


def pools(pool):
    """Pool `p`, if any, beside one that never changes."""
    return {"q": OTHER} | ({"p": pool} if pool else {})


class Story:
    """Writes a history in which each revision takes one second. Node `a` has two GPUs."""

    def __init__(self):
        world = World(1, nodes(a=2), pools=pools(Pool("uid")), leader="id-1")
        world = attrs.evolve(world, workloads={"chat": Workload(9)})
        self.history = History([world], operators=frozenset({"one", "two"}))
        for user, identity in (("one", "id-1"), ("two", "id-2")):
            self.write(
                "update", "leases", user=user, request={"spec": {"holderIdentity": identity}}
            )

    @property
    def world(self):
        return self.history.worlds[-1]

    @property
    def now(self):
        return self.world.revision

    def change(self, **fields):
        self.history.worlds.append(attrs.evolve(self.world, revision=self.now + 1, **fields))

    def put(self, pod):
        self.change(pods={**self.world.pods, pod.name: pod})

    def edit(self, name, **fields):
        self.put(attrs.evolve(self.world.pods[name], **fields))

    def remove(self, name):
        self.change(pods=self.world.without({name}).pods)

    def wait(self, seconds):
        for _ in range(seconds):
            self.change()

    def write(self, verb, resource, name="", *, user="one", code=200, request=None):
        fields = user, verb, "v1", resource, "", "", name, code, self.now + 0.5, request, None
        self.history.writes.append(Write(*fields))

    def read(self, pool="p"):
        self.history.reads.append(Read("one", pool, self.now + 0.25, self.now))

    def lend(self, *names, node="a", read=True, priority=-1, pool="p", workload="chat"):
        own = {"pool": pool, "pool_uid": "uid" if pool == "p" else OTHER.uid, "workload": workload}
        for name in names:
            if read:
                self.read(pool)
            self.write("create", "pods", name)
            self.put(Pod(name, pin=node, priority=priority, grace=GRACE, created=self.now, **own))
            self.edit(name, node=node, ready=True)

    def drain(self, name, reason="", tenant="", **options):
        self.write("delete", "pods", name, request={"preconditions": {"uid": name}, **options})
        self.edit(name, deleting=True)
        if reason:
            message = f"{name} on a: " + (tenant and f"for pod default/{tenant}")
            self.write("create", "events", request={"reason": reason, "message": message})

    def tenant(self, gpus=1, **fields):
        self.put(Pod("job", gpus, created=self.now, unschedulable=True, **fields))

    def job(self, count, gpus, **fields):
        job = Pod("job", gpus, job="job", count=count, unschedulable=True, **fields)
        self.change(jobs={"job": job})

    def calm(self, **fields):
        self.history.calms.append(Calm(self.now, self.now, self.now, **fields))

    def fault(self, kind):
        self.history.faults.append(Fault(kind, self.now, self.now + 10, hit=True))

    def request(self, ending, workload="chat"):
        self.history.requests.append(Request(self.now + 0.6, self.now + 0.9, workload, ending))

    def broken(self):
        return [violation.promise for violation in check(self.history).violations]

    def allowed(self):
        return list(+check(self.history).allowances)


@pytest.fixture
def story():
    """Both GPUs are lent, and all is calm."""
    story = Story()
    story.lend("old", "new")
    story.calm()
    return story


def test_the_checker_shares_no_decision_with_the_operator():
    script = "import sys, benchmarks.faults.check, benchmarks.faults.witness; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "benchmarks.faults.check_drains" in loaded
    assert not [m for m in loaded if m.startswith(("gpupoold.policy", "gpupoold.controller"))]


def test_a_reclaim_and_the_lending_after_it_break_nothing_and_need_no_allowance(story):
    story.tenant()
    story.drain("new", "TenantReclaim", "job")
    story.remove("new")
    story.edit("job", node="a")
    story.calm()
    story.remove("job")
    story.lend("next")
    assert (story.broken(), story.allowed()) == ([], [])
    assert check(story.history).judged["starts"] == 3


@pytest.mark.parametrize(
    ("verb", "resource", "name"),
    [("patch", "nodes", "a"), ("delete", "pods", "job"), ("patch", "pods", "old")],
)
def test_a_write_to_a_node_or_a_tenant_is_caught_even_if_it_was_refused(
    story, verb, resource, name
):
    story.tenant(3)
    story.write(verb, resource, name, user="someone else")
    assert story.broken() == []
    story.write(verb, resource, name, code=403)
    assert story.broken() == [1]


@pytest.mark.parametrize("options", [{}, {"preconditions": {"resourceVersion": "5"}}])
def test_a_delete_by_name_alone_is_caught(story, options):
    story.write("delete", "pods", "old", request=options)
    assert story.broken() == [1]


@pytest.mark.parametrize(("gpus", "broken"), [(2, [2]), (3, [])])
def test_only_a_unschedulable_tenant_may_wait_through_a_calm_spell(story, gpus, broken):
    story.tenant(gpus)
    story.calm()
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("needs", "broken"), [((ZONE, "a"), [2]), ((HOSTNAME, "a"), [2]), ((ZONE, "c"), []), (None, [])]
)
def test_a_tenant_must_run_if_its_volume_is_on_a_lent_node(story, needs, broken):
    story.change(volumes={"data": needs} if needs else {})
    story.tenant(volume="data")
    story.calm()
    assert story.broken() == broken


@pytest.mark.parametrize(("peer_on", "broken"), [("b", [2]), ("a", [])])
def test_a_tenant_that_spreads_must_run_if_the_emptiest_zone_is_lent(story, peer_on, broken):
    story.change(nodes=nodes(a=2, b=0))
    story.put(Pod("peer", 0, node=peer_on, app="x"))
    story.tenant(app="x", spreads=True)
    story.calm()
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("count", "fields", "broken"),
    [
        (2, {}, [2]),
        (3, {}, []),
        (2, {"queued": True}, [2]),
        (2, {"queued": True, "shares": ZONE}, []),
        (2, {"queued": True, "hopeless": True}, []),
        (1, {"pin": "a", "names_node": True}, [2]),
    ],
    ids=["gang", "too large", "queued", "no zone holds it", "over quota", "names its node"],
)
def test_a_job_must_run_if_all_of_it_would_without_lending(story, count, fields, broken):
    story.change(nodes=nodes(a=2, b=2))
    story.job(count, 2, **fields)
    story.calm()
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("gpus", "names_node", "broken"), [(1, True, []), (3, True, [3]), (1, False, [3])]
)
def test_a_pod_that_overfills_its_node_explains_a_drain_if_it_can_run_there(
    story, gpus, names_node, broken
):
    story.job(1, gpus, pin="a", names_node=names_node)
    story.drain("new", "OverCapacity")
    assert story.broken() == broken


def flap(story, name):
    well = story.world.nodes
    story.change(nodes={**well, name: attrs.evolve(well[name], flapping=True)})
    story.change(nodes=well)


@pytest.mark.parametrize(("refused", "broken"), [(False, [3]), (True, [])])
def test_a_flap_explains_only_the_drain_of_a_borrower_that_it_had_refused(story, refused, broken):
    flap(story, "a")
    story.edit("new", unschedulable=refused)
    story.drain("new", "NodeUnavailable")
    assert story.broken() == broken


@pytest.mark.parametrize(("flaps", "broken"), [(False, [3]), (True, [])])
def test_a_tenant_need_not_wait_for_free_room_on_a_node_that_flaps(story, flaps, broken):
    story.change(nodes=nodes(a=2, b=2))
    story.calm()
    story.tenant()
    if flaps:
        flap(story, "b")
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken


def test_a_gang_waits_until_its_last_pod_is_bound(story):
    story.change(nodes=nodes(a=2, b=2))
    story.job(2, 2)
    story.put(Pod("job-0", 2, node="b", job="job"))
    story.calm()
    story.change(pods={"job-0": story.world.pods["job-0"]})
    story.put(Pod("job-1", 2, node="a", job="job"))
    story.calm()
    assert story.broken() == [2]


@pytest.mark.parametrize(("count", "broken"), [(2, [3, 3]), (3, [3]), (4, []), (5, [3, 3])])
def test_a_gang_explains_only_the_drains_that_complete_it(story, count, broken):
    story.change(nodes=nodes(a=2, b=2))
    story.calm()
    story.job(count, 1)
    story.drain("new", "TenantReclaim", "job")
    story.drain("old", "TenantReclaim", "job")
    assert story.broken() == broken


@pytest.mark.parametrize(("zone", "broken"), [("a", []), ("b", [3])])
def test_a_drain_is_needed_only_where_the_tenants_volume_is(story, zone, broken):
    story.change(nodes=nodes(a=2, b=2), volumes={"data": (ZONE, zone)})
    story.calm()
    story.tenant(volume="data")
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken


def test_a_drain_that_ignores_a_volume_is_excused_only_during_a_fault(story):
    story.change(nodes=nodes(a=2, b=0), volumes={"data": (ZONE, "b")})
    story.tenant(volume="data")
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == [3]
    story.history.faults.append(Fault("429 storm", 0, story.now, hit=True))
    assert (story.broken(), story.allowed()) == ([], [excuses.UNSEEN_VOLUME])


@pytest.mark.parametrize(("refused", "broken"), [(True, []), (False, [3])])
def test_a_queued_job_needs_no_verdict_of_its_own_behind_one_that_was_refused(
    story, refused, broken
):
    first = Pod("first", 3, job="first", queued=True, unschedulable=refused)
    story.change(
        jobs={"first": first, "job": Pod("job", job="job", created=story.now, queued=True)}
    )
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("rival", "broken"),
    [
        (Workload(1, priority=1), []),
        (Workload(1), []),
        (Workload(1, gpus=2), [3]),
        (Workload(1, priority=-1), [3]),
        (Workload(0, priority=1), [3]),
    ],
    ids=["higher", "poorer", "would be richer", "lower", "has all it wants"],
)
def test_only_a_higher_or_a_poorer_workload_displaces(story, rival, broken):
    story.change(workloads={**story.world.workloads, "rival": rival})
    story.drain("new", "Displaced")
    assert story.broken() == broken


@pytest.mark.parametrize(("ready", "broken"), [(False, []), (True, [3])])
def test_but_any_that_is_short_displaces_a_replica_that_starts_above_replicas(story, ready, broken):
    story.edit("new", ready=ready)
    story.calm()
    story.change(workloads={"chat": Workload(1), "rival": Workload(1, priority=-1)})
    story.drain("new", "Displaced")
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("wants", "ready", "broken"), [(1, False, []), (1, True, [4]), (0, False, [4])]
)
def test_one_replica_too_many_may_last_while_it_starts(story, wants, ready, broken):
    story.edit("new", ready=ready)
    story.change(workloads={"chat": Workload(wants)})
    story.calm()
    assert story.broken() == broken


@pytest.mark.parametrize(("seed", "broken"), [("--seed=2", []), ("", [3])])
def test_only_a_borrower_of_an_earlier_spec_is_replaced(story, seed, broken):
    story.change(workloads={"chat": Workload(9, seed=seed)})
    story.drain("new", "SpecChanged")
    assert story.broken() == broken


@pytest.mark.parametrize(("seconds", "broken"), [(0, []), (9, [3])])
def test_a_displacement_may_overtake_the_drain_that_leaves_its_rival_short(story, seconds, broken):
    story.change(nodes=nodes(a=2, z=1))
    story.lend("rivals", node="z", pool="q", workload="rival")
    story.change(
        workloads={**story.world.workloads, "rival": Workload(1)}, pools={"p": Pool("uid")}
    )
    story.drain("new", "Displaced")
    story.wait(seconds)
    story.drain("rivals", "PoolRemoved")
    assert story.broken() == broken
    assert story.allowed() == ([] if broken else [excuses.SAME_ROUND])


@pytest.mark.parametrize(("node", "broken"), [("a", []), ("b", [3])])
def test_an_unreadable_pod_explains_drains_on_its_own_node(story, node, broken):
    story.put(Pod("odd", 0, node=node, unreadable=True))
    story.drain("new", "NodeUnavailable")
    assert story.broken() == broken


@pytest.mark.parametrize("reason", ["OverCapacity", "InferenceDisabled"])
def test_one_pools_limit_is_no_cause_to_drain_in_another(story, reason):
    story.change(pools={"p": Pool("uid"), "q": Pool("other", cap=0, closed="blackout")})
    story.drain("new", reason)
    assert story.broken() == [3]


def test_each_pool_has_its_own_cap_and_nodes(story):
    story.change(nodes=nodes(a=3, z=2), pools={"p": Pool("uid"), "q": Pool("other", cap=1)})
    story.lend("first", node="z", pool="q")
    assert story.broken() == []
    story.lend("second", node="z", pool="q")
    assert story.broken() == [4]
    story.lend("trespasser", node="z")
    assert story.broken() == [4, 4]


def test_a_start_on_a_node_with_too_many_gpus_is_caught(story):
    story.change(nodes=nodes(a=2, b=4097))
    story.lend("credulous", node="b")
    assert story.broken() == [4]


def test_a_workload_keeps_no_more_than_its_replicas_through_a_calm_spell(story):
    story.change(workloads={"chat": Workload(1), "code": Workload(9)})
    story.calm()
    assert story.broken() == [4]


def test_lending_the_room_that_was_freed_for_a_tenant_is_caught(story):
    story.tenant()
    story.drain("new", "TenantReclaim", "job")
    story.remove("new")
    story.lend("thief")
    assert story.broken() == [2]


@pytest.mark.parametrize(("in_turn", "broken"), [(True, [2]), (False, [])])
def test_a_tenants_drains_must_not_wait_for_each_other(story, in_turn, broken):
    story.tenant(2, pin="a")
    story.drain("new", "TenantReclaim", "job")
    if in_turn:
        story.remove("new")
    story.drain("old", "TenantReclaim", "job")
    story.change(pods=story.world.without({"old", "new"}).pods)
    story.edit("job", node="a")
    slow = frozenset({"old", "new"})
    story.history.doubts.append(Doubt("drill", story.now, story.now, story.now, False, "job", slow))
    assert story.broken() == broken


def test_a_borrower_that_the_scheduler_would_not_preempt_is_caught():
    story = Story()
    story.lend("proud", priority=0)
    assert story.broken() == [2]


@pytest.mark.parametrize(
    ("preempts", "down", "broken"), [(True, True, [2]), (False, True, []), (False, False, [6])]
)
def test_a_tenant_outwaits_no_doubt_and_no_outage_that_it_could_preempt_in(
    story, preempts, down, broken
):
    story.tenant(preempts=preempts)
    story.history.doubts.append(Doubt("trouble", story.now, story.now, story.now, down))
    assert story.broken() == broken


@pytest.mark.parametrize("reason", ["", *DrainReason])
def test_no_reason_excuses_a_drain_for_a_unschedulable_tenant(story, reason):
    story.tenant(3)
    story.drain("new", reason)
    assert story.broken() == [3]


@pytest.mark.parametrize("told", [(), ("TenantReclaim", "job")])
def test_a_second_drain_for_the_same_need_is_caught(story, told):
    story.tenant()
    story.drain("new", *told)
    story.drain("old", *told)
    assert story.broken() == [3]


def test_a_drain_for_a_tenant_with_room_elsewhere_is_caught(story):
    story.change(nodes=nodes(a=2, b=2))
    story.calm()
    story.tenant()
    story.drain("new")
    assert story.broken() == [3]


@pytest.mark.parametrize(
    ("seconds", "tried_again", "broken"), [(100, False, []), (200, False, [3]), (100, True, [3])]
)
def test_a_rejected_pod_excuses_a_drain_for_two_minutes_unless_it_has_had_its_next_try(
    story, seconds, tried_again, broken
):
    story.history.rejections.append(
        Rejection(Pod("job-1", pin="a", job="job"), story.now, story.now)
    )
    if tried_again:
        story.put(Pod("job-2", node="a", job="job"))
    story.wait(seconds)
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken
    assert story.allowed() == ([] if broken else [excuses.NO_NEXT_TRY])


@pytest.mark.parametrize(("calm", "broken"), [(False, []), (True, [3])])
def test_a_job_that_has_left_its_queue_holds_room_until_the_next_calm_spell(story, calm, broken):
    story.change(nodes=nodes(a=2, b=1))
    story.calm()
    story.change(jobs={"first": Pod("first", job="first", queued=True)})
    story.change(jobs={})
    if calm:
        story.calm()
    story.tenant()
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken
    assert story.allowed() == ([] if broken else [excuses.LEFT_QUEUE])


@pytest.mark.parametrize(
    ("fault", "broken"), [("watch silent until noticed", []), ("429 storm", [3])]
)
def test_a_job_that_is_gone_gets_a_drain_only_while_a_watch_is_silent(story, fault, broken):
    story.change(nodes=nodes(a=2, b=1))
    story.calm()
    story.job(1, 1, queued=True)
    story.change(jobs={})
    story.put(Pod("other", node="b"))
    story.fault(fault)
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken


@pytest.mark.parametrize(("later", "broken"), [(1, []), (9, [3])])
def test_room_elsewhere_does_not_count_if_a_start_was_planned_there(story, later, broken):
    story.change(nodes=nodes(a=2, b=1))
    story.calm()
    story.tenant()
    story.history.posts.append(("one", story.now + later, Pod("next", pin="b", pool="p")))
    story.drain("new", "TenantReclaim", "job")
    assert (story.broken(), story.allowed()) == (broken, [] if broken else [excuses.PLANNED])


@pytest.mark.parametrize(("seconds", "broken"), [(0, [3] * 4), (15, [3])])
def test_other_room_may_be_tried_only_after_a_while_and_on_three_nodes(seconds, broken):
    story = Story()
    story.change(nodes=nodes(a=1, b=1, c=1, d=1, free=1))
    for node in "abcd":
        story.lend(f"on-{node}", node=node)
    story.calm()
    story.tenant()
    story.wait(seconds)
    for node in "abcd":
        story.drain(f"on-{node}", "TenantReclaim", "job")
    assert story.broken() == broken
    assert story.allowed() == ([excuses.OTHER_ROOM] if seconds else [])


@pytest.mark.parametrize(("seconds", "broken"), [(0, [3]), (3, [])])
def test_a_tenant_that_may_preempt_is_left_to_the_scheduler_at_first(story, seconds, broken):
    story.tenant(preempts=True)
    story.wait(seconds)
    story.drain("new")
    assert story.broken() == broken


def test_a_cause_that_has_passed_counts_until_the_next_calm_spell(story):
    story.tenant(2)
    story.remove("job")
    story.drain("new")
    assert (story.broken(), story.allowed()) == ([], [check_drains.PAST_CAUSE])
    story.calm()
    story.drain("old")
    assert story.broken() == [3]


@pytest.mark.parametrize("pool", [Pool("uid", cap=0), Pool("uid", closed="blackout"), None])
def test_a_limit_that_was_lifted_before_a_start_is_no_cause_to_drain_it(story, pool):
    story.change(pools=pools(pool))
    story.drain("new")
    story.remove("new")
    story.change(pools=pools(Pool("uid")))
    story.lend("later")
    story.drain("old")
    assert story.broken() == []
    story.drain("later")
    assert story.broken() == [3]


@pytest.mark.parametrize(("again", "broken"), [(False, [3]), (True, [])])
def test_an_event_binds_a_drain_to_its_reason_unless_it_may_be_of_a_later_one(story, again, broken):
    story.change(pools=pools(None))
    if again:
        story.drain("new")
    story.drain("new", "TenantReclaim", "job")
    assert story.broken() == broken


def test_a_create_that_got_no_answer_counts_against_the_cap(story):
    story.history.posts += [("one", 1, pod) for pod in story.world.borrowers()]
    story.history.posts.append(("one", 2, Pod("lost elsewhere", pool="q")))
    story.change(pools=pools(Pool("uid", cap=2)))
    story.drain("new", "OverCapacity")
    assert story.broken() == [3]
    story.history.posts.append(("one", 3, Pod("lost", pool="p")))
    assert (story.broken(), story.allowed()) == ([], [excuses.LOST_CREATES])


@pytest.mark.parametrize(
    ("hub", "age", "broken"), [(True, 0, []), (True, 10, [3]), (False, 0, [3])]
)
def test_a_hub_may_take_back_only_a_replica_that_overtook_its_reply(story, hub, age, broken):
    story.history.hub = hub
    story.wait(age)
    story.drain("new", "ScaleDown")
    assert story.broken() == broken
    assert story.allowed() == ([] if broken else [excuses.OVERTAKEN])


def test_a_shortened_grace_period_is_caught(story):
    story.tenant()
    story.drain("new", gracePeriodSeconds=GRACE - 1)
    assert story.broken() == [3]


@pytest.mark.parametrize(("seconds", "broken"), [(GRACE + 3, [3]), (GRACE + 4, [])])
def test_a_forced_delete_must_wait_for_five_seconds_past_the_grace_period(story, seconds, broken):
    story.tenant()
    story.drain("new")
    story.wait(seconds)
    story.drain("new", gracePeriodSeconds=0)
    assert story.broken() == broken


def test_a_lost_hub_explains_a_drain_only_together_with_a_jump_of_the_clock(story):
    story.fault("hub restart")
    story.drain("new", "Disconnected")
    assert story.broken() == [3]
    story.history.faults.append(Fault("clock jump", story.now - 1, story.now, hit=True))
    assert (story.broken(), story.allowed()) == ([], [excuses.FALSE_CLOCK])
    story.wait(20)
    story.drain("old")
    assert story.broken() == [3]


CHANGES = [
    ({"pools": pools(Pool("uid", cap=0))}, 4),
    ({"pools": pools(Pool("uid", closed="the brake is on"))}, 4),
    ({"pools": pools(Pool("made again"))}, 4),
    ({"pools": pools(None)}, 4),
    ({"leader": "id-2"}, 6),
]


@pytest.mark.parametrize(("change", "promise"), CHANGES)
@pytest.mark.parametrize("read", [True, False])
def test_a_start_past_a_limit_or_by_a_deposed_leader_is_caught(change, promise, read):
    story = Story()
    story.change(**change)
    story.lend("late", read=read)
    assert story.broken() == [promise]


@pytest.mark.parametrize("change", [change for change, _ in CHANGES])
def test_a_change_that_overtakes_a_create_is_allowed_and_counted(change):
    story = Story()
    story.read()
    story.change(**change)
    story.lend("overtaken", read=False)
    assert (story.broken(), story.allowed()) == ([], [check_starts.IN_FLIGHT])


def test_a_draining_borrower_counts_against_the_cap(story):
    story.change(nodes=nodes(a=3), pools=pools(Pool("uid", cap=2)))
    story.edit("new", deleting=True)
    story.lend("eager")
    assert story.broken() == [4]


@pytest.mark.parametrize("pool", [Pool("uid", cap=1), Pool("uid", closed="blackout"), None])
def test_what_a_change_puts_over_a_limit_must_be_gone_after_a_calm_spell(story, pool):
    story.change(pools=pools(pool))
    story.calm()
    assert set(story.broken()) == {4}


@pytest.mark.parametrize("ending", [Ending.CUT_SHORT, Ending.REFUSED])
def test_a_request_may_end_early_only_if_no_replica_is_ready_throughout(story, ending):
    story.request(ending, "code")
    assert story.broken() == []
    story.request(ending)
    assert story.broken() == [5]  # they were ready in the calm spell, even if never routed to
    story.history.calms.clear()
    assert story.broken() == []
    story.history.serving["old"] = story.now
    assert story.broken() == [5]
    story.write("delete", "pods", "old", user="scheduler")
    assert story.broken() == []


@pytest.mark.parametrize(
    ("ending", "fault", "excused"),
    [
        (Ending.BROKEN, "gateway kill -9", True),
        (Ending.UNANSWERED, "gateway restart", True),
        (Ending.BROKEN, "gateway restart", False),
        (Ending.UNANSWERED, "etcd restart", False),
        (Ending.GARBLED, "gateway kill -9", False),
    ],
)
def test_only_the_gateways_own_end_excuses_a_broken_request(story, ending, fault, excused):
    story.fault(fault)
    story.request(ending)
    expected = ([], [check_requests.GATEWAY_DOWN]) if excused else ([5], [])
    assert (story.broken(), story.allowed()) == expected


def test_a_request_that_the_gateway_did_not_count_is_caught(story):
    story.calm(uncounted=1)
    assert story.broken() == [5]


def test_a_start_in_doubt_is_caught():
    story = Story()
    story.history.doubts.append(Doubt("hub lost", story.now, story.now + 1, story.now))
    story.lend("rash")
    assert story.broken() == [6]
