"""What gpupoold remembers of storage: only what decides the nodes that a pod can run on."""

import attrs

from gpupoold.api.records import Labels, NodeTerms, VolumeRequest


@attrs.frozen
class Claim:
    """A PersistentVolumeClaim."""

    name: str  # NAMESPACE/NAME
    volume: str = ""
    request: VolumeRequest | None = None  # until it has a volume
    selected_node: str = ""  # for which one is being provisioned


@attrs.frozen
class Offer:
    """What a claim is matched against."""

    storage_class: str
    size: int
    access_modes: frozenset[str] = frozenset()
    mode: str = "Filesystem"
    labels: Labels = attrs.field(factory=dict, hash=False)


@attrs.frozen
class Volume:
    """A PersistentVolume."""

    name: str
    affinity: tuple[NodeTerms, ...] = ()  # all must hold
    claim: str = ""  # NAMESPACE/NAME of the one that it is bound to or reserved for
    offer: Offer | None = None  # while it is available


@attrs.frozen
class StorageClass:
    name: str
    binds_late: bool = False  # WaitForFirstConsumer
    provisions: bool = True
    topologies: NodeTerms = ()  # where it may provision; anywhere, if there are none


StorageObject = Claim | Volume | StorageClass
