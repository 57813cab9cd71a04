"""Renders a planned borrower as a pod."""

import math

import attrs

from gpupoold.api import Json, names
from gpupoold.api.start import Fetch, Start
from gpupoold.borrower.annotations import borrower_annotations
from gpupoold.borrower.cache import add_cache
from gpupoold.borrower.claim import has_claim, refer_to_claim
from gpupoold.borrower.container import engine_container
from gpupoold.borrower.custom import without_cache
from gpupoold.borrower.network import add_network_settings
from gpupoold.borrower.parts import mount
from gpupoold.borrower.prefetch import make_prefetch, only_pull
from gpupoold.borrower.record import as_borrower, own_shape
from gpupoold.borrower.template import apply_template
from gpupoold.engines.choice import engine_of

_LONGEST_DEADLINE = 2**31 - 1


def borrower_manifest(start: Start, now: float) -> Json:
    planned, engine = as_borrower(start, now), engine_of(start.workload.spec)
    start = start if engine.has_python else without_cache(start)
    planned = attrs.evolve(planned, shape=own_shape(start.workload, start.pool, planned.gpus))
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
        "containers": [engine_container(start, planned, engine)],
        "volumes": [],
    }
    if planned.closes_at is not None:
        left = math.ceil(planned.closes_at - now)
        spec["activeDeadlineSeconds"] = min(max(left, 1), _LONGEST_DEADLINE)
    if planned.gpus > 1:
        mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if start.pool.spec.cache.enabled:
        add_cache(spec, start, engine)
    owner = {"apiVersion": names.POOL_API, "kind": "GPUPool", "name": planned.pool}
    pod: Json = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": planned.name,
            "namespace": planned.shape.namespace,
            "labels": dict(planned.shape.labels),
            "annotations": borrower_annotations(start, planned),
            "ownerReferences": [{**owner, "uid": planned.pool_uid, "controller": True}],
        },
        "spec": spec,
    }
    if start.fetch:
        make_prefetch(pod, start)
    pod = apply_template(pod, start.workload, start.pool)
    add_network_settings(pod["spec"], start.settings)  # it keeps whatever a template has set
    if has_claim(start):
        refer_to_claim(pod, start)
    if start.fetch is Fetch.IMAGE:
        only_pull(pod)
    return pod
