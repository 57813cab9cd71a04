"""Everything that a lending decision is made from."""

from collections.abc import Container, Mapping

import attrs

from gpupoold.api.start import Workload
from gpupoold.policy.lending.availability import Availability
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.ledger import Ledger


@attrs.frozen
class Wanted:
    workload: Workload
    replicas: int  # after autoscaling
    stable: Workload | None = None  # an earlier revision, while a rollout is under way


@attrs.frozen
class Desired:
    wanted: Mapping[str, Wanted] = attrs.Factory(dict)
    # Workloads whose borrowers stay as they are, with what is wrong with each.
    broken: Mapping[str, str] = attrs.Factory(dict)
    known: bool = True  # if not, every borrower stays


@attrs.frozen
class Snapshot:
    ledger: Ledger
    inventory: Inventory
    health: Health
    desired: Desired
    availability: Mapping[str, Availability]  # by pool
    now: float  # monotonic
    wall: float  # Unix time
    # During a relist, the UIDs that it has shown. Any other pod may have gone, and be counted
    # beside the one that replaced it.
    shown: Container[str] | None = None
    watched_since: float = 0  # monotonic: since when pods have been followed without a gap
