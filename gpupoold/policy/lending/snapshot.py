"""Everything that a plan or a report is made from."""

from collections.abc import Collection, Mapping

import attrs

from gpupoold.api.borrower_settings import BorrowerSettings
from gpupoold.api.start import Workload
from gpupoold.policy.lending.availability import Availability
from gpupoold.policy.lending.desired import Desired, SyncState
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.reclaim.states import WaitingTenant
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.policy.state.priorities import Priorities
from gpupoold.policy.state.resources import CustomResources
from gpupoold.policy.state.sampling import Sampling
from gpupoold.policy.state.set_aside import SetAside
from gpupoold.policy.state.startups import Startups
from gpupoold.policy.state.watches import Watches
from gpupoold.settings.units import format_duration, format_time


@attrs.frozen
class Snapshot:
    """It copies nothing, so it holds only until the core is called again."""

    now: float  # monotonic
    wall: float  # Unix time
    ledger: Ledger
    pools: Mapping[str, PoolInventory]
    health: Health
    startups: Startups
    resources: CustomResources
    watches: Watches
    sync: SyncState | None  # None: the workloads are the cluster's own
    desired: Desired
    availability: Mapping[str, Availability]  # by pool
    sizer: Sizer
    borrower_settings: BorrowerSettings
    waiting: Collection[WaitingTenant]
    unplaced: Mapping[str, Cause]  # why the last plan left each of these workloads short
    set_aside: SetAside
    priorities: Priorities
    sampling: Sampling
    misplacing: Collection[str]  # nodes; see `Inventory`
    prefetch: Mapping[str, Cause] = attrs.field(factory=dict, kw_only=True)  # how it goes, by pool

    def blocked(self, workload: Workload, pool: str) -> Cause | None:
        """Why the pool starts no replica of that workload, whatever is free."""
        return self.availability[pool].blocked or self.too_late(workload, pool)

    def too_late(self, workload: Workload, pool: str, after: float = 0) -> Cause | None:
        """Whether the pool would close on a replica that is started that many seconds from now."""
        availability = self.availability[pool]
        if not (availability.closes_at and (needs := self.startups.quickest(workload, self.now))):
            return None
        if self.wall + after + needs >= availability.drains_at:
            return Why.TOO_LATE(format_time(availability.closes_at), format_duration(needs))
        return None
