"""Merges the pool's and the workload's templates into a pod of ours, and into its shape."""

import math
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache

import attrs

from gpupoold.api import Json
from gpupoold.api.records import NodeTerms, Requirement, Resources, RuntimeClass, Selector, Shape
from gpupoold.api.resources.pod_template import Template
from gpupoold.api.resources.pod_template.affinity import REQUIRED
from gpupoold.api.resources.pod_template.merge import merge
from gpupoold.api.resources.pod_template.resources import amount
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Workload
from gpupoold.borrower.parts import confined, no_gpu
from gpupoold.borrower.template_resources import added_resources, engine_resources, like_engine


def template_of(workload: Workload, pool: GPUPool) -> Json:
    return merged_templates(pool.spec.pod_template, workload.spec.pod_template)


def engine_template(template: Json) -> Json:
    """What it says of the engine's container."""
    container: Json = template.get("spec", {}).get("containers", [{}])[0]
    return container


@lru_cache(maxsize=1024)
def merged_templates(pool: Template | None, workload: Template | None) -> Json:
    """The result is shared: do not change it."""
    first, second = (each.data if each else {} for each in (pool, workload))
    merged = merge(first, second)
    if all(terms := [_terms(each.get("spec", {})) for each in (first, second)]):
        merged["spec"] = merged["spec"] | _both(*terms)  # a workload cannot widen the pool's
    return merged


def apply_template(pod: Json, workload: Workload, pool: GPUPool) -> Json:
    """`pod` has one container, the engine's, and is pinned to its node. It may hold no GPU."""
    if not (template := deepcopy(template_of(workload, pool))):
        return pod
    ours, theirs = pod["spec"], template.setdefault("spec", {})
    (engine,) = ours["containers"]
    has_gpu = amount("", engine["resources"]["limits"].get(pool.spec.resource, 0)) > 0
    engine = _engine(engine, theirs, has_gpu)
    pull = {key: value for key, value in engine.items() if key == "imagePullPolicy"}
    own = [  # they run the engine's image
        each | pull | {"resources": merge(each["resources"], like_engine(engine["resources"]))}
        for each in ours.get("initContainers", ())
    ]
    added = [_added(each, engine) for each in theirs.get("initContainers", ())]
    merged = merge(pod, template)
    spec = merged["spec"]
    spec["containers"] = [engine]
    if own or added:
        spec["initContainers"] = [*own, *added]
    if terms := _terms(theirs):
        spec |= _both(_terms(ours), terms)
    spec["securityContext"] = _security(ours["securityContext"], theirs)
    return merged


def shape_with_template(
    shape: Shape, workload: Workload, pool: GPUPool, runtime_classes: Mapping[str, RuntimeClass]
) -> Shape:
    """What `apply_template`, and then the API server, make of a pod of that shape."""
    if not (template := template_of(workload, pool)):
        return shape
    spec, own = template.get("spec", {}), shape.requests
    requests = Counter({name: n for name, n in own.items() if name not in ("cpu", "memory")})
    requests.update(_requests(spec, own, has_gpu=bool(own.get(pool.spec.resource))))
    selector = spec.get("nodeSelector", {})
    if runtime := runtime_classes.get(spec.get("runtimeClassName", "")):
        requests.update(runtime.overhead)
        selector = {**runtime.node_selector, **selector}
    return attrs.evolve(
        shape,
        requests=dict(+requests),
        labels={**shape.labels, **template.get("metadata", {}).get("labels", {})},
        node_selector=tuple(Requirement(k, "In", (v,)) for k, v in sorted(selector.items())),
        node_affinity=_node_terms(spec),
    )


def _engine(ours: Json, spec: Json, has_gpu: bool) -> Json:
    (theirs,) = spec.get("containers", [{}])
    # Theirs go after ours, so that they can refer to any of ours. The cache's place is not theirs.
    cached = any(mount["name"] == "cache" for mount in ours.get("volumeMounts", ()))
    variables = [e for e in theirs.get("env", ()) if not (cached and e["name"] == "HF_HOME")]
    replaced = {each["name"] for each in variables} - {"POD_IP"}
    kept = [each for each in ours.get("env", ()) if each["name"] not in replaced]
    engine = merge(ours | {"env": kept}, theirs | {"env": variables})
    engine["resources"] = engine_resources(ours["resources"], spec, has_gpu)
    engine["securityContext"] = _security(ours["securityContext"], theirs)
    for name in theirs.keys() & {"startupProbe", "readinessProbe"}:
        if name in ours:
            engine[name] = _probe(ours[name], theirs[name], keep_time=name == "startupProbe")
        else:
            del engine[name]
    return engine


def _probe(ours: Json, timings: Json, *, keep_time: bool) -> Json:
    probe = ours | timings
    if keep_time and "failureThreshold" not in timings:  # which stands for spec.startupTimeout
        allowed = ours["failureThreshold"] * ours["periodSeconds"]
        probe["failureThreshold"] = math.ceil(allowed / probe["periodSeconds"])
    if "exec" in ours:  # our script is told to give up a second before the kubelet would
        before, after = (str(max(each["timeoutSeconds"] - 1, 0.5)) for each in (ours, probe))
        command = ours["exec"]["command"]
        probe["exec"] = {"command": [after if word == before else word for word in command]}
    return probe


def _added(container: Json, engine: Json) -> Json:
    return container | {
        "env": [*container.get("env", ()), no_gpu()],  # it wins over envFrom
        "resources": added_resources(container, engine["resources"]),
        "securityContext": _security(confined(), container),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _security(ours: Json, holder: Json) -> Json:
    """Ours give way where Kubernetes would refuse them beside what the pool asks for."""
    theirs = holder.get("securityContext", {})
    if theirs.get("runAsUser") == 0:
        ours = ours | {"runAsNonRoot": False}
    added = theirs.get("capabilities", {}).get("add", ())
    if theirs.get("privileged") or {"SYS_ADMIN", "CAP_SYS_ADMIN"} & set(added):
        ours = ours | {"allowPrivilegeEscalation": True}
    return merge(ours, theirs)


def _requests(spec: Json, own: Resources, *, has_gpu: bool) -> Counter[str]:
    """The most that the containers hold at once. An init container runs beside earlier sidecars."""

    def asked(resources: Json) -> Counter[str]:
        return Counter({name: amount(name, each) for name, each in resources["requests"].items()})

    memory = {"memory": own["memory"]}
    ours = {"requests": {"cpu": f"{own.get('cpu', 0)}m", **memory}, "limits": memory}
    engine = engine_resources(ours, spec, has_gpu)
    held, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        needs = asked(added_resources(container, engine))
        if container.get("restartPolicy"):
            held += needs
        else:
            peak |= held + needs
    return peak | (held + asked(engine))


def _terms(spec: Json) -> list[Json]:
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))


def _both(first: list[Json], second: list[Json]) -> Json:
    """The affinity for nodes that meet a term of each list."""
    terms = [
        {kind: [*one.get(kind, ()), *other.get(kind, ())] for kind in one | other}
        for one in first
        for other in second
    ]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def _node_terms(spec: Json) -> NodeTerms:
    def selector(term: Json) -> Selector:
        found = *term.get("matchExpressions", ()), *term.get("matchFields", ())
        return tuple(
            Requirement(e["key"], e["operator"], tuple(e.get("values", ()))) for e in found
        )

    return tuple(map(selector, _terms(spec)))
