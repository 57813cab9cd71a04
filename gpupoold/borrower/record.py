"""The record of a planned borrower."""

import math

from gpupoold.api.records import Borrower
from gpupoold.api.start import Start


def as_borrower(start: Start, wall: float) -> Borrower:
    """What the ledger holds for a start until the watch shows its pod."""
    workload, pool = start.workload, start.pool
    return Borrower(
        name=start.name,
        uid="",
        pool=pool.name,
        pool_uid=pool.uid,
        workload=workload.name,
        model=workload.model,
        revision=workload.revision,
        priority=workload.qos.priority,
        node=start.node,
        resource=pool.spec.resource_name,
        shape=start.size.shape,
        created=math.floor(wall),
        grace=math.ceil(pool.spec.preemption.grace_period),
        closes_at=start.closes_at,
    )
