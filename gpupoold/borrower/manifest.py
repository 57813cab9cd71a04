"""Renders a planned borrower as a pod."""

import hashlib
import json
import math
import re

import attrs

from gpupoold.api import Json, names
from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import DEFAULT_CACHE_PATH, Cache
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Start
from gpupoold.borrower import scripts
from gpupoold.borrower.record import as_borrower
from gpupoold.engines import Engine
from gpupoold.engines.vllm import VLLM
from gpupoold.settings.units import format_time

_CACHE = "/cache"
# The share of the cache's disk that is kept free. A kubelet starts to evict at 15% or 10%.
_NODE_FLOOR, _CLAIM_FLOOR = 0.2, 0.02
_SCRATCH = 20 << 30  # compiled kernels and logs
_LARGEST_CARD = 288 << 30
_PROBE_PERIOD, _PROBE_TIMEOUT = 2, 60
_LAST_SECONDS = 2  # the kubelet allows this after a preStop hook, even past the grace period
_LONGEST_DEADLINE = 2**31 - 1


def borrower_manifest(start: Start, now: float) -> Json:
    planned, engine, cache = as_borrower(start, now), VLLM, start.pool.spec.cache
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [planned.node]}]}
    spec: Json = {
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pin]}
            }
        },
        "tolerations": [
            {key: value for key, value in attrs.asdict(each).items() if value}
            for each in planned.shape.tolerations
        ],
        "priorityClassName": start.priority_class.name,
        "terminationGracePeriodSeconds": planned.grace,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # the engine would take a Service's variables for settings
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": engine.user,
            "runAsGroup": 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(start, planned, engine)],
        "volumes": [],
    }
    if planned.closes_at is not None:
        left = math.ceil(planned.closes_at - now)
        spec["activeDeadlineSeconds"] = min(max(left, 1), _LONGEST_DEADLINE)
    if planned.gpus > 1:
        _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if cache.enabled:
        _add_cache(spec, cache, planned.model, engine)
    owner = {"apiVersion": names.POOL_API, "kind": "GPUPool", "name": planned.pool}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": planned.name,
            "namespace": planned.shape.namespace,
            "labels": dict(planned.shape.labels),
            "annotations": _annotations(start, planned),
            "ownerReferences": [{**owner, "uid": planned.pool_uid, "controller": True}],
        },
        "spec": spec,
    }


def cache_directory(model: str) -> str:
    """The hash tells apart models whose names differ only in punctuation."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", model).strip(".-")[-80:] or "model"
    return f"{readable}-{hashlib.sha256(model.encode()).hexdigest()[:16]}"


def _annotations(start: Start, planned: Borrower) -> dict[str, str]:
    workload, size, device = start.workload, start.size, start.size.device
    allocation = unstructure(size.allocation) if size.allocation else {"gpus": size.gpus}
    resources = workload.spec.resources
    annotations = {
        names.MODEL: planned.model,
        names.REVISION: planned.revision,
        names.NODE: planned.node,
        names.RESOURCE: planned.resource,
        names.GRACE: planned.grace,
        names.CLOSES_AT: planned.closes_at and format_time(planned.closes_at),
        "gpupoold.dev/profile": workload.profile,
        "gpupoold.dev/qos": workload.qos,
        "gpupoold.dev/allocation": json.dumps(allocation),
        "gpupoold.dev/resources": resources and json.dumps(unstructure(resources)),
        "gpupoold.dev/card": device.product,
        "gpupoold.dev/card-vram": device.vram and f"{device.vram >> 20}Mi",
        "gpupoold.dev/card-tflops": device.tflops and math.floor(device.tflops),
        "gpupoold.dev/memory-fraction": size.memory_fraction,
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    }
    return {key: str(value) for key, value in annotations.items() if value}


def _container(start: Start, planned: Borrower, engine: Engine) -> Json:
    workload, port = start.workload, str(engine.port)
    probe = scripts.command(engine.startup_script, port, str(_PROBE_TIMEOUT - 1))
    wait = max(planned.grace - _LAST_SECONDS, 0.1)
    hook = scripts.command(engine.pre_stop_script, port, str(wait))
    return {
        "name": "engine",
        "image": workload.spec.image or engine.images[start.size.device.vendor],
        "args": [_literal(each) for each in _arguments(start, planned, engine)],
        "env": _environment(start, engine),
        "ports": [{"name": "http", "containerPort": engine.port}],
        "resources": _resources(start, planned),
        "startupProbe": {
            "exec": {"command": probe},
            "periodSeconds": _PROBE_PERIOD,
            "timeoutSeconds": _PROBE_TIMEOUT,
            "failureThreshold": math.ceil(workload.startup_timeout / _PROBE_PERIOD) + 1,
        },
        "readinessProbe": {
            "httpGet": {"path": engine.health_path, "port": "http"},
            "periodSeconds": _PROBE_PERIOD,
            "timeoutSeconds": 5,
        },
        "lifecycle": {"preStop": {"exec": {"command": hook}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _confined(),
        "volumeMounts": [],
    }


def _confined(*capabilities: str) -> Json:
    kept = {"add": list(capabilities)} if capabilities else {}
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], **kept}}


def _literal(text: str) -> str:
    """Escapes `$`, or the kubelet would expand `$(HF_TOKEN)` to the token."""
    return text.replace("$", "$$")


def _arguments(start: Start, planned: Borrower, engine: Engine) -> list[str]:
    spec = start.workload.spec
    theirs = engine.flags_in(spec.args)
    ours = {
        engine.served_name_flag: planned.model,
        engine.port_flag: engine.port,
        engine.tensor_parallel_flag: engine.tensor_parallel_only(theirs) and planned.gpus,
        engine.memory_fraction_flag: start.size.memory_fraction,
        engine.shutdown_timeout_flag: not spec.image and planned.grace,  # other images may lack it
    }
    flags = [f"{flag}={value}" for flag, value in ours.items() if value and flag not in theirs]
    return [planned.model, *flags, *(spec.args or ())]


def _environment(start: Start, engine: Engine) -> list[Json]:
    variables: dict[str, Json] = {
        "POD_IP": {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # /tmp is writable in any image. An emptyDir would block a GPU driver's upgrade.
        "HOME": {"value": "/tmp"},
        "HF_HOME": {"value": "/tmp/huggingface"},
        **{name: {"value": value} for name, value in engine.env.items()},
    }
    if secret := start.pool.spec.hf_token_secret_ref:
        reference = {"name": secret.name, "key": secret.key}
        variables["HF_TOKEN"] = {"valueFrom": {"secretKeyRef": reference}}
    for each in start.workload.spec.env or ():
        variables[each.name] = {"value": _literal(each.value)}
    if start.pool.spec.cache.enabled:
        variables["HF_HOME"] = {"value": f"{_CACHE}/{cache_directory(start.workload.model)}"}
    return [{"name": name, **source} for name, source in variables.items()]


def _resources(start: Start, planned: Borrower) -> Json:
    asked, vram = planned.shape.requests, start.size.device.vram or _LARGEST_CARD
    held = {"memory": _quantity(asked["memory"]), planned.resource: str(planned.gpus)}
    # Weights are no larger than the cards that hold them.
    weights = 0 if start.pool.spec.cache.enabled else planned.gpus * vram
    return {
        # Short of disk, the kubelet first evicts pods that use more than they asked for. By asking
        # for none a borrower is always among them, and by its priority ahead of every tenant.
        "requests": {**held, "cpu": f"{asked.get('cpu', 0)}m", "ephemeral-storage": "0"},
        "limits": {**held, "ephemeral-storage": _quantity(_SCRATCH + weights)},
    }


def _quantity(size: int) -> str:
    return str(size) if size % (1 << 20) else f"{size >> 20}Mi"


def _mount(spec: Json, name: str, path: str, source: Json) -> None:
    spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def _add_cache(spec: Json, cache: Cache, model: str, engine: Engine) -> None:
    container = spec["containers"][0]
    floor = _CLAIM_FLOOR if cache.claim_name else _NODE_FLOOR
    limits = (f"{_CACHE}/{cache_directory(model)}", str(cache.capacity or 0), str(floor))
    container["command"] = scripts.command("keep_cache", *limits, *engine.command)
    if cache.claim_name:
        _mount(spec, "cache", _CACHE, {"persistentVolumeClaim": {"claimName": cache.claim_name}})
        spec["securityContext"] |= {"fsGroup": 0, "fsGroupChangePolicy": "OnRootMismatch"}
        return
    # A directory of our own within the one named, so that we never chown what was there before.
    path = f"{(cache.host_path or DEFAULT_CACHE_PATH).rstrip('/')}/model-cache"
    _mount(spec, "cache", _CACHE, {"hostPath": {"path": path, "type": "DirectoryOrCreate"}})
    spec["initContainers"] = [
        {
            "name": "own-cache",  # the kubelet creates it as root's, and fsGroup skips a hostPath
            "image": container["image"],
            "command": ["chown", f"{engine.user}:0", _CACHE],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "resources": {
                "requests": {
                    "cpu": container["resources"]["requests"]["cpu"],
                    "ephemeral-storage": "0",
                },
                "limits": {"memory": "64Mi", "ephemeral-storage": "64Mi"},
            },
            "securityContext": {"runAsNonRoot": False, "runAsUser": 0, **_confined("CHOWN")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "cache", "mountPath": _CACHE}],
        }
    ]
