"""Puts a sync's report together from the cluster's inventory and what only the sync knows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import attrs

from gpupoold.api.names import DrainReason
from gpupoold.api.records import Borrower
from gpupoold.api.sync import MAX_REASON, BorrowerReport, PoolReport, Report, WorkloadReport
from gpupoold.policy.lending.allowlist import Assignment


@attrs.frozen
class Capacity:
    pools: tuple[PoolReport, ...] = ()
    workloads: tuple[WorkloadReport, ...] = ()


def describe(borrower: Borrower, reason: str = "") -> BorrowerReport:
    ready = borrower.ready and not reason
    return BorrowerReport(
        borrower.name, borrower.workload, borrower.node, borrower.gpus, ready, reason
    )


def compose(
    cluster: str,
    interval: float,
    inventory: Capacity,
    assignment: Assignment | None,
    drains: Iterable[tuple[Borrower, DrainReason]],
) -> Report:
    listed = {borrower.name for pool in inventory.pools for borrower in pool.draining}
    gone = defaultdict[str, list[BorrowerReport]](list)
    for borrower, reason in drains:
        if borrower.name not in listed:
            gone[borrower.pool].append(describe(borrower, reason))
    pools = [
        attrs.evolve(pool, draining=(*pool.draining, *gone.pop(pool.name, ())))
        for pool in inventory.pools
    ]
    pools += [PoolReport(name, 0, draining=tuple(left)) for name, left in gone.items()]
    workloads = tuple(_answers(inventory, assignment)) if assignment else ()
    return Report(cluster, tuple(pools), workloads, interval)


def refusal(name: str, why: str) -> WorkloadReport:
    return WorkloadReport(name, reason=why[:MAX_REASON], refused=True)


def _answers(inventory: Capacity, assignment: Assignment) -> Iterator[WorkloadReport]:
    answers = [each for each in inventory.workloads if each.name in assignment.specs]
    answers += [refusal(name, why) for name, why in assignment.refused.items()]
    for answer in answers:
        yield attrs.evolve(answer, assigned=assignment.replicas.get(answer.name, 0))
