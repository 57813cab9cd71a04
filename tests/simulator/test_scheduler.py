import pytest

from gpupoold.history.records import Job
from gpupoold.simulator.scheduler import Host, Scheduler, Size
from tests.support.histories import machine


def scheduler(**nodes):
    """Each node is its GPUs, and how many are promised and lent."""
    made = Scheduler([Size(gpus, 8000, 0) for gpus, _, _ in nodes.values()])
    for name, (gpus, promised, lent) in nodes.items():
        room = Size(gpus, 8000, 0), Size(promised, 0, 0)
        made.hosts[name] = host = Host(name, machine(name), "", *room, lent=lent)
        made.changed(host)
    return made


def where(placement):
    return placement and [(host.name, size.gpus) for host, size in placement]


@pytest.mark.parametrize(
    ("nodes", "gpus", "expected"),
    [
        ({"a": (8, 0, 0), "b": (8, 5, 0)}, 2, [("b", 2)]),  # the tightest fit
        ({"a": (8, 0, 6), "b": (8, 5, 3)}, 2, [("a", 2)]),  # but free room before any drain
        ({"a": (8, 4, 4), "b": (8, 4, 3)}, 2, [("b", 2)]),  # the fewest victims
        ({"a": (8, 0, 8), "b": (8, 4, 4)}, 12, [("a", 8), ("b", 4)]),
        ({"a": (8, 1, 0), "b": (8, 1, 0)}, 8, None),
        ({"a": (8, 0, 0), "b": (8, 5, 0)}, 12, None),
    ],
)
def test_a_job_is_packed_and_gets_all_of_its_nodes_or_none(nodes, gpus, expected):
    made = scheduler(**nodes)
    assert where(made.submit(Job(0, 1, gpus))) == expected
    promised = sum(host.promised.gpus for host in made.hosts.values())
    assert promised == sum(each[1] for each in nodes.values()) + (gpus if expected else 0)


@pytest.mark.parametrize(
    ("sizes", "gpus", "cpu", "pods"),
    [
        ([8, 8], 9, 0, [8, 1]),
        ([8, 4, 4], 16, 0, [4] * 4),
        ([8, 8], 17, 0, []),
        ([8], 1, 9000, []),
    ],
)
def test_a_job_is_split_into_as_few_pods_as_the_nodes_allow(sizes, gpus, cpu, pods):
    made = Scheduler([Size(each, 8000, 0) for each in sizes])
    assert [each.gpus for each in made.pods_of(Job(0, 1, gpus, cpu=cpu))] == pods


def test_a_small_job_passes_a_queued_one_and_the_oldest_that_fits_goes_next():
    made = scheduler(a=(8, 7, 0))
    assert [where(made.submit(Job(at, 1, n))) for at, n in enumerate((8, 4, 3, 1))] == [
        *[None] * 3,
        [("a", 1)],
    ]
    made.promise(made.hosts["a"], Size(5, 0, 0), -1)
    assert [job.gpus for job, _ in made.dequeue()] == [4]
    assert made.queued == 2
