"""Refuses templates that are valid one by one, and together make a pod that must not be sent."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from gpupoold.api import Json
from gpupoold.api.resources.pod_template import Template
from gpupoold.api.resources.pod_template.containers import PROBE_ACTIONS, PROBES
from gpupoold.api.resources.pod_template.merge import mount_path
from gpupoold.api.resources.pod_template.resources import amount, is_device
from gpupoold.api.resources.pool import Cache, PoolSpec
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.checks import shown
from gpupoold.api.schema.convert import Problem
from gpupoold.borrower.template import merged_templates
from gpupoold.engines.choice import engine_of
from gpupoold.policy.specs.arguments import RESERVED_ENV
from gpupoold.policy.state.sharing import uncounted

_ENGINE = "containers[engine]"
_Faults = Iterator[tuple[str, str]]  # a field below the template's spec, and a message


class _Engine(NamedTuple):
    """What the workload's other fields say of its container."""

    port: int
    reserved_env: tuple[tuple[str, str], ...]  # with the reasons
    is_harmless: Callable[[str, str], bool]  # whether one of those may have that value
    cpu: int | None
    memory: int | None
    uses_cache: bool


def template_contradictions(spec: WorkloadSpec) -> list[Problem]:
    """Those that no pool's template could mend."""
    if not spec.pod_template:
        return []
    return _problems(_against_engine(_spec_of(spec.pod_template), _engine_of(spec)))


def template_conflicts(spec: WorkloadSpec, pool: PoolSpec) -> tuple[Problem, ...]:
    """Why the workload cannot run in that pool. Items of lists are named, and not numbered."""
    if not (spec.pod_template or pool.pod_template):
        return ()
    templates = pool.pod_template, spec.pod_template
    return _conflicts(*templates, _engine_of(spec), pool.resource, pool.cache)


def _engine_of(spec: WorkloadSpec) -> _Engine:
    engine = engine_of(spec)
    reserved = tuple(engine.flags.reserved_env.items())
    is_harmless = engine.flags.is_harmless
    return _Engine(engine.port, reserved, is_harmless, spec.cpu, spec.memory, engine.has_python)


@lru_cache(maxsize=4096)  # every plan asks again
def _conflicts(
    pool: Template | None, workload: Template | None, engine: _Engine, resource: str, cache: Cache
) -> tuple[Problem, ...]:
    merged = merged_templates(pool, workload).get("spec", {})
    checks = (
        _piggybacking(_spec_of(pool), _spec_of(workload)),
        _against_cache(merged, cache, engine.uses_cache) if cache.enabled else iter(()),
        _against_engine(merged, engine),
        _incomplete(merged),
        _inconsistent(merged),
        _resources(merged, resource),
    )
    return tuple(problem for faults in checks for problem in _problems(faults))


def _spec_of(template: Template | None) -> Json:
    spec: Json = template.data.get("spec", {}) if template else {}
    return spec


def _problems(faults: _Faults) -> list[Problem]:
    return [Problem(f"spec.podTemplate.spec.{field}", message) for field, message in faults]


def _containers(spec: Json) -> Iterator[tuple[str, Json]]:
    for kind in ("containers", "initContainers"):
        yield from ((f"{kind}[{each['name']}]", each) for each in spec.get(kind, ()))


def _mounts(spec: Json) -> Iterator[tuple[str, str, str, str]]:
    """Each one's field, its container's, its volume and its path."""
    for container, each in _containers(spec):
        for mount in each.get("volumeMounts", ()):
            path = mount_path(mount)
            yield f"{container}.volumeMounts[{shown(path)[1:-1]}]", container, mount["name"], path


def _is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


def _piggybacking(pool: Json, workload: Json) -> _Faults:
    """A workload gets what only a pool may set exactly as the pool has set it."""

    def is_pool_only(volume: Json) -> bool:
        sources = volume.get("projected", {}).get("sources", ())
        return "hostPath" in volume or any("serviceAccountToken" in each for each in sources)

    volumes = {each["name"] for each in pool.get("volumes", ()) if is_pool_only(each)}
    mounts = list(_mounts(pool))
    containers = {field for field, each in _containers(pool) if "securityContext" in each}
    containers |= {container for _, container, volume, _ in mounts if volume in volumes}
    containers.discard(_ENGINE)  # which is the workload's to run
    # Whoever fills a volume of such a container may choose what it does.
    volumes |= {volume for _, container, volume, _ in mounts if container in containers}
    for field, _ in _containers(workload):
        if field in containers:
            yield field, "has privileges from the pool, so only the pool may change it"
    for name in (each["name"] for each in workload.get("volumes", ())):
        if name in volumes:
            yield f"volumes[{name}]", "is a volume that only the pool may define"
    guarded = [(where, path) for _, where, volume, path in mounts if volume in volumes]
    for field, container, volume, path in _mounts(workload):
        if volume in volumes:
            yield field, f"mounts volume {volume}, which only the pool may mount"
        elif any(container == where and _is_within(path, outer) for where, outer in guarded):
            yield field, "lies within a mount that only the pool may change"
    # A variable can choose the part of a volume that the engine gets.
    (ours,), (theirs,) = (each.get("containers", [{}]) for each in (pool, workload))
    parts = [m.get("subPathExpr", "") for m in ours.get("volumeMounts", ()) if m["name"] in volumes]
    for name in (each["name"] for each in theirs.get("env", ())):
        if any(f"$({name})" in part for part in parts):
            yield f"{_ENGINE}.env[{name}]", "chooses a mount that only the pool may change"


def _against_cache(spec: Json, cache: Cache, is_mounted: bool) -> _Faults:
    for volume in spec.get("volumes", ()):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName", "")
        if volume["name"] == "cache" and is_mounted:
            yield "volumes[cache]", "has the name of the pool's model cache; choose another"
        elif claim == cache.claim_name:
            yield f"volumes[{volume['name']}]", "has the claim of the pool's model cache"
    for field, container, volume, path in _mounts(spec) if is_mounted else ():
        if volume == "cache" or (container == _ENGINE and _is_within(path, "/cache")):
            yield field, "is the pool's model cache, which gpupoold mounts at /cache"


def _against_engine(spec: Json, engine: _Engine) -> _Faults:
    (container,) = spec.get("containers", [{}])
    reserved = RESERVED_ENV | dict(engine.reserved_env)
    for each in container.get("env", ()):
        harmless = "value" in each and engine.is_harmless(each["name"], each["value"])
        if (why := reserved.get(each["name"])) and not (harmless or _is_pod_ip(each)):
            yield f"{_ENGINE}.env[{each['name']}]", f"is not allowed: {why}"
    resources = container.get("resources", {})
    for name, asked in (("cpu", engine.cpu), ("memory", engine.memory)):
        limit = resources.get("limits", {}).get(name)
        replaced = name in resources.get("requests", {})
        if asked and not replaced and limit is not None and amount(name, limit) < asked:
            yield f"{_ENGINE}.resources.limits.{name}", f"is below the workload's spec.{name}"
    for each in spec.get("initContainers", ()):
        if any(port["containerPort"] == engine.port for port in each.get("ports", ())):
            yield f"initContainers[{each['name']}].ports", f"has the engine's, {engine.port}"
    for name in (each["name"] for each in spec.get("volumes", ())):
        if name.startswith("gpupoold-"):
            yield f"volumes[{name}]", "has a name that is kept for gpupoold's own volumes"


def _is_pod_ip(variable: Json) -> bool:
    field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
    return (variable["name"], field) == ("POD_IP", "status.podIP")


def _incomplete(spec: Json) -> _Faults:
    volumes = {each["name"] for each in spec.get("volumes", ())}
    for field, _, volume, _ in _mounts(spec):
        if volume not in volumes:
            yield field, f"mounts volume {volume}, which no template defines"
    for each in spec.get("initContainers", ()):
        field = f"initContainers[{each['name']}]"
        if "image" not in each:
            yield f"{field}.image", "is required"
        for probe in (name for name in PROBES if name in each):
            if "restartPolicy" not in each:
                yield f"{field}.{probe}", "is only for a sidecar, which has restartPolicy: Always"
            elif len(each[probe].keys() & PROBE_ACTIONS) != 1:
                yield f"{field}.{probe}", f"must have exactly one of {', '.join(PROBE_ACTIONS)}"


def _inconsistent(spec: Json) -> _Faults:
    for field, each in _containers(spec):
        names = [port["name"] for port in each.get("ports", ()) if "name" in port]
        if len(names) > len(set(names)):
            yield f"{field}.ports", "must differ in their names"
        propagations = (mount.get("mountPropagation") for mount in each.get("volumeMounts", ()))
        if "Bidirectional" in propagations and not each.get("securityContext", {}).get(
            "privileged"
        ):
            yield f"{field}.volumeMounts", "may be Bidirectional only in a privileged container"


def _resources(spec: Json, lent: str) -> _Faults:
    for field, container in _containers(spec):
        resources = container.get("resources", {})
        for name, limit in resources.get("limits", {}).items():
            asked = resources.get("requests", {}).get(name, 0)
            if name == lent or uncounted({name: 1}, lent):
                yield f"{field}.resources.limits.{name}", "could take GPUs that the pool counts"
            elif not is_device(name) and amount(name, asked) > amount(name, limit):
                yield f"{field}.resources.requests.{name}", "is above another template's limit"
