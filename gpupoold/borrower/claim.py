"""The ResourceClaim through which a borrower of a DRA pool gets its devices.

It has the pod's name, and is created after the pod with that as its owner. So whenever the operator
may stop, Kubernetes removes the claim along with the pod.
"""

from gpupoold.api import Json, names
from gpupoold.api.start import Start
from gpupoold.borrower.parts import no_gpu

_NAME = "gpus"


def has_claim(start: Start) -> bool:
    return bool(start.pool.spec.device_class_name and start.size.gpus)


def refer_to_claim(pod: Json, start: Start) -> None:
    """Replaces the request for the resource that stands for the pool's class."""
    engine = pod["spec"]["containers"][0]
    for amounts in engine["resources"].values():
        del amounts[start.pool.spec.resource]
    engine["resources"]["claims"] = [{"name": _NAME}]
    engine["env"].append(no_gpu())  # or NVIDIA's runtime could add every other card
    pod["metadata"]["annotations"][names.DEVICES] = str(start.size.gpus)
    pod["spec"]["resourceClaims"] = [{"name": _NAME, "resourceClaimName": start.name}]


def claim_manifest(start: Start, pod_uid: str) -> Json:
    devices = {
        "deviceClassName": start.pool.spec.device_class_name,
        "count": start.size.gpus,
        "selectors": [{"cel": {"expression": start.size.device.selector}}],
    }
    owner = {"apiVersion": "v1", "kind": "Pod", "name": start.name, "uid": pod_uid}
    return {
        "apiVersion": names.DRA_API,
        "kind": "ResourceClaim",
        "metadata": {
            "name": start.name,
            "namespace": start.pool.namespace,
            "labels": {names.MANAGED_BY: names.MANAGER, names.POOL_LABEL: start.pool.name},
            "ownerReferences": [{**owner, "controller": True}],
        },
        "spec": {"devices": {"requests": [{"name": _NAME, "exactly": devices}]}},
    }
