"""Reads what a pod, or a pod template, needs from a node."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

import msgspec

from gpupoold.api import records
from gpupoold.api.records import Labels, NodeTerms, PodTerm, Resources, Selector, Shape, Spread
from gpupoold.kube.wire import Wire
from gpupoold.settings.units import parse_quantity

Quantities = dict[str, str | int | float]


class _Resources(Wire):
    requests: Quantities = {}
    limits: Quantities = {}


class _Port(Wire):
    name: str = ""
    container_port: int = 0
    host_port: int = 0
    host_ip: str = msgspec.field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Wire):
    name: str = ""
    resources: _Resources | None = None
    ports: tuple[_Port, ...] = ()
    restart_policy: str = ""


class ContainerResourceStatus(Wire):
    name: str = ""
    resources: _Resources | None = None
    allocated_resources: Quantities = {}


class LabelSelector(Wire):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[records.Requirement, ...] = ()

    @property
    def requirements(self) -> Selector:
        return equalities(self.match_labels) + self.match_expressions


class _NodeTerm(Wire):
    match_expressions: tuple[records.Requirement, ...] = ()
    match_fields: tuple[records.Requirement, ...] = ()


class NodeSelector(Wire):
    node_selector_terms: tuple[_NodeTerm, ...] = ()


class _PodTerm(Wire):
    label_selector: LabelSelector | None = None
    namespace_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    topology_key: str = ""


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class _NodeAffinity(Wire):
    required: NodeSelector | None = msgspec.field(default=None, name=_REQUIRED)


class _PodAffinity(Wire):
    required: tuple[_PodTerm, ...] = msgspec.field(default=(), name=_REQUIRED)


class _Affinity(Wire):
    node_affinity: _NodeAffinity | None = None
    pod_affinity: _PodAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


class _Spread(Wire):
    max_skew: int = 1
    min_domains: int = 1
    topology_key: str = ""
    when_unsatisfiable: str = ""
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class _ClaimSource(Wire):
    claim_name: str = ""


class _Volume(Wire):
    name: str = ""
    persistent_volume_claim: _ClaimSource | None = None
    ephemeral: Wire | None = None


class _SchedulingGroup(Wire):
    pod_group_name: str = ""


class _WorkloadRef(Wire):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class _Gate(Wire):
    name: str = ""


class _PodClaim(Wire):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: _Resources | None = None
    overhead: Quantities = {}
    host_network: bool = False
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: _Affinity | None = None
    tolerations: tuple[records.Toleration, ...] = ()
    scheduler_name: str = "default-scheduler"
    scheduling_gates: tuple[_Gate, ...] = ()
    scheduling_group: _SchedulingGroup | None = None
    workload_ref: _WorkloadRef | None = None
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    resource_claims: tuple[_PodClaim, ...] = ()
    termination_grace_period_seconds: int = 30
    # Left undecoded for bound pods, which are nearly all pods.
    topology_spread_constraints: msgspec.Raw = msgspec.Raw(b"[]")
    volumes: msgspec.Raw = msgspec.Raw(b"[]")


_constraints = msgspec.json.Decoder(list[_Spread] | None)
_volumes = msgspec.json.Decoder(list[_Volume] | None)


def read_resources(quantities: Quantities) -> dict[str, int]:
    return {
        name: amount
        for name, text in quantities.items()
        if (amount := parse_quantity(str(text), 1000 if name == "cpu" else 1))
    }


def read_shape(spec: PodSpec, namespace: str, labels: Labels) -> Shape:
    requests = _requests(spec)
    affinity = spec.affinity or _NO_AFFINITY
    ports = _host_ports(spec)
    anti_affinity = _pod_terms(affinity.pod_anti_affinity, namespace)
    if not spec.node_name:
        spread = _constraints.decode(spec.topology_spread_constraints) or ()
        return Shape(
            requests,
            namespace,
            labels,
            ports,
            anti_affinity,
            tuple(map(_as_in_1_34, _pod_terms(affinity.pod_affinity, namespace))),
            equalities(spec.node_selector),
            _node_terms(affinity.node_affinity),
            spec.tolerations,
            tuple(_spread(s, labels) for s in spread if s.when_unsatisfiable == "DoNotSchedule"),
            claims=tuple(_claim_ref(each, namespace) for each in spec.resource_claims),
        )
    # Replicas share one record, which is most of what keeps a large cluster small in memory.
    key = (namespace, ports, anti_affinity, *requests.items(), *labels.items())
    if (shape := _bound_shapes.get(hash(key))) is None or not (
        shape.labels == labels
        and shape.requests == requests
        and (shape.namespace, shape.host_ports, shape.anti_affinity) == key[:3]
    ):
        shape = _bound_shapes[hash(key)] = Shape(requests, namespace, labels, ports, anti_affinity)
    return shape


def apply_resize(
    spec: PodSpec, statuses: Iterable[ContainerResourceStatus], *, infeasible: bool
) -> None:
    """The scheduler counts the larger of old and new, or the old if the new is infeasible."""
    containers = {each.name: each for each in (*spec.containers, *spec.init_containers)}
    for status in statuses:
        if status.resources and (container := containers.get(status.name)):
            wanted = container.resources = container.resources or _Resources()
            counted = [status.resources.requests, status.allocated_resources]
            counted += [] if infeasible else [wanted.limits | wanted.requests]
            for name in records.RESIZABLE:
                amounts = (str(each.get(name, 0)) for each in counted)
                wanted.requests[name] = max(amounts, key=lambda text: parse_quantity(text, 1000))


_NO_AFFINITY = _Affinity()
_bound_shapes = WeakValueDictionary[int, Shape]()


def _requests(spec: PodSpec) -> Resources:
    """The most that the pod holds at any point of its life, as the scheduler counts it."""
    held: dict[str, int] = {"pods": 1}
    peak: dict[str, int] = {}
    for container in spec.init_containers:
        if container.restart_policy == "Always":  # a sidecar stays
            _add(held, _requested(container.resources))
        else:
            for name, amount in _requested(container.resources).items():
                peak[name] = max(peak.get(name, 0), held.get(name, 0) + amount)
    for container in spec.containers:
        _add(held, _requested(container.resources))
    for name, amount in peak.items():
        held[name] = max(held.get(name, 0), amount)
    if spec.resources:
        held = read_resources(spec.resources.limits) | held
        held |= read_resources(spec.resources.requests)
    if spec.overhead:
        _add(held, read_resources(spec.overhead))
    return held


def _requested(resources: _Resources | None) -> Resources:
    return read_resources(resources.limits | resources.requests) if resources else {}


def _add(total: dict[str, int], more: Resources) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _host_ports(spec: PodSpec) -> tuple[records.HostPort, ...]:
    ports = []
    sidecars = [each for each in spec.init_containers if each.restart_policy == "Always"]
    for container in (*spec.containers, *sidecars):
        for port in container.ports:
            if number := port.host_port or (spec.host_network and port.container_port):
                ip = "" if port.host_ip == "0.0.0.0" else port.host_ip
                ports.append(records.HostPort(number, port.protocol, ip))
    return tuple(ports)


def equalities(labels: Labels) -> Selector:
    return tuple(records.Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


_NO_NODE = (records.Requirement("metadata.name", "In"),)


def _node_terms(affinity: _NodeAffinity | None) -> NodeTerms:
    if not affinity or not affinity.required:
        return ()
    terms = affinity.required.node_selector_terms
    return tuple(term.match_expressions + term.match_fields or _NO_NODE for term in terms)


def _pod_terms(affinity: _PodAffinity | None, own: str) -> tuple[PodTerm, ...]:
    if not affinity:
        return ()
    return tuple(
        PodTerm(
            term.label_selector.requirements if term.label_selector else None,
            term.topology_key,
            term.namespaces or (() if term.namespace_selector else (own,)),
            term.namespace_selector.requirements if term.namespace_selector else None,
        )
        for term in affinity.required
    )


def _as_in_1_34(term: PodTerm) -> PodTerm:
    """To that kube-scheduler, a waiting pod's selector that only excludes picks every namespace.

    For an affinity this lets the pod on more nodes. For an anti-affinity it would let it on fewer,
    which could leave it waiting under any other release.
    """
    if not (selector := term.namespace_selector):
        return term
    excludes = all(each.operator in ("NotIn", "DoesNotExist") for each in selector)
    return PodTerm(term.selector, term.topology_key, None) if excludes else term


def _spread(wire: _Spread, labels: Labels) -> Spread:
    own = equalities({key: labels[key] for key in wire.match_label_keys if key in labels})
    return Spread(
        wire.label_selector.requirements + own if wire.label_selector else (),
        wire.topology_key,
        max(wire.max_skew, 1),
        max(wire.min_domains, 1),
        honors_affinity=wire.node_affinity_policy == "Honor",
        honors_taints=wire.node_taints_policy == "Honor",
    )


def _claim_ref(wire: _PodClaim, namespace: str) -> records.ClaimRef:
    name = wire.resource_claim_name or wire.resource_claim_template_name
    return records.ClaimRef(f"{namespace}/{name}", not wire.resource_claim_name)


def read_claims(spec: PodSpec, namespace: str, pod: str) -> tuple[str, ...]:
    names = (
        each.persistent_volume_claim.claim_name
        if each.persistent_volume_claim
        else f"{pod}-{each.name}"
        for each in _volumes.decode(spec.volumes) or ()
        if each.persistent_volume_claim or each.ephemeral
    )
    return tuple(dict.fromkeys(f"{namespace}/{name}" for name in names))
