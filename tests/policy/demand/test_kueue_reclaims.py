"""What is lent and drained beside Kueue. The objects are as Kueue 0.19.2 writes them.

Nodes have two GPUs, and are named for their flavor. Each two of a flavor share a rack.
"""

from collections import Counter

import pytest

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Taint
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import key_of, read
from tests.support.world import World

PREEMPTS = {"withinClusterQueue": "LowerPriority"}
RECLAIMS = {"reclaimWithinCohort": "Any"}
OPTED_IN = {"cooldown": "0s", "allowKueueEvictions": True}


class Kueue(World):
    def __init__(self, *objects):
        super().__init__()
        self.records = {}
        self.put(k.topology(), k.kueue_flavor("h100"), k.kueue_flavor("a100"), *objects)
        self.pool().workload("chat", 100)

    def put(self, *objects):
        for made in objects:
            old, self.records[key_of(made)] = self.records.get(key_of(made)), read(made)
            self.observe(old, self.records[key_of(made)])
        return self

    def add(self, *names, gpus=2, **fields):
        """Lends what it can of these nodes. Their borrowers are the newest, and so leave first."""
        for name in names:
            card, index = name.split("-")
            labels = {"card": card, "rack": f"{card}-{int(index) // 2}", k.HOST: name}
            self.node(name, gpus, labels=labels, **fields)
        return self.settle(after=1)

    def run(self, workload, node, flavor="h100"):
        """Admits a Workload of one pod, and binds it."""
        [pods] = workload["spec"]["podSets"]
        gpus = int(pods["template"]["spec"]["containers"][0]["resources"]["limits"][o.GPU])
        pod = k.kueue_pod(workload["metadata"]["name"], 0, gpus, nodeName=node)
        return self.put(k.admitted(workload, flavor), pod)

    def drained(self, after=0):
        """The drains that begin now, by node."""
        before = len(self.drains)
        self.think()
        self.think(after)
        return dict(Counter(drain.borrower.node for drain in self.drains[before:]))

    @property
    def safe(self):
        [found] = (c for c in self.statuses["pool"].conditions if c.type == "PreemptionSafe")
        return found


def test_nothing_is_lent_where_kueue_would_evict_a_tenant_in_a_borrower_s_place():
    world = Kueue(*k.queue({"h100": 4}, preemption=PREEMPTS)).add("h100-0", "a100-0")
    assert (world.lent("h100-0"), world.lent("a100-0")) == (0, 2)
    [note] = world.statuses["pool"].nodes
    assert (note.name, note.reason) == ("h100-0", "Skipped")
    assert (world.safe.status, world.safe.reason) == ("True", "KueueNodesSkipped")
    for message in (note.message, world.safe.message):
        assert "ResourceFlavor h100" in message and "allowKueueEvictions" in message


def test_a_pool_that_opts_in_lends_there_and_is_not_safe():
    world = Kueue(*k.queue({"h100": 4}, preemption=PREEMPTS)).pool(preemption=OPTED_IN)
    assert world.add("h100-0").lent() == 2
    assert (world.safe.status, world.safe.reason) == ("False", "KueuePreemption")


def test_borrowers_leave_when_preemption_is_turned_on_and_return_when_it_is_turned_off():
    world = Kueue(*k.queue({"h100": 4})).add("h100-0", "a100-0")
    world.put(*k.queue({"h100": 4}, preemption=PREEMPTS))
    assert world.think() == [DrainReason.NODE_UNAVAILABLE] * 2
    assert world.settle().lent() == world.lent("a100-0") == 2
    assert world.put(*k.queue({"h100": 4})).settle().lent() == 4
    assert world.safe.reason == "NoSamplingRisk"


def _reclaiming(other, cohort="all"):
    ours = k.queue({"h100": 4}, preemption=RECLAIMS, cohortName="all")
    return [*ours, *k.queue(other, "other", cohortName=cohort)]


@pytest.mark.parametrize(
    ("objects", "lent"),
    {
        "another queue can borrow": (_reclaiming({"h100": 0}), 0),
        "one in a cohort below": ([*_reclaiming({"h100": 0}, "sub"), k.cohort("sub", "all")], 0),
        "a stopped queue": (k.queue({"h100": 4}, preemption=PREEMPTS, stopPolicy="Hold"), 0),
        "the other is in another cohort": (_reclaiming({"h100": 0}, "elsewhere"), 2),
        "the other lacks the flavor": (_reclaiming({"a100": 4}), 2),
        "no cohort": (k.queue({"h100": 4}, preemption=RECLAIMS), 2),
        "no topology": (
            [*k.queue({"h100": 4}, preemption=PREEMPTS), k.kueue_flavor("h100", topology="")],
            2,
        ),
        "the node lacks a level": (
            [*k.queue({"h100": 4}, preemption=PREEMPTS), k.topology(levels=["block", k.HOST])],
            2,
        ),
    }.values(),
)
def test_only_what_could_cause_an_eviction_is_withheld(objects, lent):
    assert Kueue(*objects).add("h100-0").lent() == lent


def test_without_the_right_to_read_cluster_queues_lending_goes_on_and_is_not_called_safe():
    world = Kueue().watches(forbidden=("clusterqueues.kueue.x-k8s.io",)).add("h100-0")
    assert (world.lent(), world.safe.status, world.safe.reason) == (2, "False", "KueueForbidden")


@pytest.mark.parametrize(
    ("topology", "selects", "asks", "says"),
    [
        ("", {}, {"required": "rack"}, 'Flavor "h100" supports only TopologyAwareScheduling'),
        ("hosts", {"card": "cpu"}, {}, "flavor h100 doesn't match node affinity"),
    ],
    ids=["the head's flavor has no topology", "it has another, and none is asked for"],
)
def test_a_head_without_gpus_is_not_held_to_its_workers_nodes(topology, selects, asks, says):
    """Kueue's last word is about the head, since it went on to try the head's next flavor."""
    world = Kueue(k.topology("hosts", [k.HOST]), k.kueue_flavor("cpu", topology=topology))
    world.put(*k.queue({"cpu": 0, "h100": 4})).add("cpu-0", gpus=0)
    world.add("h100-0", "h100-1", taints=(Taint(o.GPU, "NoSchedule", "present"),))
    head = k.pod_set(1, o.pod_spec(tolerations=[], nodeSelector=selects), "5949e52e")
    workers = k.pod_set(2, o.pod_spec(2), "bccb7bbf", **asks)
    says = f"couldn't assign flavors to pod set 5949e52e: {says}"
    world.put(k.queued("ray", head, workers, says=says))
    assert world.drained(after=3) == {"h100-0": 2, "h100-1": 2}


def test_of_two_flavors_on_one_topology_the_queue_s_own_is_drained():
    world = Kueue(*k.queue({"h100": 2}), *k.queue({"a100": 2}, "other")).add("h100-0").add("a100-0")
    assert world.put(k.job("train")).drained() == {"h100-0": 2}


def test_a_pod_set_that_may_have_either_flavor_is_not_spread_over_both():
    world = Kueue(*k.queue({"h100": 4, "a100": 4})).add("a100-0", "h100-0").add("a100-1", "h100-1")
    drained = world.put(k.job("train", 2)).drained()
    assert drained in ({"a100-0": 2, "a100-1": 2}, {"h100-0": 2, "h100-1": 2})


@pytest.mark.parametrize("objects", [k.queue({"h100": 4}), []], ids=["queues", "no queues"])
def test_a_job_that_is_said_to_wait_for_quota_but_lacks_only_room_is_drained_for(objects):
    world = Kueue(*objects).run(k.job("first"), "h100-0").add("h100-0", "h100-1")
    assert world.put(k.job("train", reason="WaitingForQuota")).drained() == {"h100-1": 2}


def preempting(quota, low_gpus, *nodes):
    world = Kueue(*k.queue({"h100": quota}, preemption=PREEMPTS)).pool(preemption=OPTED_IN)
    return world.run(k.job("low", 1, low_gpus, priority=10), "h100-0").add(*nodes)


def test_a_job_that_must_preempt_for_quota_gets_the_borrowers_part_of_its_room():
    world = preempting(4, 2, "h100-0", "h100-1")
    high = k.job("high", 2, priority=100, says=k.NO_QUOTA, reason="TopologyPlacementFailed")
    assert world.put(high).drained() == {"h100-1": 2}
    assert world.settle().settle(after=10).lent() == 0


@pytest.mark.parametrize(("priority", "drained"), [(100, {"h100-0": 1}), (10, {})])
def test_so_does_one_that_needs_a_node_which_its_victim_shares_with_a_borrower(priority, drained):
    world = preempting(2, 1, "h100-0").put(k.job("high", priority=priority, says=k.NO_QUOTA))
    assert world.drained(after=3) == drained


def test_more_drains_come_before_an_eviction():
    world = preempting(4, 1, "h100-1").add("h100-0")
    assert world.put(k.job("high", priority=100)).drained() == {"h100-1": 2}


def six_nodes(*objects):
    return Kueue(*objects).add(*(f"h100-{index}" for index in range(6)))


@pytest.mark.parametrize(
    "says", ["", "Bypassed scheduling evaluation because an equivalent workload recently failed"]
)
def test_like_jobs_behind_the_first_are_drained_for_with_it(says):
    behind = (k.job(f"j{index}", says=says, reason="WaitingForQuota") for index in (1, 2, 3))
    jobs = [k.job("j0"), *behind]
    world = six_nodes(*k.queue({"h100": 12})).put(*jobs)
    assert sum(world.drained().values()) == 8
    world.settle()
    # Kueue need not give each the room that was cleared for it.
    rooms = [next(iter(each.placement)) for each in world.reclaim.tenants.values()]
    for job, node in zip(jobs, reversed(rooms), strict=True):
        assert not world.run(job, node).drained()


def test_gangs_that_kueue_admits_to_each_other_s_room_cost_no_more_drains():
    jobs = [k.job("a", 2), k.job("b", 2)]
    world = six_nodes(*k.queue({"h100": 12})).put(*jobs).settle()
    room_of_a, room_of_b = (list(each.placement) for each in world.reclaim.tenants.values())
    world.put(*(k.admitted(each, ready=False) for each in jobs)).think(5)
    for name, room in (("b", room_of_a), ("a", room_of_b)):
        for index, node in enumerate(room):
            assert not world.put(k.kueue_pod(name, index, 2, nodeName=node)).drained()


def test_unlike_jobs_behind_the_head_of_a_strict_queue_are_drained_for_with_it():
    world = six_nodes(*k.queue({"h100": 12}, queueingStrategy="StrictFIFO"))
    world.put(k.job("j0"), k.job("j1", gpus=1, says="", second=1), k.job("j2", says="", second=2))
    assert sum(world.drained().values()) == 5


@pytest.mark.parametrize(
    ("objects", "queue"),
    [
        (k.queue({"h100": 2}), "team"),
        (
            [
                k.cohort("all", h100=2),
                *k.queue({"h100": 0}, cohortName="all"),
                *k.queue({"h100": 0}, "other", cohortName="all"),
            ],
            "other",
        ),
    ],
    ids=["a queue's", "a cohort's"],
)
def test_of_two_jobs_that_fit_a_quota_only_one_at_a_time_one_is_drained_for(objects, queue):
    first = k.job("a")
    world = six_nodes(*objects).put(first, k.job("b", cpu="200m", queueName=queue))
    [(node, count)] = world.drained().items()
    assert count == 2
    # The second still bears Kueue's word that it lacks room, and the queue's status is as it was.
    assert not world.settle().run(first, node).drained(after=30)


def test_a_job_that_fits_no_node_does_not_use_up_the_quota_of_the_one_behind():
    world = six_nodes(*k.queue({"h100": 4})).put(k.job("wide", 1, 4), k.job("next", second=1))
    assert sum(world.drained().values()) == 2


def test_a_job_that_is_over_its_quota_is_drained_for_if_the_least_that_it_runs_on_is_not():
    job = k.job("train", 4, asks={"minCount": 2}, says=k.OVER_MAXIMUM)
    assert sum(six_nodes(*k.queue({"h100": 4})).put(job).drained(after=3).values()) == 4


def test_a_slice_gets_its_room_in_one_domain():
    world = Kueue(*k.queue({"h100": 8})).add("h100-0", "h100-2").add("h100-1", "h100-3")
    slices = {"podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2}
    drained = world.put(k.job("train", 2, asks=slices)).drained()
    assert drained in ({"h100-0": 2, "h100-1": 2}, {"h100-2": 2, "h100-3": 2})


def test_a_held_queue_gets_nothing_until_it_is_resumed():
    inactive = {"says": "ClusterQueue team is inactive", "reason": "Inadmissible"}
    world = six_nodes(*k.queue({"h100": 8}, stopPolicy="Hold"))
    assert not world.put(*(k.job(f"j{n}", **inactive) for n in range(3))).drained(after=10)
    # Kueue corrects its word only on the first.
    assert sum(world.put(*k.queue({"h100": 8}), k.job("j0")).drained().values()) == 6


def test_nothing_is_drained_behind_a_strict_queue_s_head_until_that_has_room():
    world = Kueue(*k.queue({"h100": 8}, queueingStrategy="StrictFIFO")).add("h100-0", "h100-1")
    behind = (k.job(f"j{n}", says="", second=1 + n) for n in range(2))
    assert world.put(k.job("head", 1, 4), *behind).drained(after=4) == {}
    world.node("h100-2", 4, labels={"card": "h100", "rack": "far", k.HOST: "h100-2"})
    assert world.drained(after=4) == {"h100-0": 2, "h100-1": 2}


@pytest.mark.parametrize(("older", "younger"), ["az", "za"])
def test_quota_that_is_freed_goes_to_the_older_job(older, younger):
    world = Kueue(*k.queue({"h100": 0})).add("h100-0", "h100-1")
    world.put(k.job(older, 1, 2), k.job(younger, 1, 1, second=1)).drained()
    assert sum(world.put(*k.queue({"h100": 2})).drained().values()) == 2


def test_a_pod_set_with_a_required_level_gets_its_room_in_one_flavor():
    world = Kueue(*k.queue({"h100": 4, "a100": 4}))
    for name in ("h100-0", "a100-0", "h100-1", "a100-1"):
        world.node(name, 2, labels={"card": name[:4], "rack": "one", k.HOST: name}).settle(after=1)
    drained = world.put(k.job("job", 2, asks={"required": "rack"})).drained()
    assert drained == {"h100-0": 2, "h100-1": 2}


def test_a_job_that_has_room_keeps_its_turn_when_a_rival_for_the_quota_comes():
    queues = (
        each for name in ("team", "other") for each in k.queue({"h100": 0}, name, cohortName="all")
    )
    world = Kueue(k.cohort("all", h100=2), *queues).add("h100-0", "h100-1")
    assert world.put(k.job("b", queueName="other")).drained() == {"h100-1": 2}
    assert world.put(k.job("a")).drained() == {}
    pod = k.kueue_pod("a", 0, 2, verdict="", nodeSelector={k.HOST: "h100-1"})
    assert world.settle(after=4).put(pod).drained() == {}  # seen before its admission
    assert world.put(k.admitted(k.job("a"), ready=False)).drained(after=4) == {}
