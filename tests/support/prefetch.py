"""The start of a pod that prefetches, as a plan would make it."""

from gpupoold.api.start import Start
from gpupoold.borrower.prefetch import prefetch_size
from gpupoold.policy.lending.sizing import Sizer
from tests.support.workloads import node_record


def prefetch_start(workload, pool, fetch, closes_at=None):
    """With no `fetch`, it is the replica's."""
    size = Sizer().size(workload, pool, node_record())
    size = prefetch_size(size, workload, pool, {}) if fetch else size
    return Start("chat-prefetch", workload, pool, "node-1", size, closes_at, fetch=fetch)
