"""The replay's judge finds the faults that it is there to find."""

from datetime import datetime

import pytest

from benchmarks.replay.judge import Judge, Life
from benchmarks.replay.traces import DAY, Job, read_day, read_philly

NODES = {"a": (2, 100, 100), "b": (2, 100, 100)}


def tenant(gpus, created=0, cpu=1, **steps):
    return Life("tenant", False, (gpus, cpu, 1), created, **steps)


def borrower(node, **steps):
    return Life("borrower", True, (1, 1, 1), 0, node, **{"bound": 0, "ready": 0, **steps})


def judged(*lives):
    """Whatever room they leave at time 0 is filled with borrowers that stay."""
    taken = [life.node for life in lives if life.holds(0) for _ in range(life.size[0])]
    rest = [borrower(node) for node in NODES for _ in range(2 - taken.count(node))]
    return Judge(NODES, [*lives, *rest], 0, 100)


@pytest.mark.parametrize(
    ("tenants", "drains", "needless"),
    [
        pytest.param([tenant(1, 9)], "a", [False], id="one for one"),
        pytest.param([tenant(2, 9)], "aa", [False, False], id="two for a whole node"),
        pytest.param([tenant(1, 9), tenant(1, 9)], "ab", [False, False], id="one each"),
        pytest.param([], "a", [True], id="nobody waits"),
        pytest.param([tenant(1, 9)], "ab", [False, True], id="twice for one need"),
        pytest.param(
            [tenant(1, 9), tenant(2, 9), tenant(1, node="a", bound=0)],
            "bab",
            [False, False, False],
            id="one lands among those for a whole node",
        ),
        pytest.param([tenant(3, 9)], "a", [True], id="too many GPUs for any node"),
        pytest.param([tenant(1, 9, cpu=101)], "a", [True], id="too much CPU for any node"),
        pytest.param(
            [tenant(1, 9), tenant(1, node="b", bound=0, deleting=5)],
            "a",
            [True],
            id="a tenant was already leaving",
        ),
        pytest.param(
            [tenant(1, 9), tenant(1, node="b", bound=0, deleting=9.95)],
            "a",
            [False],
            id="a tenant began to leave while the delete was on its way",
        ),
    ],
)
def test_a_drain_is_needless_unless_it_can_let_a_waiting_tenant_in(tenants, drains, needless):
    drains = [borrower(node, deleting=10 + turn / 100) for turn, node in enumerate(drains)]
    judge = judged(*tenants, *drains)
    assert [judge.is_needless(drain, lag=0.1) for drain in drains] == needless


def test_a_wait_is_blamed_on_borrowers_only_while_the_tenant_would_fit_without_them():
    holders = tenant(1, node="a", bound=0, gone=30), tenant(1, node="b", bound=0)
    large = tenant(2, 10)
    assert judged(*holders, large).waits(large, until=100) == (70, 20)


def test_the_share_lent_leaves_out_drains_and_the_share_serving_starts_too():
    lives = [
        tenant(2, node="a", bound=0),
        borrower("b", ready=20),
        borrower("b", deleting=50, gone=60),
    ]
    assert judged(*lives).lent_share() == (100 + 50) / 200
    assert judged(*lives).lent_share(serving=True) == (80 + 50) / 200


def test_a_day_has_the_gpu_pods_that_ran_in_it(tmp_path):
    rows = [
        "name,cpu_milli,memory_mib,num_gpu,creation_time,deletion_time,scheduled_time",
        f"during,1,2,8,{DAY + 10},{DAY + 75},{DAY + 15}",
        f"already,1,2,1,{DAY - 5},{DAY + 30},{DAY - 5}",
        f"before,1,2,1,0,{DAY},0",
        f"after,1,2,1,{2 * DAY},{3 * DAY},{2 * DAY}",
        f"no-gpu,1,2,0,{DAY},{2 * DAY},{DAY}",
        f"never-ran,1,2,1,{DAY},{2 * DAY},",
    ]
    (trace := tmp_path / "pods.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    assert read_day(trace, 1) == [Job("already", 1, 1, 2, -5, 30), Job("during", 8, 1, 2, 10, 60)]


def test_philly_has_gangs_and_lays_later_days_over_the_first(tmp_path):
    rows = [
        "timestamp,duration,num_gpus,gpu_time,cluster",
        "2017-10-02 00:00:30,60.0,24,0,ee9e8c",
        "2017-09-30 23:59:00,100.0,2,0,ee9e8c",
        "2017-09-30 23:00:00,100.0,2,0,ee9e8c",
        "2017-10-01 01:00:00,100.0,2,0,other",
    ]
    (trace := tmp_path / "philly.csv").write_text("\n".join(rows))

    def read(layers):
        jobs = read_philly(trace, datetime.fromisoformat("2017-10-01"), 1, layers)
        return [(job.pods, job.gpus, job.arrives, job.lasts) for job in jobs]

    assert read(1) == [(1, 2, -60, 40)]
    assert read(2) == [(1, 2, -60, 40), (3, 8, 30, 60)]


def test_a_node_is_empty_while_no_tenant_is_on_it():
    assert judged(tenant(1, node="a", bound=0, gone=25)).empty_nodes() == 1.75


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        pytest.param([], True, id="the other node had only borrowers"),
        pytest.param([tenant(1, node="b", bound=0)], False, id="it had a tenant too"),
        pytest.param([tenant(2, 8, nominations={"b": 9})], False, id="it was promised"),
    ],
)
def test_an_eviction_is_blamed_on_borrowers_if_the_preemptor_fitted_but_for_them(others, expected):
    evicted = tenant(2, node="a", bound=0, deleting=10, gone=11, drained_by="scheduler")
    judge = judged(evicted, tenant(2, 9, nominations={"a": 10.01}), *others)
    assert [judge.is_in_borrowers_place(each) for each in judge.evictions] == [expected]


def test_an_evicted_tenants_own_room_is_not_idle_though_its_binding_was_seen_late():
    evicted = tenant(2, node="a", bound=10, deleting=10.1, gone=11, drained_by="scheduler")
    judge = judged(evicted, tenant(2, 9, nominations={"a": 9.9}), tenant(2, node="b", bound=0))
    assert not judge.is_in_borrowers_place(evicted)
