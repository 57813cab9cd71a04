"""The ResourceClaim through which a borrower of a DRA pool gets its devices.

It is created after the pod, with that as its owner, and each further pod of a shared card becomes
an owner too. So whenever the operator may stop, Kubernetes removes the claim with its last pod.
"""

from gpupoold.api import Json, names
from gpupoold.api.start import Start
from gpupoold.borrower.parts import no_gpu
from gpupoold.borrower.sharing import claim_config


def has_claim(start: Start) -> bool:
    return bool(start.pool.spec.device_class_name and start.size.gpus)


def refer_to_claim(pod: Json, start: Start) -> None:
    """Replaces the request for the resource that stands for the pool's class."""
    engine = pod["spec"]["containers"][0]
    for amounts in engine["resources"].values():
        del amounts[start.pool.spec.resource]
    engine["resources"]["claims"] = [{"name": names.GPU_CLAIM}]
    engine["env"].append(no_gpu())  # or NVIDIA's runtime could add every other card
    pod["metadata"]["annotations"][names.DEVICES] = str(start.size.gpus)
    pod["spec"]["resourceClaims"] = [{"name": names.GPU_CLAIM, "resourceClaimName": start.claim}]


def claim_manifest(start: Start, pod_uid: str) -> Json:
    exactly = {
        "deviceClassName": start.pool.spec.device_class_name,
        "count": start.size.gpus,
        "selectors": [{"cel": {"expression": start.size.device.selector}}],
    }
    devices = {"requests": [{"name": names.GPU_CLAIM, "exactly": exactly}]}
    if config := claim_config(start.workload.spec):
        devices["config"] = config
    return {
        "apiVersion": names.DRA_API,
        "kind": "ResourceClaim",
        "metadata": {
            "name": start.claim,
            "namespace": start.pool.namespace,
            "labels": {names.MANAGED_BY: names.MANAGER, names.POOL_LABEL: start.pool.name},
            "ownerReferences": [_owner(start, pod_uid)],
        },
        "spec": {"devices": devices},
    }


def owner_patch(start: Start, pod_uid: str) -> list[Json]:
    return [{"op": "add", "path": "/metadata/ownerReferences/-", "value": _owner(start, pod_uid)}]


def _owner(start: Start, pod_uid: str) -> Json:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": start.name, "uid": pod_uid}
    return {**owner, "controller": not start.size.share}
