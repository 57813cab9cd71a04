from gpupoold.api.records import Node
from gpupoold.history.records import Job
from gpupoold.history.whole_table import history_of

DAY = 86400


def test_it_lasts_from_the_first_start_until_the_last_end():
    history = history_of("jobs.csv", [Job(10, 100, 1), Job(20, 5, 1)], ["Read."], [Node("a", {})])
    assert (history.start, history.end, history.notes) == (10, 110, ["Read."])


def test_a_long_time_with_no_start_at_its_end_is_noted():
    (note,) = history_of("jobs.csv", [Job(0, 5 * DAY, 1), Job(DAY, 5, 1)], [], []).notes
    assert "No job starts in the last 4.0 days" in note


def test_nodes_that_were_out_of_use_when_they_were_listed_are_noted():
    nodes = [Node("a", {}), Node("b", {}, cordoned=True), Node("c", {}, ready=False)]
    (note,) = history_of("jobs.csv", [Job(0, 5, 1)], [], nodes).notes
    assert note.endswith('unused throughout the history: "b", "c".')
