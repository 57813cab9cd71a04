"""What the core asks of whoever drives it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.status import PoolStatus, WorkloadStatus
from gpupoold.api.start import Start
from gpupoold.policy.reasons import Cause
from gpupoold.policy.state.ledger import Drain

Statuses = Mapping[str, PoolStatus | WorkloadStatus]  # by the resource's UID


class Create(NamedTuple):
    """Create this borrower's pod, if `Core.may_create` still agrees."""

    start: Start


class Delete(NamedTuple):
    """Send the requests that `Core.next_request` gives for this drain."""

    drain: Drain
    urgent: bool  # a tenant may be waiting for it


class SetTimer(NamedTuple):
    """Call `Core.timer_fired` at that time, in place of the borrower's last timer."""

    borrower: str
    at: float  # infinity cancels it


class SetStatus(NamedTuple):
    statuses: Statuses


class Event(NamedTuple):
    """Tell people what has happened to a borrower."""

    borrower: Borrower
    cause: Cause


class NodesLost(NamedTuple):
    """Tell people that the nodes which other pools have of this one's are not as before."""

    pool: GPUPool
    message: str
    warning: bool


class DrainEnded(NamedTuple):
    seconds: float


class TenantBound(NamedTuple):
    """A tenant that needed a drain has its room."""

    waited: float


class Rescaled(NamedTuple):
    workload: str
    replicas: int | None  # that its load now calls for
    load: float


Action = (
    Create | Delete | SetTimer | SetStatus | Event | NodesLost | DrainEnded | TenantBound | Rescaled
)
