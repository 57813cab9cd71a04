from functools import partial

import pytest

from gpupoold.engines.gauges import read_queue
from gpupoold.gateway.routing.occupancy import QUIET, Occupancy

LIMIT = 16


def holding(batch, running, waiting, interactive=0, ended=0):
    """Returns the numbers of the batch requests that give way, too."""
    occupancy, left = Occupancy(ended=ended), []
    occupancy.batch = dict.fromkeys(partial(left.append, number) for number in range(batch))
    occupancy.observe(running, waiting)
    occupancy.interactive = interactive
    return occupancy, left


@pytest.mark.parametrize(
    ("state", "room"),
    [
        ((0, 0, 0), 8),
        ((8, 0, 0), 0),  # its gauges stand still in a first prefill
        ((100, 100, 0), 58),
        ((158, 100, 58), 0),
        ((60, 100, 58), 0),  # the rest are another gateway's
        ((8, 0, 0, 0, 400), 600),  # embeddings
        ((4, 4, 0, 1), 1),
        ((0, 30, 0, 1), -15),
    ],
)
def test_the_room_for_batch_work(state, room):
    assert holding(*state)[0].room(LIMIT, 0) == room


def test_a_replica_is_filled_only_some_time_after_its_last_interactive_request():
    occupancy, _ = holding(16, 16, 0)
    occupancy.interactive_at = 0
    assert [occupancy.room(LIMIT, now) for now in (QUIET - 1, QUIET)] == [0, 16]


@pytest.mark.parametrize(
    ("state", "gone"),
    [
        ((10, 10, 0), 0),
        ((10, 4, 6), 7),  # those that wait, and one that runs
        ((95, 95, 0), 20),  # a quarter of what is over the limit
    ],
)
def test_the_newest_give_way_to_an_interactive_request(state, gone):
    occupancy, left = holding(*state, interactive=1)
    occupancy.make_room(LIMIT)
    assert left == list(reversed(range(state[0])))[:gone]


def test_one_that_is_seen_to_wait_is_given_room_once():
    occupancy, left = holding(4, 4, 0, interactive=1)
    occupancy.make_room(LIMIT)
    for _ in range(2):  # the second reading is from before the engine dropped the request
        occupancy.observe(4, 1)
    assert left == [3]


@pytest.mark.parametrize(
    ("gauges", "counts"),
    [
        (("llamacpp:requests_deferred", "llamacpp:requests_processing"), (4, 3)),
        (("llamacpp:requests_processing",), None),
        (("llamacpp:requests_processing", "other_queue"), None),
    ],
)
def test_a_custom_engines_queue_is_told_by_its_name(gauges, counts):
    page = b"llamacpp:requests_processing 4\nllamacpp:requests_deferred 3\n"
    assert read_queue(page, gauges) == counts
