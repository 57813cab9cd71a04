"""What is recorded of a tenant that waited for borrowers to leave."""

from typing import Annotated, Literal

import msgspec

from gpupoold.settings.units import format_duration

MOST_PODS = 32  # of a gang, that its record names
MOST_DRAINS = 16  # that a record lists

Time = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{4}(-[0-9]{2}){2}T[0-9]{2}(:[0-9]{2}){2}Z\Z")]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class Drained(msgspec.Struct, frozen=True, rename="camel"):
    """A drain that a tenant waited for."""

    borrower: str
    workload: str
    node: str
    began_by: Literal["gpupoold", "scheduler", "unknown"]  # unknown: a person or an earlier leader
    reason: str
    took_seconds: Seconds | None  # None: the tenant stopped waiting for it before it ended


class Wait(msgspec.Struct, frozen=True, rename="camel"):
    tenant: str  # for people, such as "pod team/train-0" or "Kueue job team/job-bert-1f0c2"
    namespace: str
    uid: str  # empty for a gang
    pods: tuple[str, ...]
    controller: str  # KIND/NAME
    jobs: tuple[str, ...]  # every name by which its job is known
    bound: bool  # or else it stopped asking for room
    waited_seconds: Seconds
    ours_seconds: Seconds
    drain_count: Annotated[int, msgspec.Meta(ge=0)]
    drains: tuple[Drained, ...]  # the slowest first
    ended: Time = ""  # the driver fills this in, since the core has no clock

    def __str__(self) -> str:
        waited, ours = map(format_duration, (self.waited_seconds, self.ours_seconds))
        owner = f" of {self.controller}" if self.controller else ""
        outcome = "got its room" if self.bound else "stopped asking for room"
        drains = f"{self.drain_count} drain{'s' * (self.drain_count != 1)}"
        return (
            f"{self.tenant}{owner} {outcome} after {waited};"
            f" lending caused {ours} of that, with {drains}"
        )
