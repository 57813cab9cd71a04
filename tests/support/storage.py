"""Storage objects, as the persistent volume controller leaves them."""

from tests.support.scheduler_objects import manifest

ZONE = "topology.kubernetes.io/zone"


def storage_class(name, *, late=True, provisioner="kubernetes.io/no-provisioner", zones=()):
    topology = {"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": provisioner,
        "volumeBindingMode": "WaitForFirstConsumer" if late else "Immediate",
        "allowedTopologies": [topology] if zones else [],
    }


def _spec(storage_class, modes, spec):
    return {"storageClassName": storage_class, "accessModes": list(modes), **spec}


def volume(
    name, on=None, storage_class="", size="10Gi", *, modes=("ReadWriteOnce",), labels=(), **spec
):
    """`on` is a label's key, and then the values that a node may have for it."""
    spec |= {"capacity": {"storage": size}, "csi": {"driver": "example.com", "volumeHandle": name}}
    if on:
        term = {"matchExpressions": [{"key": on[0], "operator": "In", "values": list(on[1:])}]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    status = {"phase": "Bound" if "claimRef" in spec else "Available"}
    made = manifest("v1", "PersistentVolume", name, _spec(storage_class, modes, spec), status, "")
    made["metadata"]["labels"] = dict(labels)
    return made


def claim(
    name,
    storage_class="",
    size="5Gi",
    *,
    modes=("ReadWriteOnce",),
    notes=(),
    namespace="default",
    **spec,
):
    spec = _spec(storage_class, modes, spec | {"resources": {"requests": {"storage": size}}})
    made = manifest("v1", "PersistentVolumeClaim", name, spec, namespace=namespace)
    completed = {"pv.kubernetes.io/bind-completed": "yes"} if "volumeName" in spec else {}
    made["metadata"]["annotations"] = dict(notes) | completed
    return made


def bound_pair(name, on=None, namespace="default", **more):
    """A volume and its claim, of one name."""
    reference = {"namespace": namespace, "name": name}
    return volume(name, on, claimRef=reference, **more), claim(
        name, namespace=namespace, volumeName=name
    )


def mounting(*claims):
    return {
        "volumes": [
            {"name": f"v{n}", "persistentVolumeClaim": {"claimName": name}}
            for n, name in enumerate(claims)
        ]
    }
