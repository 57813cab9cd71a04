"""API objects, shaped as Kueue writes them."""

from tests.support.scheduler_objects import condition, manifest, pod

NO_QUOTA = (
    "couldn't assign flavors to pod set main: insufficient unused quota for nvidia.com/gpu "
    "in flavor h100, 8 more needed"
)
NO_ROOM = (
    "couldn't assign flavors to pod set main: "
    'topology "racks" allows to fit only 1 out of 2 pod(s)'
)


def kueue_workload(
    name, count, spec, reason="TopologyPlacementFailed", message=NO_ROOM, *, required="", **more
):
    topology = {"required": required} if required else {"unconstrained": True}
    pod_set = {"name": "main", "count": count, "topologyRequest": topology}
    pod_set["template"] = {"metadata": {}, "spec": spec}
    reserved = str(reason == "QuotaReserved")
    status = {"conditions": [condition("QuotaReserved", reserved, reason, message)]}
    spec = {"active": True, "queueName": "team", "priority": 0, "podSets": [pod_set], **more}
    return manifest("kueue.x-k8s.io/v1beta2", "Workload", name, spec, status)


def kueue_flavor(name, labels, topology="racks", tolerations=()):
    spec = {"nodeLabels": labels, "topologyName": topology, "tolerations": list(tolerations)}
    return manifest("kueue.x-k8s.io/v1beta2", "ResourceFlavor", name, spec, namespace="")


def kueue_pod(workload, index, gpus, *, gated=False, topology=True, **more):
    notes = {"kueue.x-k8s.io/workload": workload}
    if topology:
        notes["kueue.x-k8s.io/podset-unconstrained-topology"] = "true"
    labels = {
        "kueue.x-k8s.io/podset": "main",
        "batch.kubernetes.io/job-completion-index": str(index),
    }
    gates = [{"name": "kueue.x-k8s.io/topology"}] if gated else []
    name = f"{workload}-{index}"
    return pod(name, gpus, notes=notes, labels=labels, schedulingGates=gates, **more)


def kueue_group_pod(group, index, gpus, size, *, gated=False, **more):
    notes = {"kueue.x-k8s.io/pod-group-total-count": str(size)}
    labels = {"kueue.x-k8s.io/pod-group-name": group, "kueue.x-k8s.io/managed": "true"}
    gates = [{"name": "kueue.x-k8s.io/admission"}] if gated else []
    return pod(f"{group}-{index}", gpus, notes=notes, labels=labels, schedulingGates=gates, **more)
