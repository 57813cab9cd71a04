"""Turns pods into tenant and borrower records."""

import sys
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import TypeVar

import attrs
import msgspec
import structlog

from gpupoold.api import Json, names
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.records import Borrower, Refused, Shape, Tenant, Waiting
from gpupoold.kube.wire import Condition, Meta, Owner, Wire
from gpupoold.objects.bounds import MAX_CLAIMS, within_bounds
from gpupoold.objects.engines import read_traits
from gpupoold.objects.origins import read_origin
from gpupoold.objects.schedulers.integrations import read_annotations
from gpupoold.objects.schedulers.tensorfusion import is_over_quota
from gpupoold.objects.served_names import read_model, read_served_names
from gpupoold.objects.shapes import (
    Container,
    ContainerResourceStatus,
    PodSpec,
    apply_resize,
    read_claims,
    read_shape,
)
from gpupoold.objects.shares import read_share
from gpupoold.settings.address import Address

log = structlog.get_logger(__name__)

_PRIORITY_CLASSES = {each.name for each in PRIORITY_CLASSES}
_STILL_STARTING = ("", "ContainerCreating", "PodInitializing")
_FATAL_REASONS = ("CrashLoopBackOff", "InvalidImageName", "ErrImageNeverPull")
# The kubelet asks its device manager first, then the topology manager, then counts resources.
_NO_ROOM = ("UnexpectedAdmissionError", "TopologyAffinityError", "OutOf")
_MAX_ERROR = 300


class _StateDetail(Wire):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class _State(Wire):
    waiting: _StateDetail | None = None
    terminated: _StateDetail | None = None


class _ContainerStatus(Wire):
    name: str = ""
    ready: bool = False
    state: _State | None = None
    last_state: _State | None = None
    restart_count: int = 0


class _ClaimStatus(Wire):
    name: str = ""
    resource_claim_name: str = ""


class _Status(Wire):
    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    pod_ip: str = msgspec.field(default="", name="podIP")
    resource_claim_statuses: tuple[_ClaimStatus, ...] = ()
    extended_resource_claim_status: _ClaimStatus | None = None
    # Left undecoded for running tenants, which are nearly all pods.
    conditions: msgspec.Raw = msgspec.Raw(b"[]")
    container_statuses: msgspec.Raw = msgspec.Raw(b"[]")
    init_container_statuses: msgspec.Raw = msgspec.Raw(b"[]")


class Pod(Wire):
    metadata: Meta
    spec: PodSpec
    status: _Status = msgspec.field(default_factory=_Status)


_Named = TypeVar("_Named", Container, _ContainerStatus)
_conditions = msgspec.json.Decoder(list[Condition] | None)
_containers = msgspec.json.Decoder(list[_ContainerStatus] | None)
_resource_statuses = msgspec.json.Decoder(list[ContainerResourceStatus] | None)


def read_pod(pod: Pod, namespace: str) -> Borrower | Tenant | Refused | None:
    return read_borrower(pod, namespace) or _read_tenant(pod)


def read_admitted(pod: Json, namespace: str) -> Borrower | None:
    """From the reply to a create. Some of a `Pod`'s fields can be read only from bytes."""
    return read_borrower(msgspec.json.decode(msgspec.json.encode(pod), type=Pod), namespace)


def read_borrower(pod: Pod, namespace: str) -> Borrower | None:
    meta, status = pod.metadata, pod.status
    if not (pool := _owning_pool(pod, namespace)):
        return None
    conditions = {each.type: each for each in _conditions.decode(status.conditions) or ()}
    ready, initialized, scheduled, target = (
        conditions.get(kind, Condition())
        for kind in ("Ready", "Initialized", "PodScheduled", "DisruptionTarget")
    )
    unschedulable = not pod.spec.node_name and scheduled.reason == "Unschedulable"
    engine = _engine(_containers.decode(status.container_statuses) or ()) or _ContainerStatus()
    failed, error = _failure(status, engine, initialized.status == "True")
    # The pod's own condition also waits for sidecars. A lost node unsets it with no such reason.
    serves = ready.status == "True" or (engine.ready and ready.reason == "ContainersNotReady")
    container = _engine(pod.spec.containers)
    ports = [p.container_port for p in container.ports if p.name == "http"] if container else []
    grace, asked = pod.spec.termination_grace_period_seconds, meta.annotations.get(names.GRACE, "")
    workload = meta.labels[names.WORKLOAD_LABEL] if _is_labelled(meta) else ""
    resource = meta.annotations.get(names.RESOURCE, names.NVIDIA_GPU)
    claim = _own_claim(pod.spec)
    return Borrower(
        name=meta.name,
        uid=meta.uid,
        pool=pool.name,
        pool_uid=pool.uid,
        workload=workload,
        model=read_model(meta.annotations),
        served_names=read_served_names(meta.annotations),
        revision=meta.annotations.get(names.REVISION, ""),
        priority=pod.spec.priority,
        node=pod.spec.node_name or meta.annotations.get(names.NODE, ""),
        resource=resource,
        shape=_borrowers_shape(pod, resource, claim),
        created=meta.created,
        grace=max(grace, meta.deletion_grace_period_seconds),
        asked_grace=int(asked) if asked.isdecimal() and len(asked) < 19 else grace,
        closes_at=_unix_time(meta.annotations.get(names.CLOSES_AT, "")),
        movable=names.MOVABLE in meta.annotations,
        warms=tuple(meta.annotations.get(names.WARMS, "")[:64].split()),
        prefetches="" if workload else meta.annotations.get(names.PREFETCH, "")[:253],
        bound=bool(pod.spec.node_name),
        address=str(Address(status.pod_ip, ports[0])) if status.pod_ip and ports else "",
        ready=serves and not failed,
        ready_since=_unix_time(ready.last_transition_time or "")
        if ready.status == "True"
        else None,
        failed=failed,
        succeeded=status.phase == "Succeeded",
        error=(scheduled.message if unschedulable else error)[:_MAX_ERROR],
        unschedulable=unschedulable,
        traits=read_traits(meta.annotations),
        scheduler=sys.intern(pod.spec.scheduler_name),
        gates=", ".join(each.name for each in pod.spec.scheduling_gates)[:_MAX_ERROR],
        preempted=(target.status, target.reason) == ("True", "PreemptionByScheduler"),
        deleting=meta.deletion_timestamp is not None,
        share=read_share(claim, meta.annotations) if claim not in ("", meta.name) else None,
    )


def _own_claim(spec: PodSpec) -> str:
    ours = (each for each in spec.resource_claims if each.name == names.GPU_CLAIM)
    return next((each.resource_claim_name for each in ours), "")


def _borrowers_shape(pod: Pod, resource: str, claim: str) -> Shape:
    """The devices of its own claim count as a request."""
    meta = pod.metadata
    shape = read_shape(pod.spec, meta.namespace, meta.labels)
    count = meta.annotations.get(names.DEVICES, "")[:9]
    if not (claim and count.isdecimal()):
        return shape
    return attrs.evolve(shape, requests={**shape.requests, resource: int(count)}, claims=())


def _owning_pool(pod: Pod, namespace: str) -> Owner | None:
    """A pod with no owning pool is a tenant, which gpupoold must never touch."""
    meta = pod.metadata
    # Its labels can be overwritten, and its PriorityClass cannot be changed.
    ours = meta.namespace == namespace and (
        _is_labelled(meta) or pod.spec.priority_class_name in _PRIORITY_CLASSES
    )
    owner = meta.controller if ours else None
    is_pool = owner and (owner.api_version, owner.kind) == (names.POOL_API, "GPUPool")
    return owner if is_pool else None


def _is_labelled(meta: Meta) -> bool:
    return (
        meta.labels.get(names.MANAGED_BY) == names.MANAGER
        and names.POOL_LABEL in meta.labels
        and names.WORKLOAD_LABEL in meta.labels
    )


def _unix_time(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return None


def _engine(containers: Sequence[_Named]) -> _Named | None:
    """A webhook may have put its own container first."""
    named = (each for each in containers if each.name == names.ENGINE_CONTAINER)
    return next(named, containers[0] if containers else None)


def _failure(status: _Status, engine: _ContainerStatus, initialized: bool) -> tuple[bool, str]:
    """Other containers count only while they keep the engine from starting."""
    failed = status.phase in ("Failed", "Succeeded")
    error = ": ".join(filter(None, (status.reason, status.message)))
    started = initialized or engine.restart_count or (engine.state and not engine.state.waiting)
    before = () if started else _containers.decode(status.init_container_statuses) or ()
    for container in (*before, engine):
        state, last = container.state or _State(), container.last_state or _State()
        ended, waiting = state.terminated or last.terminated, state.waiting
        is_done = container.ready or (state.terminated and not state.terminated.exit_code)
        if container is not engine and is_done:
            continue
        whose = "" if container is engine else f"init container {container.name}: "
        fatal = waiting is not None and waiting.reason in _FATAL_REASONS
        failed |= fatal or container.restart_count >= 2
        if ended and ended.exit_code:
            last_line = ended.message.strip().rpartition("\n")[2]
            error = error or f"{whose}exit code {ended.exit_code}: {last_line or ended.reason}"
        elif waiting and waiting.reason not in _STILL_STARTING:
            error = error or f"{whose}{waiting.reason}: {waiting.message}"
    return failed, error


def _read_tenant(pod: Pod) -> Tenant | Refused | None:
    meta, spec = pod.metadata, pod.spec
    if pod.status.phase == "Failed" and pod.status.reason.startswith(_NO_ROOM):
        return Refused(meta.uid, f"{meta.namespace}/{meta.name}")
    terminating = meta.deletion_timestamp is not None
    if pod.status.phase in ("Failed", "Succeeded") or (terminating and not spec.node_name):
        return None
    resize = _count_resize(pod) if b'"PodResize' in bytes(pod.status.conditions) else ""
    shape, cut = within_bounds(read_shape(spec, sys.intern(meta.namespace), meta.labels))
    annotations, malformed = read_annotations(meta, bound=bool(spec.node_name))
    claims = () if spec.node_name else read_claims(spec, meta.namespace, meta.name)
    if len(claims) > MAX_CLAIMS:
        claims, cut = (), [*cut, "spec.volumes"]
    ignored = [f"{field} is too long" for field in cut]
    for cause in ignored:
        _warn_once("skipping a field", f"{meta.namespace}/{meta.name}", cause=cause)
    for key, cause in malformed.items():
        name = f"{meta.namespace}/{meta.name}"
        _warn_once("skipping a malformed annotation", name, annotation=key, cause=cause)
        ignored.append(f"annotation {key}: {cause}")
    return Tenant(
        meta.uid,
        meta.name,
        shape,
        sys.intern(spec.node_name),
        terminating,
        None if spec.node_name else _waiting(pod),
        annotations,
        _device_claims(pod),
        spec.priority,
        _gang(spec),
        resize == "Deferred",
        "; ".join(ignored),
        claims,
        bool(spec.node_name) and pod.status.phase == "Pending" and len(pod.status.conditions) <= 2,
        spec.priority_class_name in _PRIORITY_CLASSES,
    )


def _device_claims(pod: Pod) -> tuple[str, ...]:
    claims, extended = pod.spec.resource_claims, pod.status.extended_resource_claim_status
    if not (claims or extended):
        return ()
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    found = [each.resource_claim_name or made.get(each.name, "") for each in claims[:MAX_CLAIMS]]
    found += [extended.resource_claim_name] if extended else []
    return tuple(name and f"{pod.metadata.namespace}/{name}" for name in found)


@lru_cache(maxsize=1 << 15)
def _warn_once(event: str, pod: str, **facts: str) -> None:
    log.warning(event, pod=pod, **facts)


def _count_resize(pod: Pod) -> str:
    """Applies a resize to the pod's spec. Returns the kubelet's reason, if it is pending."""
    conditions = _conditions.decode(pod.status.conditions) or ()
    reason = next((each.reason for each in conditions if each.type == "PodResizePending"), "")
    for raw in (pod.status.container_statuses, pod.status.init_container_statuses):
        apply_resize(
            pod.spec, _resource_statuses.decode(raw) or (), infeasible=reason == "Infeasible"
        )
    return reason


def _gang(spec: PodSpec) -> str:
    if ref := spec.workload_ref:
        return f"{ref.name}/{ref.pod_group}/{ref.pod_group_replica_key}"
    return spec.scheduling_group.pod_group_name if spec.scheduling_group else ""


def _waiting(pod: Pod) -> Waiting:
    conditions = _conditions.decode(pod.status.conditions) or ()
    refusals = (c for c in conditions if (c.type, c.status) == ("PodScheduled", "False"))
    refusal = next(refusals, Condition())
    owner = pod.metadata.controller
    return Waiting(
        scheduler=pod.spec.scheduler_name,
        preempts=pod.spec.preemption_policy != "Never",
        gated=bool(pod.spec.scheduling_gates),
        verdict=refusal.reason[:_MAX_ERROR],
        nominated=pod.status.nominated_node_name,
        owner=owner.uid if owner else "",
        over_quota=is_over_quota(pod.spec.scheduler_name, refusal.message),
        origin=read_origin(pod.metadata, pod.metadata.created),
    )
