"""Whether a tenant fits, and at what price: each case gives its victims, or None for "never"."""

import pytest

from gpupoold.api.names import QoS
from gpupoold.api.records import HostPort, Requirement, Taint, Toleration
from gpupoold.api.records.demand import PodSet, TopologyRequest
from gpupoold.policy.fit.filters import still_fits, why_unschedulable
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.search import find_room
from gpupoold.policy.state.ledger import LEAVING_SECONDS, Drain
from tests.support.ledgers import borrower, demand, ledger_of, node, shape, tenant, term

LENT = [node("n"), borrower("b", "n", 8)]
PORT = (HostPort(29500),)
CARD = {"runai-gpu-group": "card"}


def victims(ledger, *pod_sets, **options):
    room = find_room(ledger, demand(*pod_sets), **options)
    return room and "".join(sorted(each.name for each in room.victims))


def lent(*names, gpus=8, labels=()):
    """Full nodes, each with one borrower of its name. The last is the newest."""
    return [
        record
        for name in names
        for record in (
            node(name, gpus, labels=labels),
            borrower(name, name, gpus, created=ord(name)),
        )
    ]


def rack(value):
    return {"rack": value}


def needing(key, operator, *values):
    return shape(1, node_affinity=((Requirement(key, operator, values),),))


def tainted(effect="NoSchedule"):
    return [node("n", taints=(Taint("team", effect, "a"),)), borrower("b", "n", 8)]


def tolerating(*fields):
    return shape(1, tolerations=(Toleration(*fields),))


LABELLED = lent("b", labels={"memory": "80"})

CASES = {
    "free room costs nothing": ([*LENT, node("m", 1)], [shape(1)], ""),
    "a GPU": (LENT, [shape(1)], "b"),
    "more GPUs than a node has": (lent("a", "b"), [shape(9)], None),
    "GPUs that a tenant holds": (
        [node("n"), tenant("t", "n", 4), borrower("b", "n", 4)],
        [shape(5)],
        None,
    ),
    "CPU, for a pod without GPUs": ([node("n"), borrower("b", "n", cpu=60)], [shape(cpu=8)], "b"),
    "CPU, though GPUs are free": ([node("n"), borrower("b", "n", cpu=60)], [shape(1, cpu=8)], "b"),
    "the node's count of pods": ([node("n", pods=1), borrower("b", "n")], [shape()], "b"),
    "a resource that no node has": (LENT, [shape(1, other={"rdma/ib": 1})], None),
    "a card that failed under its users": (
        [
            node("n", 6),
            borrower("a", "n", 2),
            borrower("b", "n", 2, created=1),
            tenant("t", "n", 4),
        ],
        [shape(1)],
        "ab",
    ),
    "a node selector": (
        [*lent("a", labels=rack("1")), *lent("b")],
        [shape(1, node_selector=(Requirement("rack", "In", ("1",)),))],
        "a",
    ),
    "NotIn, and no such label": (LABELLED, [needing("rack", "NotIn", "1")], "b"),
    "NotIn": (LABELLED, [needing("memory", "NotIn", "80")], None),
    "Exists": (LABELLED, [needing("rack", "Exists")], None),
    "DoesNotExist": (LABELLED, [needing("memory", "DoesNotExist")], None),
    "Gt": (LABELLED, [needing("memory", "Gt", "79")], "b"),
    "Gt, at the bound": (LABELLED, [needing("memory", "Gt", "80")], None),
    "Lt": (LABELLED, [needing("memory", "Lt", "81")], "b"),
    "Lt, and no such label": (LABELLED, [needing("rack", "Lt", "81")], None),
    "a taint": (tainted(), [shape(1)], None),
    "a taint that evicts": (tainted("NoExecute"), [shape(1)], None),
    "a taint that is only a wish": (tainted("PreferNoSchedule"), [shape(1)], "b"),
    "a tolerated taint": (tainted(), [tolerating("team", "Equal", "a")], "b"),
    "a toleration of another value": (tainted(), [tolerating("team", "Equal", "b")], None),
    "a toleration of another effect": (
        tainted(),
        [tolerating("team", "Exists", "", "NoExecute")],
        None,
    ),
    "a toleration of everything": (tainted(), [tolerating("", "Exists")], "b"),
    "a cordon": ([node("n", cordoned=True), borrower("b", "n", 8)], [shape(1)], None),
    "a node that is not ready": ([node("n", ready=False), borrower("b", "n", 8)], [shape(1)], None),
    "a host port that is taken": (
        [*LENT, tenant("t", "n", host_ports=(HostPort(29500, ip="10.0.0.1"),))],
        [shape(1, host_ports=PORT)],
        None,
    ),
    "a host port of another protocol": (
        [*LENT, tenant("t", "n", host_ports=(HostPort(29500, "UDP"),))],
        [shape(1, host_ports=PORT)],
        "b",
    ),
    "members with one host port": (lent("a", "b"), [PodSet(shape(1, host_ports=PORT), 2)], "ab"),
    "two kinds with one host port": (
        lent("a", "b"),
        [shape(1, host_ports=PORT), shape(2, host_ports=PORT)],
        "ab",
    ),
    "affinity to a tenant": (
        [*lent("a", "b"), tenant("t", "a", app="db")],
        [shape(1, affinity=(term("db"),))],
        "a",
    ),
    "affinity to a tenant in the rack": (
        [
            *lent("a", labels=rack("1")),
            *lent("b"),
            node("n", 0, labels=rack("1")),
            tenant("t", "n", app="db"),
        ],
        [shape(1, affinity=(term("db", "rack"),))],
        "a",
    ),
    "affinity to nobody": (LENT, [shape(1, affinity=(term("db"),))], None),
    "affinity that no one tenant meets in full": (
        [*LENT, tenant("t", "n", app="db"), tenant("u", "n", app="cache")],
        [shape(1, affinity=(term("db"), term("cache")))],
        None,
    ),
    "affinity to its own kind, as the first": (
        LENT,
        [shape(1, app="w", affinity=(term("w"),))],
        "b",
    ),
    "affinity to its own kind, as the second": (
        [*lent("a", "b"), tenant("t", "a", app="w")],
        [shape(1, app="w", affinity=(term("w"),))],
        "a",
    ),
    "anti-affinity to a tenant": (
        [*lent("a", "b"), tenant("t", "b", app="db")],
        [shape(1, anti_affinity=(term("db"),))],
        "a",
    ),
    "a tenant's anti-affinity to it": (
        [*lent("a", "b"), tenant("t", "b", anti_affinity=(term("w"),))],
        [shape(1, app="w")],
        "a",
    ),
    "anti-affinity to borrowers, though there is room": (
        [node("n"), borrower("a", "n"), borrower("b", "n")],
        [shape(1, anti_affinity=(term("llm"),))],
        "ab",
    ),
    "members that keep to a rack each": (
        [*lent("a", labels=rack("1")), *lent("b", "c", labels=rack("2"))],
        [PodSet(shape(1, app="w", anti_affinity=(term("w"), term("w", "rack"))), 2)],
        "ac",
    ),
    "a whole node": (
        [node("n"), borrower("a", "n"), borrower("b", "n")],
        [PodSet(shape(1), whole_node=True)],
        "ab",
    ),
    "the room of a tenant that is leaving": (
        [*LENT, node("m"), tenant("t", "m", 8, terminating=True)],
        [shape(8)],
        "",
    ),
    "the lowest QoS, and then the newest": (
        [
            node("n", 3),
            borrower("a", "n", qos=QoS.LOW),
            borrower("b", "n", created=1),
            borrower("c", "n", created=2),
        ],
        [shape(2)],
        "ac",
    ),
    "a small borrower is spared when a large one must go anyway": (
        [node("n", 5), borrower("a", "n", 4), borrower("b", "n", 1, created=1)],
        [shape(4)],
        "a",
    ),
    "GPUs on several nodes make no room for one pod": (
        [*lent("a"), *lent("b", "c", gpus=4)],
        [shape(8)],
        "a",
    ),
    "a borrower that is not bound goes with any drain on its node": (
        [node("n", 5), borrower("a", "n", 1, bound=False), borrower("b", "n", 4, created=1)],
        [shape(4)],
        "ab",
    ),
    "a whole gang": (lent("a", "b", "c"), [PodSet(shape(8), 2)], "bc"),
    "a gang with one member too many": (lent("a", "b"), [PodSet(shape(8), 3)], None),
    "a gang in one rack": (
        [*lent("a", "b", labels=rack("1")), *lent("c", labels=rack("2"))],
        [PodSet(shape(8), 2, topology=TopologyRequest("rack"))],
        "ab",
    ),
    "a gang in the rack that it has begun in": (
        [
            *lent("a", labels=rack("1")),
            *lent("b", labels=rack("2")),
            node("n", 0, labels=rack("1")),
        ],
        [PodSet(shape(8), topology=TopologyRequest("rack", node="n"))],
        "a",
    ),
    "workers in one rack, and their launcher outside it": (
        [*lent("a", "b", labels=rack("1")), node("n", 0, cpu=100)],
        [PodSet(shape(8), 2, topology=TopologyRequest("rack")), shape(cpu=100)],
        "ab",
    ),
    "two pod sets, each in a rack of its own": (
        [*lent("a", labels=rack("1")), *lent("b", labels=rack("2"))],
        [PodSet(shape(8), topology=TopologyRequest("rack", name)) for name in "xy"],
        "ab",
    ),
    "workers that follow their leader": (
        [*lent("a", "b", labels=rack("1")), *lent("c", labels=rack("2"))],
        [shape(8, app="leader"), shape(8, affinity=(term("leader", "rack"),))],
        "ab",
    ),
    "a fraction, and a card that is reserved for it": (
        [*LENT, node("m", 1), tenant("reservation", "m", 1, labels=CARD)],
        [PodSet(shape(1), shares_cards=True)],
        "",
    ),
    "a fraction, and a card that other fractions fill": (
        [
            *LENT,
            node("m", 1),
            tenant("reservation", "m", 1, labels=CARD),
            tenant("t", "m", labels=CARD),
        ],
        [PodSet(shape(1), shares_cards=True)],
        "b",
    ),
    "a whole card, and one that is reserved": (
        [*LENT, node("m", 1), tenant("reservation", "m", 1, labels=CARD)],
        [shape(1)],
        "b",
    ),
}


@pytest.mark.parametrize(("records", "pod_sets", "expected"), CASES.values(), ids=CASES)
def test_victims_for(records, pod_sets, expected):
    assert victims(ledger_of(*records), *pod_sets) == expected


def test_room_that_a_drain_is_releasing_serves_one_tenant_only():
    ledger = ledger_of(*lent("a", "b"))
    ledger.begin_drain(Drain(ledger.live["a"], None))
    room = find_room(ledger, demand(shape(8)))
    assert (list(room.placement), room.victims) == (["a"], ())
    ledger.reserve("first", room.placement, hard=True)
    assert victims(ledger, shape(8)) == "b"


def test_nobody_waits_for_ever_for_a_tenant_to_finish_leaving():
    ledger = ledger_of(*LENT, node("m"), tenant("t", "m", 8, terminating=True))
    ledger.expire_terminating(LEAVING_SECONDS)
    assert victims(ledger, shape(8)) == "b"


def test_a_search_can_be_held_to_one_node_or_prefer_some():
    assert victims(ledger_of(*lent("a", "b"), node("n")), shape(8), only="a") == "a"
    room = find_room(ledger_of(node("n", 1), node("m", 8)), demand(shape(1)), prefer=["m"])
    assert list(room.placement) == ["m"]


@pytest.mark.parametrize(
    ("pod_set", "arrival", "expected"),
    [
        (PodSet(shape(1)), tenant("t", "n"), True),
        (PodSet(shape(1)), tenant("t", "n", 1), False),
        (PodSet(shape(1), shares_cards=True), tenant("t", "n", 1, labels=CARD), True),
        (PodSet(shape(1, host_ports=PORT)), tenant("t", "n", host_ports=PORT), False),
        (PodSet(shape(1, app="w", affinity=(term("w"),))), tenant("t", "m"), True),
        (PodSet(shape(1, app="w", affinity=(term("w"),))), tenant("t", "m", app="w"), False),
    ],
)
def test_reserved_room_is_lost_only_to_a_tenant_that_is_in_the_way(pod_set, arrival, expected):
    ledger = ledger_of(node("n", 1), node("m"), arrival)
    ledger.reserve("job", {"n": (pod_set,)}, hard=True)
    assert still_fits(ledger, demand(pod_set), ledger.nodes["n"]) is expected


def causes(ledger, *pod_sets):
    return {str(cause): n for cause, n in why_unschedulable(ledger, demand(*pod_sets)).items()}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("a GPU", {}),
        ("more GPUs than a node has", {"too little nvidia.com/gpu": 2}),
        ("a resource that no node has", {"too little rdma/ib": 1}),
        ("NotIn", {"ruled out by its node selector or affinity": 1}),
        ("a taint", {"it does not tolerate the taint team": 1}),
        ("a cordon", {"it does not tolerate the taint node.kubernetes.io/unschedulable": 1}),
        ("a host port that is taken", {"a host port that it needs is taken": 1}),
        ("affinity to nobody", {"ruled out by its pod affinity": 1}),
        ("affinity to its own kind, as the first", {}),
        ("anti-affinity to a tenant", {"ruled out by its pod anti-affinity": 1}),
        ("a tenant's anti-affinity to it", {"ruled out by another pod's anti-affinity": 1}),
        ("anti-affinity to borrowers, though there is room", {}),
    ],
)
def test_each_filter_says_why_it_rules_a_node_out(case, expected):
    records, pod_sets, _ = CASES[case]
    assert causes(ledger_of(*records), *pod_sets) == expected


def test_a_node_counts_once_and_for_the_pod_set_that_fits_worst():
    small = node("small", 1, cordoned=True)
    ledger = ledger_of(small, *tainted(), tenant("on a deleted node", "gone"))
    assert why_unschedulable(ledger, demand(tolerating("", "Exists"), shape(2))) == {
        Why.INSUFFICIENT("nvidia.com/gpu"): 1,
        Why.UNTOLERATED_TAINT("team"): 1,
    }
