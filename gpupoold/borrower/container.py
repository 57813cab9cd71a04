"""The engine's container."""

import math

from gpupoold.api import Json
from gpupoold.api.records import Borrower
from gpupoold.api.start import Start
from gpupoold.borrower import scripts
from gpupoold.borrower.arguments import engine_arguments
from gpupoold.borrower.cache import cache_variables
from gpupoold.borrower.parts import confined, literal, quantity
from gpupoold.engines import Engine

_SCRATCH = 20 << 30  # compiled kernels and logs
_LARGEST_CARD = 288 << 30
_PROBE_PERIOD, _PROBE_TIMEOUT = 2, 60
_LAST_SECONDS = 2  # the kubelet allows this after a preStop hook, even past the grace period


def engine_container(start: Start, planned: Borrower, engine: Engine) -> Json:
    workload, port = start.workload, str(engine.port)
    probe = scripts.command(engine.startup_script, port, str(_PROBE_TIMEOUT - 1))
    wait = max(planned.grace - _LAST_SECONDS, 0.1)
    hook = scripts.command(engine.pre_stop_script, port, str(wait), *engine.load_gauges)
    return {
        "name": "engine",
        "image": workload.spec.image or engine.images[start.size.device.vendor],
        "args": [literal(each) for each in engine_arguments(start, planned, engine)],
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
        "securityContext": confined(),
        "volumeMounts": [],
    }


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
        variables[each.name] = {"value": literal(each.value)}
    variables |= {name: {"value": value} for name, value in cache_variables(start).items()}
    return [{"name": name, **source} for name, source in variables.items()]


def _resources(start: Start, planned: Borrower) -> Json:
    asked, vram = planned.shape.requests, start.size.device.vram or _LARGEST_CARD
    held = {"memory": quantity(asked["memory"]), planned.resource: str(planned.gpus)}
    # Weights are no larger than the cards that hold them.
    weights = 0 if start.pool.spec.cache.enabled else planned.gpus * vram
    return {
        # Short of disk, the kubelet first evicts pods that use more than they asked for. By asking
        # for none a borrower is always among them, and by its priority ahead of every tenant.
        "requests": {**held, "cpu": f"{asked.get('cpu', 0)}m", "ephemeral-storage": "0"},
        "limits": {**held, "ephemeral-storage": quantity(_SCRATCH + weights)},
    }
