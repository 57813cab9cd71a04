import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.batch.input_file import Line
from gpupoold.batch.records import Batch, Submitter
from gpupoold.batch.scheduler import GROWS_EVERY, MAX_TRIES, Concurrency, Scheduler

DAY = 24 * 3600


def add(scheduler, name, owner, lines=1000, deadline=DAY, model="m", length=100):
    batch = Batch(name, Submitter(owner, owner, owner, None), "", "", "", 0, deadline, total=lines)
    queue = scheduler.add(batch, model, lines)
    queue.share.of_model.limit = math.inf
    queue.add([Line(model, b"", number, name, 0, length) for number in range(lines)])
    return queue


def send_all(scheduler, now=0):
    sent = []
    while queue := scheduler.next(now):
        scheduler.begin(queue.share, line := queue.pop(now))
        sent.append((queue, line))
    return sent


def names(sent):
    return [line.custom_id for _, line in sent]


def test_teams_get_equal_parts_however_many_batches_each_has():
    scheduler = Scheduler(30)
    for number in range(5):
        add(scheduler, "many", "a", deadline=number)
    add(scheduler, "one", "b"), add(scheduler, "small", "c", lines=4)
    assert Counter(names(send_all(scheduler))) == {"many": 13, "one": 13, "small": 4}


def test_with_room_for_one_they_take_turns():
    scheduler, order = Scheduler(1), []
    add(scheduler, "a", "a"), add(scheduler, "b", "b")
    for _ in range(4):
        [(queue, line)] = send_all(scheduler)
        scheduler.end(queue.share, line)
        order.append(line.custom_id)
    assert order == list("abab")


def test_long_lines_count_for_more():
    scheduler = Scheduler(20)
    add(scheduler, "long", "a", length=64 << 10), add(scheduler, "short", "b")
    assert Counter(names(send_all(scheduler))) == {"long": 2, "short": 10}


def test_within_a_team_the_nearest_deadline_goes_first():
    scheduler = Scheduler(4)
    add(scheduler, "week", "a", deadline=7 * DAY), add(scheduler, "hour", "a", 3, deadline=3600)
    assert names(send_all(scheduler)) == ["hour", "hour", "hour", "week"]


def test_a_model_with_no_room_or_a_team_at_its_limit_holds_up_no_other():
    scheduler = Scheduler(2)
    add(scheduler, "closed", "a", model="closed").share.of_model.refused(0, 5)
    add(scheduler, "limited", "b").share.own.refused(0, 5)
    add(scheduler, "free", "a")
    assert names(send_all(scheduler)) == ["free", "free"]


def test_with_no_room_for_results_one_line_at_a_time_finds_out_when_there_is():
    queue = add(scheduler := Scheduler(50), "batch", "a")
    queue.share.stores_at = 5
    assert send_all(scheduler, 4) == []
    [(_, line)] = send_all(scheduler, 5) + send_all(scheduler, 60)
    queue.recorded(line, 60)
    assert len(send_all(scheduler, 60)) == 49


@given(st.integers(0, 3000))
def test_it_finds_what_the_gateway_takes_within_seconds_and_is_then_seldom_refused(takes):
    concurrency, refusals = Concurrency(0), 0
    for tick in range(200):
        now, before = tick * GROWS_EVERY * 1.01, concurrency.open
        while concurrency.has_room(now):
            concurrency.open += 1
        if concurrency.open > takes:
            refusals += (concurrency.open - takes) * (tick >= 20)
            concurrency.open = takes
            concurrency.refused(now, 1)
        assert tick < 20 or before == takes
    assert refusals / 18 <= 4 * (1 + takes / 64)  # a second


def test_a_line_that_crashes_engines_uses_up_only_its_own_tries():
    scheduler, failed, done = Scheduler(100), [], []
    add(scheduler, "batch", "a", lines=10)
    for now in range(100):
        sent = send_all(scheduler, now)
        crashed = any(line.number == 5 for _, line in sent)
        for queue, line in sent:
            scheduler.end(queue.share, line)
            if not (crashed and queue.try_again(line, now)):
                queue.recorded(line, now)
                (failed if crashed else done).append(line.number)
            elif line.number == 5:
                failed.append("again")
    assert (failed, len(done)) == (["again"] * (MAX_TRIES - 1) + [5], 9)


@pytest.mark.parametrize(
    ("hours", "done", "recent", "late"),
    [
        (11, 0, 0, False),  # its GPUs may come at night
        (13, 0, 0, True),
        (13, 5000, 0, True),
        (13, 6000, 0, False),
        (13, 1000, 200, False),  # they have just come
        (23.9, 9000, 200, True),
    ],
)
def test_a_batch_is_late_if_neither_its_mean_nor_its_recent_pace_will_do(hours, done, recent, late):
    queue = add(scheduler := Scheduler(1), "batch", "a", 10_000 - done)
    queue.done = done
    for _ in range(recent):
        queue.share.count(0)
    assert list(scheduler.late(0, hours * 3600)) == [queue.batch] * late


def test_the_lines_that_go_before_a_batch_count_against_it():
    scheduler = Scheduler(1)
    add(scheduler, "1", "a", 900)
    second = add(scheduler, "2", "a", 900, deadline=DAY + 1)
    for _ in range(200):
        second.share.count(0)
    assert list(scheduler.late(0, DAY - 3600)) == [second.batch]
