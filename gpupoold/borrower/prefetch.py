"""A borrower that only pulls a workload's image and fetches its weights, and then ends.

It is made from the replica that it prepares for, so it has whatever that needs to reach a registry
or a hub. It has no GPU, no model annotation and an empty workload label, so nothing takes it for a
replica. An operator that knows nothing of it drains it.
"""

from collections.abc import Mapping

import attrs

from gpupoold.api import Json, names
from gpupoold.api.records import Borrower, EngineTraits, RuntimeClass
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Fetch, Size, Start, Workload
from gpupoold.borrower import scripts
from gpupoold.borrower.cache import supervised
from gpupoold.borrower.parts import literal, no_gpu, quantity
from gpupoold.borrower.template import shape_with_template
from gpupoold.borrower.warmth import download_of
from gpupoold.engines.choice import engine_of

_CPU, _MEMORY = 1000, 4 << 30
_SCRATCH = 1 << 30
_OF_A_SERVER = "args", "ports", "lifecycle", "startupProbe", "readinessProbe", "livenessProbe"
_LABEL = {names.WORKLOAD_LABEL: ""}  # earlier releases own no pod without it
_STILL_TRUE = names.NODE, names.RESOURCE, names.CLOSES_AT, names.WARMS


def prefetch_size(
    replica: Size, workload: Workload, pool: GPUPool, runtime_classes: Mapping[str, RuntimeClass]
) -> Size:
    """It counts a template's init containers, even for a pod that only pulls and so has none."""
    requests = {"pods": 1, "cpu": _CPU, "memory": _MEMORY}
    own = attrs.evolve(replica.shape, requests=requests, labels={**replica.shape.labels, **_LABEL})
    shape = shape_with_template(own, workload, pool, runtime_classes)
    return attrs.evolve(replica, gpus=0, shape=shape, share=None, compute_limit=None)


def as_prefetch(replica: Borrower, fetch: Fetch) -> Borrower:
    return attrs.evolve(
        replica,
        workload="",
        model="",
        served_names={},
        traits=EngineTraits(),
        movable=False,
        revision="",
        prefetches=replica.workload,
        warms=replica.warms if fetch is Fetch.WEIGHTS else replica.warms[:1],
        # A kubelet ends no pod while it pulls an image, and a tenant must not wait for that.
        grace=0,
        asked_grace=0,
    )


def make_prefetch(pod: Json, start: Start) -> None:
    """Call this before any template is applied, which then adds no device and no probe."""
    spec, annotations = pod["spec"], pod["metadata"]["annotations"]
    pod["metadata"]["labels"] |= _LABEL
    for key in [key for key in annotations if key.startswith("gpupoold.dev/")]:
        if key not in _STILL_TRUE:
            del annotations[key]
    annotations[names.PREFETCH] = start.workload.name
    spec["restartPolicy"] = "Never"
    spec["readinessGates"] = [{"conditionType": names.PREFETCH}]  # so no Service sends it requests
    engine = spec["containers"][0]
    for field in _OF_A_SERVER:
        engine.pop(field, None)
    if start.fetch is Fetch.WEIGHTS and (download := download_of(start.workload)):
        fetch = scripts.command("fetch_weights", *map(literal, download))
        engine["command"] = supervised(start.pool.spec.cache, start.workload.model, fetch)
    else:
        engine["command"] = ["true"]  # an image that lacks it has been pulled all the same
    # The supervisor drops the compile caches of a program that was given them and fails.
    unwanted = no_gpu()["name"], *engine_of(start.workload.spec).compile_caches
    others = [each for each in engine["env"] if each["name"] not in unwanted]
    engine["env"] = [*others, no_gpu()]
    held = {"cpu": f"{_CPU}m", "memory": quantity(_MEMORY)}
    engine["resources"] = {
        "requests": {**held, "ephemeral-storage": "0"},  # as for a replica: it is evicted first
        "limits": {**held, "ephemeral-storage": quantity(_SCRATCH)},
    }


def only_pull(pod: Json) -> None:
    """A template's init container could copy a whole model to the node, for nothing."""
    spec = pod["spec"]
    spec.pop("initContainers", None)
    del spec["volumes"], spec["containers"][0]["volumeMounts"]
