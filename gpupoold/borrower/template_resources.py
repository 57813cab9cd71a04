"""The requests and limits of a pod's containers, once a template has had its say."""

from gpupoold.api import Json
from gpupoold.api.resources.pod_template.resources import DISK, amount, is_device
from gpupoold.borrower.parts import quantity

# Every container has limits on what could fill a node, or get a tenant evicted from it.
_SIDECAR_MEMORY = "256Mi"
_ADDED_DISK = "1Gi"


def engine_resources(ours: Json, spec: Json, has_gpu: bool) -> Json:
    """`spec` is the template's. A pod that holds no GPU takes only its limit on CPU."""
    (container,) = spec.get("containers", [{}])
    asked, limits = _halves(container)
    if not has_gpu:
        asked, limits = {}, {"cpu": limits["cpu"]} if "cpu" in limits else {}
    if "cpu" in limits:
        asked.setdefault("cpu", _least("cpu", ours["requests"]["cpu"], limits["cpu"]))
    if memory := limits.get("memory", asked.get("memory")):
        asked.setdefault("memory", memory)
        limits["memory"] = memory
    # The kubelet counts emptyDirs towards the sum of the containers' limits.
    on_disk = (each.get("emptyDir", {}) for each in spec.get("volumes", ()))
    scratch = sum(
        amount(DISK, each.get("sizeLimit", 0)) for each in on_disk if not each.get("medium")
    )
    if scratch and DISK in ours["limits"]:
        limits.setdefault(DISK, quantity(amount(DISK, ours["limits"][DISK]) + scratch))
    return {"requests": ours["requests"] | asked, "limits": ours["limits"] | limits}


def like_engine(engine: Json) -> Json:
    """The engine's CPU and memory. They cost an init container nothing, since the two never run
    together, and they pass any LimitRange that the engine passes."""
    return {
        kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
        for kind, amounts in engine.items()
    }


def added_resources(container: Json, engine: Json) -> Json:
    asked, limits = _halves(container)
    sidecar = {"requests": {"memory": _SIDECAR_MEMORY}, "limits": {"memory": _SIDECAR_MEMORY}}
    usual = sidecar if container.get("restartPolicy") else like_engine(engine)
    asked = limits | asked  # as the API server would fill them in
    for name, limit in usual["limits"].items():
        limits.setdefault(name, _most(name, limit, asked.get(name, 0)))
    # For the same reason as the engine, it asks for no disk.
    return {
        "requests": usual["requests"] | asked | {DISK: "0"},
        "limits": {DISK: _ADDED_DISK} | limits,
    }


def _halves(container: Json) -> tuple[Json, Json]:
    """Its requests and its limits. A device's request follows the last limit that was set."""
    resources = container.get("resources", {})
    asked, limits = (
        {name: str(each) for name, each in resources.get(kind, {}).items()}
        for kind in ("requests", "limits")
    )
    return asked | {name: each for name, each in limits.items() if is_device(name)}, limits


def _least(resource: str, *quantities: object) -> object:
    return min(quantities, key=lambda each: amount(resource, each))


def _most(resource: str, *quantities: object) -> object:
    return max(quantities, key=lambda each: amount(resource, each))
