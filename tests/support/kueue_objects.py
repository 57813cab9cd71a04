"""API objects, as Kueue 0.19.2 writes them, less the times of their conditions."""

from gpupoold.objects.shapes import read_resources
from tests.support.scheduler_objects import GPU, condition, manifest, pod, pod_spec

API = "kueue.x-k8s.io/v1beta2"
HOST = "kubernetes.io/hostname"
_FAILED = "couldn't assign flavors to pod set main: "
NO_QUOTA = f"{_FAILED}insufficient unused quota for nvidia.com/gpu in flavor h100, 2 more needed"
NO_ROOM = (
    f'{_FAILED}topology "racks" doesn\'t allow to fit any of 1 pod(s). Total nodes: 2; '
    'excluded: resource "nvidia.com/gpu": 2'
)
OVER_MAXIMUM = (
    f"{_FAILED}insufficient quota for nvidia.com/gpu in flavor h100, previously considered "
    "podsets requests (0) + current podset request (8) > maximum capacity (4)"
)
_NOT_READY = condition("PodsReady", "False", "WaitForStart", "Not all pods are ready or succeeded")
_READY = condition(
    "PodsReady", "True", "Started", "All pods reached readiness and the workload is running"
)


def pod_set(count, spec, name="main", job="", minCount=None, **topology):
    """Kueue gives every pod set a topologyRequest, whether or not it asks for a topology."""
    meta = {"labels": {"batch.kubernetes.io/job-name": job}} if job else {}
    request = {"podIndexLabel": "batch.kubernetes.io/job-completion-index", **topology}
    made = {"name": name, "count": count, "template": {"metadata": meta, "spec": spec}}
    return made | {"topologyRequest": request} | ({"minCount": minCount} if minCount else {})


def _totals(pod_set):
    [container] = pod_set["template"]["spec"]["containers"]
    amounts = read_resources(container["resources"]["requests"])
    return {r: f"{n * pod_set['count']}{'m' * (r == 'cpu')}" for r, n in amounts.items()}


def queued(name, *pod_sets, says=NO_ROOM, reason="Pending", second=0, **more):
    """A Workload created in that `second`. With `says=""`, Kueue has not judged it."""
    status = {"conditions": [_NOT_READY]}
    if says:
        status["conditions"].append(condition("QuotaReserved", "False", reason, says))
        status["resourceRequests"] = [
            {"name": p["name"], "resources": _totals(p)} for p in pod_sets
        ]
    spec = {"active": True, "queueName": "team", "priority": 0, "podSets": list(pod_sets), **more}
    made = manifest(API, "Workload", name, spec, status)
    made["metadata"]["creationTimestamp"] = f"2027-01-04T11:{second // 60:02}:{second % 60:02}Z"
    return made


def job(name, count=1, gpus=2, *, cpu="100m", selects=None, asks=(), **more):
    """The Workload of a Job. `asks` are fields of its pod set's topologyRequest, or minCount."""
    spec = pod_spec(gpus, cpu=cpu, **({"nodeSelector": selects} if selects else {}))
    return queued(name, pod_set(count, spec, job=name, **dict(asks)), **more)


def admitted(workload, flavor="h100", *, ready=True):
    queue, assignments = workload["spec"]["queueName"], []
    for each in workload["spec"]["podSets"]:
        usage = _totals(each)
        assigned = {"flavors": dict.fromkeys(usage, flavor), "resourceUsage": usage}
        assignments.append({"name": each["name"], "count": each["count"], **assigned})
    reserved = f"Quota reserved in ClusterQueue {queue}"
    conditions = [
        _READY if ready else _NOT_READY,
        condition("QuotaReserved", "True", "QuotaReserved", reserved),
        condition("Admitted", "True", "Admitted", "The workload is admitted"),
    ]
    admission = {"clusterQueue": queue, "podSetAssignments": assignments}
    return workload | {"status": {"admission": admission, "conditions": conditions}}


def kueue_workload(name, count, spec, reason="Pending", message=NO_ROOM, *, required="", **more):
    topology = {"required": required} if required else {"unconstrained": True}
    made = queued(name, pod_set(count, spec, **topology), says=message, reason=reason, **more)
    return admitted(made, ready=False) if reason == "QuotaReserved" else made


def kueue_flavor(name, labels=None, topology="racks", **spec):
    spec = {"nodeLabels": labels or {"card": name}, **spec}
    spec |= {"topologyName": topology} if topology else {}
    return manifest(API, "ResourceFlavor", name, spec, namespace="")


def topology(name="racks", levels=("rack", HOST)):
    spec = {"levels": [{"nodeLabel": each} for each in levels]}
    return manifest(API, "Topology", name, spec, namespace="")


def _resource_groups(gpus):
    """Each flavor has a nominal quota of GPUs, or a dict with that and its limits."""
    flavors = []
    for name, quota in gpus.items():
        fields = quota if isinstance(quota, dict) else {"nominalQuota": quota}
        cards = {"name": GPU, **{field: str(amount) for field, amount in fields.items()}}
        flavors.append({"name": name, "resources": [{"name": "cpu", "nominalQuota": "100"}, cards]})
    return [{"coveredResources": ["cpu", GPU], "flavors": flavors}] if flavors else []


def cohort(name, parent="", **gpus):
    spec = {"resourceGroups": _resource_groups(gpus), **({"parentName": parent} if parent else {})}
    return manifest(API, "Cohort", name, spec, namespace="")


def queue(gpus, name="team", preemption=(), **spec):
    """A ClusterQueue, and a LocalQueue of the same name."""
    never = {"reclaimWithinCohort": "Never", "withinClusterQueue": "Never"}
    spec = {
        "flavorFungibility": {"whenCanBorrow": "MayStopSearch", "whenCanPreempt": "TryNextFlavor"},
        "namespaceSelector": {},
        "preemption": {"borrowWithinCohort": {"policy": "Never"}, **never, **dict(preemption)},
        "queueingStrategy": "BestEffortFIFO",
        "resourceGroups": _resource_groups(gpus),
        "stopPolicy": "None",
        **spec,
    }
    status = {"conditions": [condition("Active", "True", "Ready", "Can admit new workloads")]}
    return [
        manifest(API, "ClusterQueue", name, spec, status, namespace=""),
        manifest(API, "LocalQueue", name, {"clusterQueue": name, "stopPolicy": "None"}),
    ]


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
