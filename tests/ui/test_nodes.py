import pytest

from gpupoold.ui.nodes import PAGE_SIZE, node_rows, page_of, total_gpus
from tests.support.world import World


def in_use(gpus):
    return {state: count for state, count in gpus.items() if count}


def test_nodes_with_gpus_that_no_pool_selects_come_last():
    world = World(a=4, cpu=0).node("z", 8, labels={"rack": "1"}).tenant("job", 1, node="a")
    world.pool(nodeSelector={"rack": "1"}).workload("chat", 3).settle()

    rows = node_rows(world.view())

    assert [(row["name"], row["pool"], in_use(row["gpus"])) for row in rows] == [
        ("z", "pool", {"lent": 3, "free": 5}),
        ("a", None, {"tenant": 1, "skipped": 3}),
    ]
    assert in_use(total_gpus(rows)) == {"tenant": 1, "lent": 3, "free": 5, "skipped": 3}


def test_a_node_that_has_left_its_pool_shows_the_borrowers_still_on_it():
    world = World().node("a", 4, labels={"rack": "1"}).pool(nodeSelector={"rack": "1"})
    world.workload("chat", 3).settle().pool(nodeSelector={"rack": "2"}).think()

    assert in_use(node_rows(world.view())[0]["gpus"]) == {"draining": 3, "skipped": 1}


@pytest.mark.parametrize(
    ("text", "state", "expected"),
    [
        ("", "", "a1 a2 b1"),
        ("A", "", "a1 a2"),
        ("CORDONED", "", "b1"),
        ("chat", "", "a2"),
        ("  pool   1 ", "", "a1 b1"),
        (".*", "", ""),
        ("", "tenant", "a1"),
        ("1", "skipped", "b1"),
        ("", "no such state", ""),
    ],
)
def test_a_node_is_found_by_every_word_and_by_a_state_of_its_gpus(text, state, expected):
    world = World(a1=1, a2=1).node("b1", 1, cordoned=True).tenant("job", 1, node="a1")
    rows = node_rows(world.pool().workload("chat", 1).settle().view())

    found = page_of(rows, text, state, 1)

    assert [row["name"] for row in found["rows"]] == expected.split()
    assert (found["found"], found["total"], found["pages"]) == (len(expected.split()), 3, 1)


def test_the_pages_hold_each_node_once_and_one_past_the_end_is_the_last():
    names = [f"n{index:03}" for index in range(2 * PAGE_SIZE + 1)]
    rows = node_rows(World(**dict.fromkeys(reversed(names), 1)).pool().view())

    pages = [page_of(rows, "", "", page) for page in range(5)]

    assert [each["page"] for each in pages] == [1, 1, 2, 3, 3]
    assert [row["name"] for each in pages[1:4] for row in each["rows"]] == names
    assert pages[3]["first"] == len(names)
