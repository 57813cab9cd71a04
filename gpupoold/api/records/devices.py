"""What gpupoold remembers of Dynamic Resource Allocation (DRA)."""

import re
from collections.abc import Mapping

import attrs

from gpupoold.api.records import Taint, Toleration

Version = tuple[int, int, int, int]  # the last is -1 for a pre-release, and otherwise 0
Scalar = bool | int | str | Version
Attributes = tuple[tuple[str, Scalar | frozenset[Scalar]], ...]  # each name is DOMAIN/NAME
Counters = Mapping[tuple[str, str], int]  # by DRIVER/POOL/COUNTER-SET and the counter's name

_IDENTITY = re.compile(r"(uuid|serial\w*|pci(busid|addr\w*))$", re.IGNORECASE)


def is_identity(attribute: str) -> bool:
    """Whether its value differs on nearly every device of a cluster, or on every node."""
    return bool(_IDENTITY.search(attribute))


def parse_version(text: str) -> Version:
    if not (found := re.match(r"([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})(-?)", text)):
        raise ValueError("not a semantic version")
    return int(found[1]), int(found[2]), int(found[3]), -len(found[4])


@attrs.frozen(cache_hash=True)
class DeviceKind:
    """What like devices have in common, so that a selector is evaluated once for them all."""

    driver: str
    attributes: Attributes = ()
    capacity: tuple[tuple[str, int], ...] = ()


@attrs.frozen
class SliceDevice:
    id: str  # DRIVER/POOL/NAME
    kind: DeviceKind
    identity: Attributes = ()  # those that tell it from like devices, such as a UUID
    taints: tuple[Taint, ...] = ()
    consumes: Counters = attrs.field(factory=dict)
    shareable: bool = False  # several claims may have it at once


@attrs.frozen
class ResourceSlice:
    name: str
    pool: str  # DRIVER/POOL
    node: str  # empty if its devices can be reached from several
    devices: tuple[SliceDevice, ...] = ()
    counters: Counters = attrs.field(factory=dict)
    generation: int = 0
    slices: int = 1  # that its pool has at this generation


@attrs.frozen
class DeviceClass:
    name: str
    selectors: tuple[str, ...] = ()  # in CEL
    extended_resource: str = ""  # by which a pod may ask for its devices without a claim


@attrs.frozen
class DeviceTaintRule:
    name: str
    taint: Taint
    driver: str = ""  # each of these is empty for any
    pool: str = ""
    device: str = ""
    device_class: str = ""
    selectors: tuple[str, ...] = ()


@attrs.frozen
class DeviceRequest:
    name: str  # REQUEST, or REQUEST/SUBREQUEST
    device_class: str
    count: int | None = 1  # None: all that match
    selectors: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


@attrs.frozen
class MatchAttribute:
    attribute: str
    requests: tuple[str, ...] = ()  # none stands for all


@attrs.frozen
class ClaimSpec:
    """Requests for admin access are left out, since they take no device from anyone."""

    requests: tuple[tuple[DeviceRequest, ...], ...] = ()  # of each, any one will do
    constraints: tuple[MatchAttribute, ...] = ()
    problem: str = ""  # a part of it that gpupoold cannot judge


@attrs.frozen
class ResourceClaimTemplate:
    name: str  # NAMESPACE/NAME
    spec: ClaimSpec


@attrs.frozen
class ResourceClaim:
    name: str  # NAMESPACE/NAME
    spec: ClaimSpec | None = None  # None once it is allocated
    devices: tuple[str, ...] = ()  # that it holds
    node: str = ""  # the only one from which they can be used
    reserved_for: tuple[str, ...] = ()  # UIDs
    borrower: str = ""  # its name, as in `Borrower.claim`, if it was created for borrowers
    deleting: bool = False  # no further pod can use it


DeviceObject = ResourceSlice | DeviceClass | DeviceTaintRule | ResourceClaimTemplate | ResourceClaim
