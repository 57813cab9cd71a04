"""The status of every pool and workload after a plan."""

from gpupoold.policy.actions import SetStatus
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.pool_status import pool_statuses
from gpupoold.policy.report.progress import progress_of_workloads
from gpupoold.policy.report.serving import servings
from gpupoold.policy.report.workload_status import workload_statuses


def report(snapshot: Snapshot) -> SetStatus:
    if snapshot.sync and not snapshot.sync.tried:  # a restart is no failed sync, so status stands
        return SetStatus({})
    progress = progress_of_workloads(snapshot)
    serving = servings(snapshot, progress)
    pools = pool_statuses(snapshot, progress, serving)
    return SetStatus(pools | workload_statuses(snapshot, progress, serving), progress)
