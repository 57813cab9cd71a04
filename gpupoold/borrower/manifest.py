"""Turns the decision to start a replica into a pod."""

import hashlib
import json
import math
import re
from datetime import UTC, datetime
from typing import Any

import attrs

from gpupoold.api import names
from gpupoold.api.resources.pool import DEFAULT_CACHE_PATH, Cache
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Start
from gpupoold.borrower import scripts
from gpupoold.engines.vllm import VLLM

Json = dict[str, Any]

_USER = 2000  # vLLM's own, in group 0
_CACHE = "/cache"
# The kubelet starts to evict at 15% (images) or 10% free. A claim is not the node's disk.
_NODE_FLOOR, _CLAIM_FLOOR = 0.2, 0.02
_SCRATCH = 20 << 30  # compiled kernels and logs
_LARGEST_CARD = 288 << 30
_PROBE_PERIOD, _PROBE_TIMEOUT = 2, 60
_LAST_SECONDS = 2  # the kubelet allows this after a preStop hook, even past the grace period
_LONGEST_DEADLINE = 2**31 - 1


def borrower_manifest(start: Start, now: float) -> Json:
    pool, shape = start.pool, start.size.shape
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [start.node]}]}
    engine = _engine(start)
    spec: Json = {
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pin]}
            }
        },
        "tolerations": [
            {key: value for key, value in attrs.asdict(each).items() if value}
            for each in shape.tolerations
        ],
        "priorityClassName": start.workload.qos.priority_class,
        "terminationGracePeriodSeconds": _grace(start),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [engine],
        "volumes": [],
    }
    if start.closes_at is not None:
        left = math.ceil(start.closes_at - now)
        spec["activeDeadlineSeconds"] = min(max(left, 1), _LONGEST_DEADLINE)
    if start.size.gpus > 1:
        _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if pool.spec.cache.enabled:
        _add_cache(spec, pool.spec.cache, start.workload.model)
    owner = {"apiVersion": names.POOL_API, "kind": "GPUPool", "name": pool.name, "uid": pool.uid}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": start.name,
            "namespace": shape.namespace,
            "labels": dict(shape.labels),
            "annotations": _annotations(start),
            "ownerReferences": [{**owner, "controller": True}],
        },
        "spec": spec,
    }


def cache_directory(model: str) -> str:
    """Readable, and distinct even for names that differ only in what a file name cannot hold."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", model).strip(".-")[-80:] or "model"
    return f"{readable}-{hashlib.sha256(model.encode()).hexdigest()[:16]}"


def _grace(start: Start) -> int:
    return math.ceil(start.pool.spec.preemption.grace_period)


def _annotations(start: Start) -> dict[str, str]:
    workload, size, device = start.workload, start.size, start.size.device
    closes = None if start.closes_at is None else datetime.fromtimestamp(start.closes_at, UTC)
    allocation = unstructure(size.allocation) if size.allocation else {"gpus": size.gpus}
    resources = workload.spec.resources
    annotations = {
        names.MODEL: workload.model,
        names.REVISION: workload.revision,
        names.NODE: start.node,
        names.RESOURCE: start.pool.spec.resource_name,
        names.GRACE: str(_grace(start)),
        names.CLOSES_AT: closes and closes.isoformat().replace("+00:00", "Z"),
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


def _engine(start: Start) -> Json:
    workload, port = start.workload, str(VLLM.port)
    wait = max(_grace(start) - _LAST_SECONDS, 0.1)
    return {
        "name": "engine",
        "image": workload.spec.image or VLLM.images[start.size.device.vendor],
        "args": [_literal(each) for each in _arguments(start)],
        "env": _environment(start),
        "ports": [{"name": "http", "containerPort": VLLM.port}],
        "resources": _resources(start),
        "startupProbe": {
            "exec": {"command": scripts.command("first_token", port, str(_PROBE_TIMEOUT - 1))},
            "periodSeconds": _PROBE_PERIOD,
            "timeoutSeconds": _PROBE_TIMEOUT,
            "failureThreshold": math.ceil(workload.startup_timeout / _PROBE_PERIOD) + 1,
        },
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": "http"},
            "periodSeconds": _PROBE_PERIOD,
            "timeoutSeconds": 5,
        },
        "lifecycle": {
            "preStop": {"exec": {"command": scripts.command("await_idle", port, str(wait))}}
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _confined(),
        "volumeMounts": [],
    }


def _confined(*capabilities: str) -> Json:
    kept = {"add": list(capabilities)} if capabilities else {}
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], **kept}}


def _literal(text: str) -> str:
    """The kubelet would put the value of HF_TOKEN in place of `$(HF_TOKEN)`, and `$` for `$$`."""
    return text.replace("$", "$$")


def _arguments(start: Start) -> list[str]:
    spec, size = start.workload.spec, start.size
    theirs = VLLM.flags_in(spec.args)
    ours = {
        "--served-model-name": start.workload.model,
        "--port": VLLM.port,
        VLLM.tensor_parallel_flag: VLLM.tensor_parallel_only(theirs) and size.gpus,
        "--gpu-memory-utilization": size.memory_fraction,
        # Without it SIGTERM silences the streams in flight. Another image may not know the flag.
        "--shutdown-timeout": None if spec.image else _grace(start),
    }
    flags = [f"{flag}={value}" for flag, value in ours.items() if value and flag not in theirs]
    return [start.workload.model, *flags, *(spec.args or ())]


def _environment(start: Start) -> list[Json]:
    variables: dict[str, Json] = {
        "POD_IP": {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # Writable in any image, and no emptyDir, which would block a GPU driver's upgrade.
        "HOME": {"value": "/tmp"},
        "HF_HOME": {"value": "/tmp/huggingface"},
        "USER": {"value": "vllm"},  # PyTorch fails on a user without a name
        "VLLM_NO_USAGE_STATS": {"value": "1"},
    }
    if secret := start.pool.spec.hf_token_secret_ref:
        reference = {"name": secret.name, "key": secret.key}
        variables["HF_TOKEN"] = {"valueFrom": {"secretKeyRef": reference}}
    for each in start.workload.spec.env or ():
        variables[each.name] = {"value": _literal(each.value)}
    if start.pool.spec.cache.enabled:
        variables["HF_HOME"] = {"value": f"{_CACHE}/{cache_directory(start.workload.model)}"}
    return [{"name": name, **source} for name, source in variables.items()]


def _resources(start: Start) -> Json:
    size, resource = start.size, start.pool.spec.resource_name
    asked = size.shape.requests
    held = {"memory": _quantity(asked["memory"]), resource: str(size.gpus)}
    # Weights are no larger than the cards that hold them.
    weights = (
        0 if start.pool.spec.cache.enabled else size.gpus * (size.device.vram or _LARGEST_CARD)
    )
    return {
        # Short of disk, the kubelet first evicts pods that use more than they asked for. By asking
        # for none a borrower is always among them, and by its priority ahead of every tenant.
        "requests": {**held, "cpu": f"{asked['cpu']}m", "ephemeral-storage": "0"},
        "limits": {**held, "ephemeral-storage": _quantity(_SCRATCH + weights)},
    }


def _quantity(size: int) -> str:
    return str(size) if size % (1 << 20) else f"{size >> 20}Mi"


def _mount(spec: Json, name: str, path: str, source: Json) -> None:
    spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def _add_cache(spec: Json, cache: Cache, model: str) -> None:
    engine = spec["containers"][0]
    floor = _CLAIM_FLOOR if cache.claim_name else _NODE_FLOOR
    limits = (f"{_CACHE}/{cache_directory(model)}", str(cache.capacity or 0), str(floor))
    engine["command"] = scripts.command("keep_cache", *limits, "vllm", "serve")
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
            "image": engine["image"],
            "command": ["chown", f"{_USER}:0", _CACHE],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "resources": {
                "requests": {"cpu": "1m", "ephemeral-storage": "0"},
                "limits": {"memory": "64Mi", "ephemeral-storage": "64Mi"},
            },
            "securityContext": {"runAsNonRoot": False, "runAsUser": 0, **_confined("CHOWN")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "cache", "mountPath": _CACHE}],
        }
    ]
