"""The results of `gpupoold simulate` and `gpupoold report`. Times are Unix times."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import attrs

from gpupoold.api import Json

# Where the idle time that was not lent went.
Unlent = Literal[
    "outsidePools",  # on nodes that no pool selects
    "closed",  # the pool's schedule was closed or about to close, or it was disabled
    "skipped",  # on nodes that the pool may not use, such as cordoned ones
    "kept",  # for a tenant that was waiting
    "cooldown",
    "reserve",
    "cap",
    "noReplica",  # free, but no workload wanted it or fitted it
]


class Hour(NamedTuple):
    """The mean number of GPUs over one hour of UTC. The first and the last may be partial."""

    start: float
    total: float
    tenant: float
    lent: float
    serving: float


@attrs.frozen
class GPUHours:
    total: float
    tenant: float
    idle: float  # total - tenant
    lent: float  # part of idle
    serving: float  # part of lent: engines that were ready, and not draining


@attrs.frozen
class Waits:
    """Seconds that lending added to tenants' waits, over the tenants that it delayed."""

    tenants: int  # how many it delayed
    mean: float
    p99: float
    max: float | None  # None where a histogram is all that is known


@attrs.frozen
class Outcome:
    """One run of the simulator."""

    name: str  # of the pool file
    gpu_hours: GPUHours
    unlent: Mapping[Unlent, float]  # GPU-hours, which add up to idle - lent
    starts: int  # of borrowers
    reclaims: int  # borrowers that were drained for a tenant
    added_wait: Waits
    timeline: Sequence[Hour]
    warnings: Sequence[str] = ()


@attrs.frozen
class Suggestion:
    """Settings that the idle timeline calls for, in place of those of the first pool file."""

    spec: Json  # the part of a GPUPool's spec that they are, as its owner would write it
    reasons: Sequence[str]  # a sentence for each setting
    outcome: Outcome  # of the run with them
    confirmed: bool  # whether that run did better
    verdict: str  # a sentence that says so, or why not, with the figures


@attrs.frozen
class Simulation:
    source: str
    start: float
    end: float
    timezone: str  # in which hours and weekdays are shown
    nodes: int
    jobs: int
    start_time: float  # seconds that a borrower was taken to need until it serves
    drain_time: float  # and until it has left
    gpu_hour_price: float | None  # the worth is that of the serving hours
    outcomes: Sequence[Outcome]  # one for each pool file
    suggestion: Suggestion | None
    notes: Sequence[str] = ()


@attrs.frozen
class Use:
    """What one model gave, or what one team got."""

    name: str
    serving_gpu_hours: float  # a team's are its share of each model's, by tokens
    requests: int
    prompt_tokens: int
    completion_tokens: int


@attrs.frozen
class Report:
    """What lending really yielded."""

    source: str
    start: float
    end: float
    timezone: str
    gpu_hour_price: float | None
    gpu_hours: GPUHours
    reclaims: int
    added_wait: Waits
    timeline: Sequence[Hour]  # it leaves out the hours of which Prometheus has nothing
    models: Sequence[Use]
    teams: Sequence[Use]
    notes: Sequence[str] = ()
