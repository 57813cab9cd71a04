"""The engine's container."""

import math

from gpupoold.api import Json
from gpupoold.api.records import Borrower
from gpupoold.api.start import Start
from gpupoold.borrower import scripts
from gpupoold.borrower.arguments import engine_arguments
from gpupoold.borrower.cache import cache_variables, compile_cache_variables
from gpupoold.borrower.custom import custom_command, custom_lifecycle, custom_variables
from gpupoold.borrower.parts import confined, literal, quantity
from gpupoold.borrower.sharing import limit_variables
from gpupoold.engines import Engine

_SCRATCH = 20 << 30  # compiled kernels and logs
_LARGEST_CARD = 288 << 30
_PROBE_PERIOD, _PROBE_TIMEOUT = 2, 60
_LAST_SECONDS = 2  # the kubelet allows this after a preStop hook, even past the grace period


def engine_container(start: Start, planned: Borrower, engine: Engine) -> Json:
    workload = start.workload
    return {
        "name": "engine",
        "image": workload.spec.image or engine.images[start.size.device.vendor],
        **_command(start, planned, engine),
        "env": _environment(start, planned, engine),
        "ports": [{"name": "http", "containerPort": engine.port}],
        "resources": _resources(start, planned),
        "startupProbe": {
            **_startup_check(engine),
            "periodSeconds": _PROBE_PERIOD,
            "failureThreshold": math.ceil(workload.startup_timeout / _PROBE_PERIOD) + 1,
        },
        "readinessProbe": {**_health_check(engine), "periodSeconds": _PROBE_PERIOD},
        "lifecycle": _lifecycle(start, planned, engine),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": confined(),
        "volumeMounts": [],
    }


def _startup_check(engine: Engine) -> Json:
    if not engine.has_python:
        return _health_check(engine)
    probe = scripts.command(engine.startup_script, str(engine.port), str(_PROBE_TIMEOUT - 1))
    return {"exec": {"command": probe}, "timeoutSeconds": _PROBE_TIMEOUT}


def _health_check(engine: Engine) -> Json:
    return {"httpGet": {"path": engine.health_path, "port": "http"}, "timeoutSeconds": 5}


def _lifecycle(start: Start, planned: Borrower, engine: Engine) -> Json:
    wait = max(planned.grace - _LAST_SECONDS, 0.1)
    if not engine.has_python:
        return custom_lifecycle(start, wait)
    hook = scripts.command(engine.pre_stop_script, str(engine.port), str(wait), *engine.load_gauges)
    return {"preStop": {"exec": {"command": hook}}}


def _command(start: Start, planned: Borrower, engine: Engine) -> Json:
    if start.workload.spec.engine == "custom":
        return custom_command(start, engine)
    args = [literal(each) for each in engine_arguments(start, planned, engine)]
    return {"args": args} if engine.is_entry_point else {"command": [*engine.command], "args": args}


def _environment(start: Start, planned: Borrower, engine: Engine) -> list[Json]:
    variables: dict[str, Json] = {
        "POD_IP": {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # /tmp is writable in any image. An emptyDir would block a GPU driver's upgrade.
        "HOME": {"value": "/tmp"},
        "HF_HOME": {"value": "/tmp/huggingface"},
        **{name: {"value": value} for name, value in engine.env.items()},
        **{name: {"value": path} for name, path in compile_cache_variables(start, engine).items()},
        **{name: {"value": value} for name, value in limit_variables(start).items()},
    }
    if start.workload.spec.engine == "custom":
        variables |= custom_variables(start, planned, engine)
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
