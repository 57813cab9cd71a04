"""Turns ResourceClaims and their templates into records."""

import sys

import msgspec

from gpupoold.api import names
from gpupoold.api.records import Toleration
from gpupoold.api.records.devices import (
    ClaimSpec,
    DeviceRequest,
    MatchAttribute,
    ResourceClaim,
    ResourceClaimTemplate,
)
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.shapes import NodeSelector
from gpupoold.objects.slices import CelSelector, expressions


class _Alternative(Wire):
    name: str = ""
    device_class_name: str = ""
    selectors: tuple[CelSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    capacity: Wire | None = None


class _Request(Wire):
    name: str = ""
    exactly: _Alternative | None = None
    first_available: tuple[_Alternative, ...] = ()


class _Constraint(Wire):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""


class _Devices(Wire):
    requests: tuple[_Request, ...] | None = None
    constraints: tuple[_Constraint, ...] = ()


class _Spec(Wire):
    devices: _Devices = msgspec.field(default_factory=_Devices)


class _Result(Wire):
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class _Results(Wire):
    results: tuple[_Result, ...] = ()


class _Allocation(Wire):
    devices: _Results = msgspec.field(default_factory=_Results)
    node_selector: NodeSelector | None = None


class _Consumer(Wire):
    uid: str = ""


class _Status(Wire):
    allocation: _Allocation | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class ClaimObject(Wire):
    metadata: Meta
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


class _TemplateSpec(Wire):
    spec: _Spec


class TemplateObject(Wire):
    metadata: Meta
    spec: _TemplateSpec


def read_template(wire: TemplateObject) -> ResourceClaimTemplate:
    meta = wire.metadata
    return ResourceClaimTemplate(f"{meta.namespace}/{meta.name}", _spec(wire.spec.spec.devices))


def read_claim(wire: ClaimObject, namespace: str) -> ResourceClaim:
    meta, allocation = wire.metadata, wire.status.allocation
    name = f"{meta.namespace}/{meta.name}"
    ours = meta.namespace == namespace and meta.labels.get(names.MANAGED_BY) == names.MANAGER
    borrower = meta.name if ours else ""
    if not allocation:
        return ResourceClaim(name, _spec(wire.spec.devices), borrower=borrower)
    held = (each for each in allocation.devices.results if not each.admin_access)
    devices = tuple(f"{each.driver}/{each.pool}/{each.device}" for each in held)
    consumers = tuple(each.uid for each in wire.status.reserved_for)
    node, deleting = _only_node(allocation), meta.deletion_timestamp is not None
    return ResourceClaim(name, None, devices, node, consumers, borrower, deleting)


def _only_node(allocation: _Allocation) -> str:
    terms = allocation.node_selector.node_selector_terms if allocation.node_selector else ()
    pins = (each for term in terms[:1] for each in term.match_fields if each.operator == "In")
    return next((sys.intern(each.values[0]) for each in pins if each.values), "")


def _spec(wire: _Devices) -> ClaimSpec:
    requests, problem = [], ""
    for request in wire.requests or ():
        alternatives = (request.exactly,) if request.exactly else request.first_available
        if any(each.admin_access for each in alternatives):
            continue
        if any(each.capacity for each in alternatives):
            problem = f"request {request.name} asks for a part of a device's capacity"
        if any(each.allocation_mode not in ("ExactCount", "All") for each in alternatives):
            problem = f"request {request.name} has an allocationMode that is not known"
        if alternatives:
            requests.append(tuple(_request(request.name, each) for each in alternatives))
        else:
            problem = f"request {request.name} is of a kind that is not known"
    if not all(each.match_attribute for each in wire.constraints):
        problem = "it has a constraint other than matchAttribute"
    known = (each for each in wire.constraints if each.match_attribute)
    constraints = tuple(MatchAttribute(each.match_attribute, each.requests) for each in known)
    return ClaimSpec(tuple(requests), constraints, problem)


def _request(parent: str, wire: _Alternative) -> DeviceRequest:
    return DeviceRequest(
        f"{parent}/{wire.name}" if wire.name else parent,
        wire.device_class_name,
        None if wire.allocation_mode == "All" else max(wire.count, 1),
        expressions(wire.selectors),
        wire.tolerations,
    )
