"""Which queued Workloads Kueue would admit if it had the room, by its source's rules."""

import random

import attrs
import pytest

from gpupoold.api.records import Node
from gpupoold.policy.demand import tracker
from gpupoold.policy.demand.kueue import flavors as kueue_flavors
from gpupoold.policy.demand.kueue.assignments import SPARE, SPARE_WITHOUT_ROOM
from gpupoold.policy.demand.kueue.backlog import WINDOW
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import Feed, read
from tests.support.ledgers import admits

BASE = k.topology(), k.kueue_flavor("h100"), k.kueue_flavor("a100")
TEAM = k.queue({"h100": 4})
ALL = {"cohortName": "all"}
LOWER, ANY = {"withinClusterQueue": "LowerPriority"}, {"reclaimWithinCohort": "Any"}


def team(gpus, **spec):
    return k.queue({"h100": gpus}, **spec)


def other(gpus, **spec):
    return k.queue({"h100": gpus}, "other", **spec)


def running(gpus, queue="team", **more):
    return k.admitted(k.job(f"running-{queue}", gpus, 1, queueName=queue, **more))


def with_status(made, *conditions, **status):
    conditions = [*made["status"]["conditions"], *conditions]
    return made | {"status": made["status"] | status | {"conditions": conditions}}


def names(feed):
    return sorted(key.rpartition("/")[2] for key in feed.demands.current)


QUOTAS = {
    "nominal": (team(4), 4),
    "less what is used": ([*team(4), running(3)], 1),
    "a Workload that has finished uses none": (
        [*team(4), with_status(running(3), o.condition("Finished", "True", "Succeeded"))],
        4,
    ),
    "nor do its pods that have": (
        [*team(4), with_status(running(3), reclaimablePods=[{"name": "main", "count": 2}])],
        3,
    ),
    "one that is deactivated does, until it is evicted": ([*team(4), running(3, active=False)], 1),
    "what the cohort does not use": ([*team(4, **ALL), *other(6, **ALL), running(1, "other")], 9),
    "less what others have borrowed": ([*team(4, **ALL), *other(1, **ALL), running(3, "other")], 2),
    "a borrowing limit": (
        [*team({"nominalQuota": 4, "borrowingLimit": 1}, **ALL), *other(6, **ALL), running(2)],
        3,
    ),
    "another's lending limit": (
        [*team(4, **ALL), *other({"nominalQuota": 6, "lendingLimit": 2}, **ALL)],
        6,
    ),
    "its own lending limit": (
        [
            *team({"nominalQuota": 4, "lendingLimit": 1}, **ALL),
            *other(0, **ALL),
            running(1, "other"),
        ],
        3,
    ),
    "cohorts' own quota": (
        [*team(1, **ALL), k.cohort("all", "root", h100=2), k.cohort("root", h100=4)],
        7,
    ),
    "a cohort's borrowing limit": (
        [
            *team(1, **ALL),
            k.cohort("all", "root", h100={"nominalQuota": 2, "borrowingLimit": 1}),
            k.cohort("root", h100=4),
        ],
        4,
    ),
    "a cycle of cohorts": ([*team(4, **ALL), k.cohort("all", "b"), k.cohort("b", "all")], 0),
    "a cohort as v1beta1 names it": ([*team(4, cohort="all"), *other(2, cohort="all")], 6),
    "what it may preempt": ([*team(4, preemption=LOWER), running(3, priority=-1)], 4),
    "but not its equals": ([*team(4, preemption=LOWER), running(3, second=9)], 1),
    **{
        f"or only {age} equals": (
            [
                *team(4, preemption={"withinClusterQueue": "LowerOrNewerEqualPriority"}),
                running(3, second=second),
            ],
            left,
        )
        for age, second, left in (("newer", 9, 4), ("newer, and not older,", 0, 1))
    },
    "what it may reclaim": (
        [*team(4, preemption=ANY, **ALL), *other(2, **ALL), running(6, "other")],
        4,
    ),
    "but not from its equals, if only from lower priorities": (
        [
            *team(4, preemption={"reclaimWithinCohort": "LowerPriority"}, **ALL),
            *other(2, **ALL),
            running(5, "other"),
        ],
        1,
    ),
    **{
        f"borrowWithinCohort: {policy}": (
            [
                *team(4, preemption={**ANY, "borrowWithinCohort": {"policy": policy}}, **ALL),
                *other(0, **ALL),
                k.cohort("all", h100=2),
                running(6, "other", priority=-1),
            ],
            left,
        )
        for policy, left in (("Never", 4), ("LowerPriority", 6))
    },
    "a stopped ClusterQueue": (team(4, stopPolicy="Hold"), 0),
    "an inactive one": (
        [with_status(TEAM[0], o.condition("Active", "False", "AdmissionCheckInactive")), TEAM[1]],
        0,
    ),
    "a stopped LocalQueue": (
        [TEAM[0], TEAM[1] | {"spec": {"clusterQueue": "team", "stopPolicy": "HoldAndDrain"}}],
        0,
    ),
}


@pytest.mark.parametrize(("objects", "left"), QUOTAS.values(), ids=QUOTAS)
def test_the_most_gpus_that_a_job_can_have(objects, left):
    jobs = (k.job("job", gpus, 1, second=5) for gpus in range(1, 11))
    assert sum(bool(Feed(*BASE, *objects, job).summary) for job in jobs) == left


STRICT = team(4, queueingStrategy="StrictFIFO")
SILENT = {"says": "", "second": 1}
UNCOVERED = "couldn't assign flavors to pod set main: resource memory unavailable in ClusterQueue"
MIXED = [*k.queue({"h100": 4, "plain": 4}), k.kueue_flavor("plain", topology="")]
TAINTED = k.kueue_flavor("h100", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}])
DELAYED = k.admitted(k.job("a"), ready=False)
DELAYED["status"]["admission"]["podSetAssignments"][0]["delayedTopologyRequest"] = "Pending"
CASES = {
    "as many like jobs as fit": ([*TEAM, *(k.job(n) for n in "abc")], ["1x2 now"] * 2),
    "a job that only prefers a level is not like one that requires it": (
        [
            *TEAM,
            k.job("a", 2, asks={"required": "rack"}),
            k.job("b", 2, asks={"preferred": "rack"}),
        ],
        ["2x2 now"] * 2,
    ),
    "one that Kueue has not judged": ([*TEAM, k.job("a", says="")], ["1x2 soon"]),
    "one that lacked the quota that it now has": (
        [*TEAM, k.job("a", says=k.NO_QUOTA)],
        ["1x2 soon"],
    ),
    "one that Kueue is preempting for": (
        [*TEAM, k.job("a", says=f"{k.NO_ROOM}. Pending the preemption of 1 workload(s)")],
        ["1x2 soon"],
    ),
    "a small one behind one over quota": (
        [*TEAM, k.job("a", 3, says=k.OVER_MAXIMUM), k.job("b", **SILENT)],
        ["1x2 soon"],
    ),
    "but not in a strict queue": (
        [*STRICT, k.job("a", 3, says=k.OVER_MAXIMUM), k.job("b", **SILENT)],
        [],
    ),
    "unless Kueue has it for the head": (
        [*STRICT, k.job("a", 3, says=k.OVER_MAXIMUM), k.job("b", second=1)],
        ["1x2 now"],
    ),
    "a strict queue ends at the first that the others leave too little": (
        [*STRICT, k.job("a"), k.job("b", 1, 3, **SILENT), k.job("c", 1, 1, says="", second=2)],
        ["1x2 now"],
    ),
    "pod sets add up": (
        [*TEAM, k.queued("a", *(k.pod_set(1, o.pod_spec(3), name) for name in "xy"))],
        [],
    ),
    "too little CPU": ([*TEAM, k.job("a", cpu="101")], []),
    "Kueue's own count of a request": (
        [
            *TEAM,
            with_status(
                k.job("a", 4), resourceRequests=[{"name": "main", "resources": {o.GPU: 4}}]
            ),
        ],
        ["4x2 now"],
    ),
    "a resource without quota, also for like jobs": (
        [*TEAM, k.job("a", says=UNCOVERED), k.job("b", **SILENT)],
        [],
    ),
    "another's namespace": (
        [*TEAM, k.job("a", says="workload namespace doesn't match ClusterQueue selector")],
        [],
    ),
    "gated": ([*TEAM, k.job("a", says="gated", reason="AdmissionGated")], []),
    "backing off": (
        [*TEAM, with_status(k.job("a"), o.condition("Requeued", "False", "PodsReadyTimeout"))],
        [],
    ),
    "a check to retry": (
        [*TEAM, with_status(k.job("a"), admissionChecks=[{"state": "Retry"}])],
        [],
    ),
    **{
        f"room is sought after a check that is {state}": (
            [*TEAM, with_status(DELAYED, admissionChecks=[{"state": state}])],
            demands,
        )
        for state, demands in (("Ready", ["1x2 soon"]), ("Pending", []))
    },
    "no topology is implied if a flavor has none": ([*MIXED, k.job("a", says="")], []),
    "but one may be asked for": ([*MIXED, k.job("a", asks={"preferred": "rack"})], ["1x2 now"]),
    "a level that the topology lacks": ([*TEAM, k.job("a", asks={"preferred": "zone"})], []),
    "a flavor's taint": ([*TEAM, k.job("a"), TAINTED], []),
    "quota only in a flavor that it does not select": (
        [*k.queue({"h100": 0, "a100": 4}), k.job("a", selects={"card": "h100", "disk": "ssd"})],
        [],
    ),
    "slices on hosts": (
        [
            *TEAM,
            k.job("a", 4, 1, asks={"podSetSliceRequiredTopology": k.HOST, "podSetSliceSize": 2}),
        ],
        ["2x2 now"],
    ),
    "slices in layers": (
        [
            *TEAM,
            k.job(
                "a",
                4,
                1,
                asks={"podsetSliceRequiredTopologyConstraints": [{"topology": "rack", "size": 2}]},
            ),
        ],
        ["2x1+2x1 now"],
    ),
    "without its queue, a head is left out": (
        [k.queued("a", k.pod_set(1, o.pod_spec(), "head"), k.pod_set(2, o.pod_spec(2)))],
        ["2x2 now"],
    ),
}


@pytest.mark.parametrize(("objects", "expected"), CASES.values(), ids=CASES)
def test_what_is_queued_amounts_to(objects, expected):
    assert Feed(*BASE, *objects).summary == expected


@pytest.mark.parametrize("objects", [each for each, _ in (*QUOTAS.values(), *CASES.values())])
def test_the_order_of_events_is_of_no_account_and_nothing_is_left_behind(objects):
    objects = [*(each for each in BASE if TAINTED not in objects), *objects, k.job("z", 1, 1)]
    feed = Feed()
    for made in random.Random(0).sample(objects, len(objects)):
        feed.put(made)
    assert feed.demands.current == Feed(*objects).demands.current
    for made in random.Random(1).sample(objects, len(objects)):
        feed.delete(made)
    kept = (each for each in vars(feed.demands.kueue).values() if isinstance(each, dict | set))
    assert not (feed.demands.current or feed.demands._jobs or any(kept))


def test_a_job_goes_only_to_nodes_of_a_flavor_with_quota_that_have_every_level():
    [pods] = Feed(*BASE, *k.queue({"h100": 1, "a100": 4}), k.job("a")).only.pod_sets
    node = Node("n", {}, {"card": "a100", "rack": "r", k.HOST: "n"})
    assert admits(node, pods.shape)
    for labels in (node.labels | {"card": "h100"}, {"card": "a100", k.HOST: "n"}):
        assert not admits(attrs.evolve(node, labels=labels), pods.shape)


def test_without_the_right_to_read_cohorts_kueue_s_word_is_taken():
    feed = Feed(*BASE, *team(0, **ALL), k.job("a"), k.job("b", says=""))
    assert names(feed) == []
    feed.demands.kueue.set_forbidden(["cohorts.kueue.x-k8s.io"])
    feed.put()
    assert names(feed) == ["a"]


def test_the_next_job_asks_when_quota_is_freed():
    feed = Feed(*BASE, *TEAM, running(3), k.job("a"))
    assert feed.delete(running(3)) == {"Kueue/default/a"}


def test_an_admission_changes_no_other_demand_while_the_quota_has_enough_for_all():
    feed = Feed(*BASE, *team(6), k.job("a"), k.job("b", cpu="1"), k.job("c", cpu="2"))
    assert feed.put(k.admitted(k.job("a"))) == {"Kueue/default/a"}


def test_a_job_that_kueue_found_no_room_for_is_seen_behind_any_backlog():
    backlog = [k.job(f"large-{n}", 8, says="") for n in range(2 * WINDOW)]
    assert names(Feed(*BASE, *TEAM, *backlog, k.job("small", second=1))) == ["small"]


def test_beyond_the_quota_only_the_next_jobs_and_the_smallest_ask():
    backlog = [k.job(f"j{n}", 1, 4, cpu=f"{n + 1}m", second=n, says="") for n in range(100)]
    feed = Feed(*BASE, *TEAM, *backlog, k.job("small", 1, 1, second=100, says=""))
    assert set(names(feed)) == {"small", *(f"j{n}" for n in range(1 + SPARE))}
    feed.put(k.job("told", 1, 4, cpu="1", second=101))
    assert "told" in names(feed)


def test_kueue_s_word_counts_for_the_next_slice_of_an_elastic_job():
    grown = k.job("second", 2, 2)
    feed = Feed(*BASE, *TEAM, k.admitted(k.job("first", 1, 2)), grown)
    assert names(feed) == []
    replaces = {"kueue.x-k8s.io/workload-slice-replacement-for": "default/first"}
    feed.put(grown | {"metadata": grown["metadata"] | {"annotations": replaces}})
    assert names(feed) == ["second"]


def test_a_strict_queue_s_head_may_be_a_younger_job_that_kueue_has_judged():
    requeued = k.job("old", 8, says="")
    head = k.job("head", says=k.NO_QUOTA, second=1)
    assert names(Feed(*BASE, *team(4, queueingStrategy="StrictFIFO"), requeued, head)) == ["head"]


def test_a_cohort_s_queues_are_judged_a_few_at_a_step_but_give_up_their_demands_at_once():
    queues = [each for n in range(12) for each in k.queue({"h100": 0}, f"q{n}", **ALL)]
    jobs = [k.job(f"j{n}", queueName=f"q{n}") for n in range(12)]
    feed = Feed(*BASE, k.cohort("all", h100=2), *queues, *jobs)
    demands, holder, counts = feed.demands, read(running(2, "q0")), []
    for change in ((None, holder), (holder, None)):
        demands.group_changed(*change)
        while demands.refresh(20) or demands.is_behind:
            counts.append(len(demands.current))
    assert counts == [0, 4, 8, 12]


def test_a_cohort_s_backlogs_share_the_number_of_jobs_that_ask_beyond_the_quota():
    queues = [each for n in range(4) for each in k.queue({"h100": 0}, f"q{n}", **ALL)]
    jobs = [k.job(f"j{n}", cpu=f"{n + 1}m", queueName=f"q{n % 4}") for n in range(400)]
    feed = Feed(*BASE, k.cohort("all", h100=2), *queues, *jobs)
    assert len(names(feed)) == 4 + SPARE_WITHOUT_ROOM


def test_an_event_costs_no_pass_over_a_backlog(monkeypatch):
    backlog = [k.job(f"j{n}", 8, cpu=f"{n + 1}m", says=k.NO_QUOTA) for n in range(3 * WINDOW)]
    feed, calls = Feed(*BASE, *TEAM, *backlog), []
    for owner, name in ((kueue_flavors, "within_quota"), (tracker.Demands, "_job_demand")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: calls.append(1) or real(*args))
    feed.put(k.job("last", second=1, says=""))
    assert len(calls) == 1
    feed.put(running(1), *other(1)[1:])
    assert len(calls) <= WINDOW + 2
