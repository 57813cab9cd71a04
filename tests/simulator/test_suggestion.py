import attrs
import pytest

from gpupoold.policy.settings import OperatorSettings
from gpupoold.simulator.idle_timeline import Arrival, idle_timeline
from gpupoold.simulator.simulation import simulate
from gpupoold.simulator.suggestion import advise, judge
from tests.support.histories import DELAYS, HOUR, MONDAY, history, machine, run, scenario

NODES = [machine("a"), machine("b")]
# One job after another, with four minutes between them.
RETRIES = history(24, NODES, *((hour / 2, 0.5 - 4 / 60, 4) for hour in range(4, 11)))
# On weekdays, bursts that take the whole cluster, from 09:00 until 12:00.
BURSTS = [(24 * day + 9 + n / 2, 0.2, 16) for day in range(5) for n in range(6)]


def advice(past, timezone="UTC"):
    return advise(idle_timeline(past, 16), DELAYS.start, timezone, 1)


def test_the_idle_timeline_gives_a_job_the_gpus_that_were_left_last():
    timeline = idle_timeline(history(10, NODES, (1, 1, 2), (3, 1, 1), (5, 9, 20)), 4)
    arrivals = [(1, 2, 1), (3, 1, 1), (5, 20, 5)]
    assert timeline.arrivals == [Arrival(MONDAY + t * HOUR, n, h * HOUR) for t, n, h in arrivals]
    assert timeline.spells == {0: 4, HOUR: 4, 3 * HOUR: 1, 5 * HOUR: 2}
    assert sum(timeline.quarters.values()) == sum(k * n for k, n in timeline.spells.items())


def test_a_cooldown_outlasts_the_pause_between_two_tries():
    assert advice(RETRIES).spec["preemption"] == {"cooldown": "5m"}


def test_a_reserve_takes_small_jobs_that_come_at_any_time():
    nodes = [machine(str(n)) for n in range(8)]
    past = history(72, nodes, *((hour, 0.1, 1) for hour in range(2, 72, 2)))
    assert advise(idle_timeline(past, 64), 360, "UTC", 1).spec["capacity"] == {"reserveGPUs": 1}


def test_windows_leave_out_the_busy_hours_in_the_owners_time_zone():
    bursts = [(start, 0.2, 16) for start, _, _ in BURSTS if start % 2 == 1]
    schedule = advice(history(7 * 24, NODES, *bursts), "Europe/Berlin").spec["schedule"]
    weekdays = ["Mon", "Tue", "Wed", "Thu", "Fri"]
    assert [day.title() for day in schedule["windows"][0]["days"]] == weekdays
    spans = [(each.get("start"), each.get("end")) for each in schedule["windows"]]
    assert spans == [("00:00", "10:00"), ("13:00", "24:00"), (None, None)]


def test_nothing_is_suggested_for_a_cluster_that_is_never_idle():
    assert advice(history(5, NODES, (0, 5, 16))) is None


@pytest.mark.parametrize("past", [RETRIES, history(7 * 24, NODES, *BURSTS)])
def test_a_run_with_the_suggestion_confirms_it(tmp_path, past):
    arguments = past, [scenario(tmp_path)], OperatorSettings(), DELAYS
    result = simulate(*arguments, timezone="UTC", gpu_hour_price=None, progress=lambda _: None)
    [before], suggestion = result.outcomes, result.suggestion
    assert suggestion.confirmed
    assert suggestion.outcome.added_wait.tenants < before.added_wait.tenants / 2
    assert suggestion.outcome == attrs.evolve(
        run(tmp_path, past, **suggestion.spec), name="suggested"
    )


@pytest.mark.parametrize("other", [{"cordoned": True}, {"ready": False}, {"labels": {"use": "no"}}])
def test_nodes_that_cannot_be_lent_do_not_call_for_a_suggestion(tmp_path, other):
    ours = {"labels": {"use": "yes"}}
    past = history(5, [machine("a", **ours), machine("b", **ours | other)], (0, 5, 8, "a"))
    arguments = past, [scenario(tmp_path, nodeSelector={"use": "yes"})], OperatorSettings(), DELAYS
    result = simulate(*arguments, timezone="UTC", gpu_hour_price=None, progress=lambda _: None)
    assert result.suggestion is None


def test_a_run_that_serves_less_and_spares_nobody_does_not_confirm_it(tmp_path):
    capped = run(tmp_path, RETRIES, capacity={"maxGPUs": 15})
    confirmed, verdict = judge(run(tmp_path, RETRIES), capped)
    assert not confirmed and verdict.endswith("Keep the settings as they are.")
