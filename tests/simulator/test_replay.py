"""Histories small enough to add up by hand. A start takes 0.1 h, and a drain 0.005 h."""

import math
import os
from functools import partial

import attrs
import pytest

from gpupoold.history.records import NodeSpan
from gpupoold.reports.records import Waits
from gpupoold.simulator.core import SimulatedCore
from tests.support import workload
from tests.support.histories import HOUR, MONDAY, history, machine, random_history, run

near = partial(pytest.approx, abs=0.005)
NIGHTS = {"mode": "scheduled", "timezone": "UTC", "windows": [{"start": "20:00", "end": "06:00"}]}


def test_an_empty_cluster_is_lent_throughout_and_serves_after_one_start(tmp_path):
    outcome = run(tmp_path, history(10, [machine("a")]))
    assert attrs.astuple(outcome.gpu_hours) == near((80, 0, 80, 80, 79.2))
    assert (outcome.starts, outcome.reclaims, outcome.added_wait.tenants) == (8, 0, 0)
    assert [hour.serving for hour in outcome.timeline] == near([7.2] + [8] * 9)


def test_a_job_waits_for_one_drain_and_its_gpus_are_lent_again_after_the_cooldown(tmp_path):
    past = history(10, [machine("a")], (2, 3, 2))
    outcome = run(tmp_path, past, preemption={"cooldown": "30m"})
    assert attrs.astuple(outcome.gpu_hours) == near((80, 6, 74, 73, 73 - 10 * 0.1 - 2 * 0.005))
    assert outcome.unlent == near({"cooldown": 1})
    assert (outcome.starts, outcome.reclaims) == (10, 2)
    assert outcome.added_wait == Waits(1, 18, 18, 18)


def test_a_drain_ends_with_its_grace_period(tmp_path):
    outcome = run(
        tmp_path, history(3, [machine("a")], (1, 1, 1)), preemption={"gracePeriod": "12s"}
    )
    assert outcome.added_wait.max == 12


def test_a_job_that_fits_the_reserve_does_not_wait(tmp_path):
    past = history(10, [machine("a")], (2, 3, 2))
    outcome = run(tmp_path, past, capacity={"reserveGPUs": 2})
    assert outcome.added_wait.tenants == 0
    assert outcome.unlent == pytest.approx({"reserve": 20}, abs=0.03)


@pytest.mark.parametrize(
    ("spec", "workloads", "cause", "hours"),
    [
        ({"capacity": {"maxGPUs": 3}}, [], "cap", 13 * 24),
        ({"nodeSelector": {"rack": "a"}}, [], "outsidePools", 8 * 24),
        ({"workloads": {"inference": False}}, [], "closed", 16 * 24),
        ({"schedule": NIGHTS}, [], "closed", pytest.approx(16 * 14, abs=1)),
        ({}, [workload("chat", 3, gpus=2)], "noReplica", 10 * 24),
    ],
)
def test_idle_time_that_is_not_lent_has_its_cause(tmp_path, spec, workloads, cause, hours):
    nodes = [machine(name, labels={"rack": name}) for name in "ab"]
    assert run(tmp_path, history(24, nodes), *workloads, **spec).unlent == {cause: hours}


def test_a_job_larger_than_a_node_starts_when_all_of_its_pods_have(tmp_path):
    outcome = run(tmp_path, history(4, [machine("a"), machine("b")], (1, 2, 12)))
    assert (outcome.reclaims, outcome.added_wait) == (12, Waits(1, 18, 18, 18))
    assert outcome.gpu_hours.tenant == near(24)


def test_time_in_the_queue_is_not_added_wait_and_a_freed_gpu_goes_to_the_next_job(tmp_path):
    outcome = run(tmp_path, history(10, [machine("a")], (1, 2, 8), (2, 2, 8)))
    assert (outcome.reclaims, outcome.added_wait.tenants) == (8, 1)
    assert outcome.gpu_hours.tenant == near(32)
    assert "Jobs that queued behind other jobs" in outcome.warnings[0]


def test_a_job_that_is_late_by_a_drain_is_no_sign_of_too_few_nodes(tmp_path):
    assert run(tmp_path, history(10, [machine("a")], (1, 2, 8), (3, 2, 8))).warnings == []


def test_a_job_whose_node_is_known_takes_that_node_and_ends_when_it_did(tmp_path):
    past = history(4, [machine("a"), machine("b", labels={"rack": "b"})], (1, 2, 8, "a"))
    outcome = run(tmp_path, past, nodeSelector={"rack": "b"})
    assert outcome.reclaims == 0
    outcome = run(tmp_path, past)
    assert outcome.reclaims == 8
    assert outcome.gpu_hours.tenant == near(8 * 1.995)


def test_nodes_come_and_go_and_a_cordoned_one_is_not_lent(tmp_path):
    def span(node, start, end):
        return NodeSpan(node, MONDAY + start * HOUR, MONDAY + end * HOUR)

    nodes = span(machine("a"), 1, 3), span(machine("a", cordoned=True), 3, 5)
    outcome = run(tmp_path, history(8, [*nodes, span(machine("b", 4), 0, 6)], (5, 2, 2, "b")))
    assert outcome.gpu_hours.total == 8 * 4 + 4 * 6
    assert outcome.gpu_hours.tenant == near(2 * 0.995)  # only while its node was there
    assert outcome.unlent["skipped"] == pytest.approx(16, abs=0.1)
    assert outcome.timeline[-1][1:] == (0, 0, 0, 0)


def test_it_warns_of_a_job_and_of_a_workload_that_fit_nowhere(tmp_path):
    outcome = run(tmp_path, history(2, [machine("a", 4)], (0, 1, 5)), workload("big", 1, gpus=8))
    job, replica = outcome.warnings
    assert "would not fit even an empty cluster: 1. The largest has 5 GPUs" in job
    assert replica.startswith("Workload big never got a GPU: ")


SCENARIOS = [
    ([], {}),
    ([], {"preemption": {"cooldown": "10m"}, "capacity": {"reserveGPUs": 2}}),
    ([], {"schedule": NIGHTS, "capacity": {"maxUtilizationPct": 50}}),
    ([workload("chat", 3)], {}),
    ([workload("chat", 4, gpus=2, qos="high"), workload("code", 9, qos="low")], {}),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORY_SEEDS", "1"))))
@pytest.mark.parametrize(("workloads", "spec"), SCENARIOS)
def test_the_figures_add_up_and_no_skipped_plan_would_have_changed_them(
    tmp_path, monkeypatch, seed, workloads, spec
):
    outcome = run(tmp_path, random_history(seed), *workloads, **spec)
    hours = outcome.gpu_hours
    assert 0 < hours.serving < hours.lent <= hours.idle
    assert min(outcome.unlent.values(), default=0) >= 0
    assert math.fsum(outcome.unlent.values()) == near(hours.idle - hours.lent)
    assert math.fsum(hour.lent for hour in outcome.timeline) == near(hours.lent)
    assert outcome.added_wait.max <= 18 + 1  # no tenant waits for a second drain

    monkeypatch.setattr(SimulatedCore, "_might_act", lambda _: True)
    always = run(tmp_path, random_history(seed), *workloads, **spec)
    assert (always.starts, always.reclaims) == (outcome.starts, outcome.reclaims)
    assert attrs.astuple(always.gpu_hours) == near(attrs.astuple(hours))
