import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.records.waits import Drained, Wait
from gpupoold.objects.wait_log import MAX_BYTES, WaitLog
from gpupoold.settings.units import format_time

START = format_time(0)
DRAINS = (Drained("chat-1", "chat", "a", "scheduler", "TenantReclaim", 2.0),) * 8


def wait(namespace, second):
    name = f"pod {namespace}/job-{second}"
    return Wait(name, namespace, "", (), "", (), True, 3, 2, 8, DRAINS, format_time(second))


def stored(*batches):
    """Each batch is written as by another leader."""
    data = WaitLog(START).data
    for batch in batches:
        log, later = WaitLog.read(data), WaitLog(START)
        later.add(batch)
        log.extend(later)
        data = log.data
        assert len(data["waits"].encode()) <= MAX_BYTES
    return WaitLog.read(data)


def test_a_record_that_is_written_twice_is_kept_once():
    log = stored([wait("a", 1)], [wait("a", 1), wait("b", 2)])
    assert (log.waits, log.since()) == ([wait("a", 1), wait("b", 2)], START)


def test_one_namespace_may_have_all_the_room():
    log = stored([wait("a", second) for second in range(1, 1000)])
    assert len(log.data["waits"]) > 0.99 * MAX_BYTES
    assert log.waits[-1] == wait("a", 999)


def test_a_flood_drops_its_own_records_and_spares_a_quiet_namespace():
    log = stored([wait("quiet", 1)], [wait("flood", second) for second in range(2, 3000)])
    assert (log.waits[0], log.since("quiet")) == (wait("quiet", 1), START)
    assert log.since() == log.since("flood") == format_time(3000 - len(log.waits))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 250)), min_size=4, max_size=6))
def test_every_record_after_the_time_that_is_given_is_there(bursts):
    seconds = iter(range(1, 10_000))
    batches = [[wait(name, next(seconds)) for _ in range(count)] for name, count in bursts]
    log = stored(*batches)
    kept = {each.tenant for each in log.waits}
    for each in (each for batch in batches for each in batch):
        assert (each.tenant in kept) == (each.ended > log.since(each.namespace))


@pytest.mark.parametrize(
    "line",
    ["", "{", "[]", "[" * 100_000, '{"tenant": 1}', '{"x":' + "[" * 100_000, "negative", "time"],
    ids=range(8),
)
def test_a_damaged_line_is_left_out(line):
    data = stored([wait("a", 1)]).data
    good = data["waits"]
    edits = {"negative": good.replace(":3", ":-3"), "time": good.replace("Z", r"Z\u001b")}
    damaged = data | {"waits": f"{edits.get(line, line)}\n{good}"}
    assert WaitLog.read(damaged).data == data


@pytest.mark.parametrize("damage", [{"version": "2"}, {"since": "{}"}, {"since": '{"all": "x"}'}])
def test_other_damage_names_its_field(damage):
    with pytest.raises(ValueError, match=f"data.{next(iter(damage))}"):
        WaitLog.read(WaitLog(START).data | damage)
