"""What the core asks of whoever drives it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.records.waits import Wait
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.status import PoolStatus, WorkloadStatus
from gpupoold.api.start import Start
from gpupoold.policy.reasons import Cause
from gpupoold.policy.state.errors import ReplicaError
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


class Progress(NamedTuple):
    """How one workload is doing. Its counts leave out draining borrowers."""

    model: str
    desired: int
    pods: int
    bound: int
    ready: int
    down: bool  # it should serve and does not, and no lack of GPUs explains that
    updated: int = 0
    complete: bool = False  # no replica runs an earlier spec, and the present one has served
    halted: bool = False  # it is not complete, and the present spec fails
    stalled: ReplicaError | None = None  # of a pod that should be on its node by now
    failure: ReplicaError | None = None  # that, or any other that still matters
    other_names: tuple[str, ...] = ()  # that it is served by, besides `model`


class SetStatus(NamedTuple):
    statuses: Statuses
    workloads: Mapping[str, Progress] = {}  # by name, a control plane's included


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


class TenantWaited(NamedTuple):
    """Record the wait of a tenant that met a borrower, whether or not it got its room."""

    wait: Wait  # as far as this leader saw it
    ago: float  # seconds since it ended
    since: float  # Unix time at which it began by the tenant's own account, or 0
    pools: Mapping[str, str]  # of those borrowers, with their UIDs


class Rescaled(NamedTuple):
    workload: str
    replicas: int | None  # that its load now calls for
    load: float


Action = (
    Create
    | Delete
    | SetTimer
    | SetStatus
    | Event
    | NodesLost
    | DrainEnded
    | TenantBound
    | TenantWaited
    | Rescaled
)
