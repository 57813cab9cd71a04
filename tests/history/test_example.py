from datetime import UTC, datetime
from statistics import mean

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Node
from gpupoold.history.example import history

PAST = history(Node("like", {NVIDIA_GPU: 1}))
TOTAL = sum(span.node.allocatable[NVIDIA_GPU] for span in PAST.nodes)


def test_it_is_the_same_everywhere_since_the_docs_quote_its_results():
    assert (len(PAST.nodes), TOTAL, len(PAST.jobs)) == (12, 96, 1521)
    assert sum(job.duration * job.gpus for job in PAST.jobs) == 64_624_132
    starts = [PAST.start, *(job.start for job in PAST.jobs), PAST.end]
    assert starts == sorted(starts)


def test_it_is_busy_in_working_hours_and_seldom_asks_for_more_than_there_is():
    demand = {
        datetime.fromtimestamp(time, UTC): sum(
            job.gpus for job in PAST.jobs if job.start <= time < job.start + job.duration
        )
        for time in range(int(PAST.start), int(PAST.end), 3600)
    }
    working = [n for time, n in demand.items() if time.weekday() < 5 and 10 <= time.hour < 18]
    nights = [n for time, n in demand.items() if time.hour < 7]
    weekends = [n for time, n in demand.items() if time.weekday() >= 5]
    assert 0.5 < mean(demand.values()) / TOTAL < 0.6
    assert mean(working) > 1.5 * max(mean(nights), mean(weekends))
    assert mean(n > TOTAL for n in demand.values()) < 0.03
