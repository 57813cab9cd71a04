"""Turns PersistentVolumeClaims, PersistentVolumes and StorageClasses into records."""

from functools import lru_cache

from msgspec import field

from gpupoold.api.records import Labels, NodeTerms, Requirement, Selector, VolumeRequest
from gpupoold.api.records.storage import Claim, Offer, StorageClass, Volume
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.bounds import too_long
from gpupoold.objects.shapes import LabelSelector, NodeSelector, Quantities, read_resources

_OLD_CLASS = "volume.beta.kubernetes.io/storage-class"  # still wins over the field
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
# Each label by which a volume can name its zone or region, and the one that has replaced it.
_ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("failure-domain.beta", "topology")
    for level in ("zone", "region")
}


class _Resources(Wire):
    requests: Quantities = {}


class _Spec(Wire):
    storage_class_name: str = ""
    access_modes: frozenset[str] = frozenset()
    volume_mode: str = "Filesystem"


class _ClaimSpec(_Spec):
    volume_name: str = ""
    resources: _Resources = field(default_factory=_Resources)
    selector: LabelSelector = field(default_factory=LabelSelector)


class ClaimObject(Wire):
    metadata: Meta
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)


def read_claim(wire: ClaimObject) -> Claim | None:
    meta, spec = wire.metadata, wire.spec
    name = f"{meta.namespace}/{meta.name}"
    if meta.deletion_timestamp:
        return None  # no new pod may use it
    if spec.volume_name:
        return Claim(name, spec.volume_name)
    selector = spec.selector.requirements
    request = VolumeRequest(
        meta.annotations.get(_OLD_CLASS, spec.storage_class_name),
        read_resources(spec.resources.requests).get("storage", 0),
        spec.access_modes,
        spec.volume_mode,
        () if too_long((selector,)) else selector,
    )
    return Claim(name, request=request, selected_node=meta.annotations.get(_SELECTED_NODE, ""))


class _Reference(Wire):
    namespace: str = ""
    name: str = ""


class _NodeAffinity(Wire):
    required: NodeSelector = field(default_factory=NodeSelector)


class _VolumeSpec(_Spec):
    capacity: Quantities = {}
    claim_ref: _Reference | None = None
    node_affinity: _NodeAffinity = field(default_factory=_NodeAffinity)


class _Status(Wire):
    phase: str = ""


class VolumeObject(Wire):
    metadata: Meta
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)
    status: _Status = field(default_factory=_Status)


def read_volume(wire: VolumeObject) -> Volume:
    meta, spec, phase = wire.metadata, wire.spec, wire.status.phase
    # For a volume, kube-scheduler does not look at `matchFields`.
    terms = tuple(
        each.match_expressions for each in spec.node_affinity.required.node_selector_terms
    )
    affinity = _shared((*([terms] if terms else []), *_zone_terms(meta.labels)))
    if ref := spec.claim_ref:
        # A released volume still names its old claim, and a new one may have that name.
        gone = phase in ("Released", "Failed")
        return Volume(meta.name, affinity, "" if gone else f"{ref.namespace}/{ref.name}")
    if phase != "Available" or meta.deletion_timestamp:
        return Volume(meta.name, affinity)
    offer = Offer(
        meta.annotations.get(_OLD_CLASS, spec.storage_class_name),
        read_resources(spec.capacity).get("storage", 0),
        spec.access_modes,
        spec.volume_mode,
        meta.labels,
    )
    return Volume(meta.name, affinity, offer=offer)


@lru_cache(maxsize=1024)
def _shared(affinity: tuple[NodeTerms, ...]) -> tuple[NodeTerms, ...]:
    """The volumes of one zone can be many thousands, and keep one copy."""
    return affinity


def _zone_terms(labels: Labels) -> list[NodeTerms]:
    """A node with no such label at all is taken to be in every zone."""
    unlabelled = tuple(Requirement(key, "DoesNotExist") for key in _ZONE_LABELS)
    return [
        (
            (Requirement(key, "In", zones),),
            (Requirement(key, "DoesNotExist"), Requirement(newer, "In", zones)),
            unlabelled,
        )
        for key, newer in _ZONE_LABELS.items()
        if all(zones := tuple(labels.get(key, "").split("__")))
    ]


class _Expression(Wire):
    key: str = ""
    values: tuple[str, ...] = ()


class _Topology(Wire):
    match_label_expressions: tuple[_Expression, ...] = ()

    @property
    def requirements(self) -> Selector:
        return tuple(Requirement(e.key, "In", e.values) for e in self.match_label_expressions)


class StorageClassObject(Wire):
    metadata: Meta
    provisioner: str = ""
    volume_binding_mode: str = ""
    allowed_topologies: tuple[_Topology, ...] = ()


def read_storage_class(wire: StorageClassObject) -> StorageClass:
    return StorageClass(
        wire.metadata.name,
        binds_late=wire.volume_binding_mode == "WaitForFirstConsumer",
        provisions=wire.provisioner != "kubernetes.io/no-provisioner",
        topologies=tuple(each.requirements for each in wire.allowed_topologies),
    )
