"""Gives a pod the model cache."""

import hashlib
import re
from collections.abc import Sequence

from gpupoold.api import Json
from gpupoold.api.resources.pool import DEFAULT_CACHE_PATH, Cache
from gpupoold.api.start import Start
from gpupoold.borrower import scripts
from gpupoold.borrower.parts import confined, mount, no_gpu
from gpupoold.borrower.template import engine_template, template_of
from gpupoold.engines import Engine

_CACHE = "/cache"
_COMPILED = "compiled"  # the supervisor knows this directory by its name
# The share of the cache's disk that is kept free. A kubelet starts to evict at 15% or 10%.
_NODE_FLOOR, _CLAIM_FLOOR = 0.2, 0.02


def cache_directory(model: str) -> str:
    """The hash tells apart models whose names differ only in punctuation."""
    return f"{_file_name(model) or 'model'}-{hashlib.sha256(model.encode()).hexdigest()[:16]}"


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", text).strip(".-")[-80:]


def cache_variables(start: Start) -> dict[str, str]:
    directory = f"{_CACHE}/{cache_directory(start.workload.model)}"
    return {"HF_HOME": directory} if start.pool.spec.cache.enabled else {}


def compile_cache_variables(start: Start, engine: Engine) -> dict[str, str]:
    """Defaults, which the workload's own variables replace."""
    template = engine_template(template_of(start.workload, start.pool))
    theirs = {each["name"] for each in template.get("env", ())}
    theirs |= {each.name for each in start.workload.spec.env or ()}
    if not start.pool.spec.cache.enabled or theirs & {"HOME", "XDG_CACHE_HOME"}:  # these move them
        return {}
    # A shared claim serves every kind of card, and not every compiler keys its output by card.
    card = _file_name(start.size.device.product) or "any"
    root = f"{_CACHE}/{cache_directory(start.workload.model)}/{_COMPILED}/{card}"
    return {name: f"{root}/{folder}" for name, folder in engine.compile_caches.items()}


def supervised(cache: Cache, model: str, command: Sequence[str]) -> list[str]:
    floor = _CLAIM_FLOOR if cache.claim_name else _NODE_FLOOR
    limits = (f"{_CACHE}/{cache_directory(model)}", str(cache.capacity or 0), str(floor))
    return scripts.command("keep_cache", *limits, *command)


def _user(start: Start, engine: Engine) -> int:
    """Whom the engine runs as, which the pool's template may change."""
    template = template_of(start.workload, start.pool)
    pod = template.get("spec", {}).get("securityContext", {})
    container = engine_template(template).get("securityContext", {})
    return int((pod | container).get("runAsUser", engine.user))


def add_cache(spec: Json, start: Start, engine: Engine) -> None:
    container, cache = spec["containers"][0], start.pool.spec.cache
    container["command"] = supervised(cache, start.workload.model, engine.command)
    if cache.claim_name:
        mount(spec, "cache", _CACHE, {"persistentVolumeClaim": {"claimName": cache.claim_name}})
        spec["securityContext"] |= {"fsGroup": 0, "fsGroupChangePolicy": "OnRootMismatch"}
        return
    # A directory of our own within the one named, so that we never chown what was there before.
    path = f"{(cache.host_path or DEFAULT_CACHE_PATH).rstrip('/')}/model-cache"
    mount(spec, "cache", _CACHE, {"hostPath": {"path": path, "type": "DirectoryOrCreate"}})
    spec["initContainers"] = [
        {
            "name": "own-cache",  # the kubelet creates it as root's, and fsGroup skips a hostPath
            "image": container["image"],
            "command": ["chown", f"{_user(start, engine)}:0", _CACHE],
            "env": [no_gpu()],
            "resources": {
                "requests": {
                    "cpu": container["resources"]["requests"]["cpu"],
                    "ephemeral-storage": "0",
                },
                "limits": {"memory": "64Mi", "ephemeral-storage": "64Mi"},
            },
            "securityContext": {"runAsNonRoot": False, "runAsUser": 0, **confined("CHOWN")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "cache", "mountPath": _CACHE}],
        }
    ]
