"""API objects, shaped as each scheduler and its controllers write them."""

import json
import re

GPU = "nvidia.com/gpu"
NAMESPACE = "default"


def plural(kind):
    return re.sub("s$", "se", re.sub("y$", "ie", kind.lower())) + "s"


def pod_spec(gpus=0, *, resource=GPU, cpu="100m", **spec):
    limits = {resource: str(gpus)} if gpus else {}
    resources = {"requests": {"cpu": cpu, **limits}, "limits": limits}
    return {
        "containers": [{"name": "main", "image": "trainer", "resources": resources}],
        "tolerations": [{"key": resource, "operator": "Exists"}],
        **spec,
    }


def condition(kind, status, reason, message=""):
    return {"type": kind, "status": status, "reason": reason, "message": message}


def pod(
    name, gpus=0, *, verdict="Unschedulable", message="", nominated="", labels=(), notes=(), **spec
):
    """A pod that its scheduler has turned down, unless it is gated, bound or has no `verdict`."""
    status = {"phase": "Pending"}
    if verdict and not spec.get("nodeName"):
        reason = "SchedulingGated" if spec.get("schedulingGates") else verdict
        status["conditions"] = [condition("PodScheduled", "False", reason, message)]
    if nominated:
        status["nominatedNodeName"] = nominated
    made = manifest("v1", "Pod", name, pod_spec(gpus, **spec), status)
    made["metadata"] |= {"labels": dict(labels), "annotations": dict(notes)}
    return made


def manifest(api_version, kind, name, spec, status=None, namespace=NAMESPACE):
    meta = {"name": name, "namespace": namespace}
    made = {"apiVersion": api_version, "kind": kind, "metadata": meta, "spec": spec}
    return made | ({"status": status} if status else {})


def volcano_group(name, members, gpus, *, phase="Inqueue", refused=None, queue="default", **spec):
    """Since 1.12 a group gets a condition only if it has pods, which a Pending one mostly lacks."""
    totals = {"count/pods": members, "pods": members, "cpu": f"{100 * members}m"}
    totals |= {"requests.cpu": totals["cpu"], GPU: gpus, f"requests.{GPU}": gpus}
    totals = {key: str(amount) for key, amount in totals.items()}
    spec = {"minMember": members, "minResources": totals, "queue": queue, **spec}
    why = f"{members}/{members} tasks in gang unschedulable: pod group is not ready"
    refusal = condition("Unschedulable", "True", "NotEnoughResources", why)
    refused = phase != "Pending" if refused is None else refused
    status = {"phase": phase, **({"conditions": [refusal]} if refused else {})}
    return manifest("scheduling.volcano.sh/v1beta1", "PodGroup", name, spec, status)


def volcano_replica_set_group(uid, gpus, **more):
    """The one that Volcano makes for a ReplicaSet's first pod."""
    made = volcano_group(f"podgroup-{uid}", 1, gpus, **more)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": uid}
    made["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    return made


def volcano_job(name, minimum=0, phase="Pending", **tasks):
    """Each task is (replicas, pod spec). Its PodGroup is named NAME-UID."""
    tasks = [
        {"name": task, "replicas": replicas, "minAvailable": replicas, "template": {"spec": spec}}
        for task, (replicas, spec) in tasks.items()
    ]
    spec = {"minAvailable": minimum or sum(task["replicas"] for task in tasks), "tasks": tasks}
    return manifest("batch.volcano.sh/v1alpha1", "Job", name, spec, {"state": {"phase": phase}})


def volcano_queue(name, cap=None, allocated=0, state="Open", parent="root", **caps):
    caps |= {} if cap is None else {GPU: str(cap)}
    spec = {"weight": 1, "parent": parent, **({"capability": caps} if caps else {})}
    status = {"state": state, "allocated": {"cpu": "0", GPU: str(allocated)}}
    return manifest("scheduling.volcano.sh/v1beta1", "Queue", name, spec, status, namespace="")


def volcano_pod(group, index, gpus, *, task="worker", notes=(), **more):
    notes = {"scheduling.k8s.io/group-name": group, "volcano.sh/task-spec": task, **dict(notes)}
    labels = {"volcano.sh/task-spec": task, "volcano.sh/task-index": str(index)}
    name = f"{group}-{task}-{index}"
    return pod(name, gpus, notes=notes, labels=labels, schedulerName="volcano", **more)


def coscheduling_group(name, members, **spec):
    spec = {"minMember": members, "scheduleTimeoutSeconds": 60, **spec}
    return manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, spec, {"phase": "Pending"})


def coscheduling_pod(group, index, gpus, labels=(), **more):
    labels = {"scheduling.x-k8s.io/pod-group": group, "index": str(index), **dict(labels)}
    scheduler = "scheduler-plugins-scheduler"
    return pod(f"{group}-{index}", gpus, labels=labels, schedulerName=scheduler, **more)


def kai_group(name, members, why="PodSchedulingErrors", **spec):
    refusal = condition("UnschedulableOnNodePool", "True", "Unschedulable")
    refusal |= {"nodePool": "default", "reasons": [{"reason": why, "message": ""}]}
    status = {"schedulingConditions": [refusal]} if why else None
    spec = {"minMember": members, "queue": "team", "priorityClassName": "train", **spec}
    return manifest("scheduling.run.ai/v2alpha2", "PodGroup", name, spec, status)


def kai_queue(name="team", quota=-1, limit=-1, allocated=0, non_preemptible=0, parent="department"):
    unlimited = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
    gpu = unlimited | {"quota": quota, "limit": limit}
    spec = {"parentQueue": parent, "resources": {"gpu": gpu, "cpu": unlimited, "memory": unlimited}}
    used = {"allocated": allocated, "allocatedNonPreemptible": non_preemptible}
    status = {key: {GPU: str(amount)} for key, amount in used.items() if amount}
    return manifest("scheduling.run.ai/v2", "Queue", name, spec, status, namespace="")


def kai_topology(name, **labels):
    """Each level is ALIAS=NODE_LABEL."""
    levels = [{"nodeLabel": label, "alias": alias} for alias, label in labels.items()]
    return manifest("kai.scheduler/v1alpha1", "Topology", name, {"levels": levels}, namespace="")


def kai_level(level, topology="cluster"):
    return {"topologyConstraint": {"topology": topology, "requiredTopologyLevel": level}}


def kai_pod(group, index, gpus=0, notes=(), labels=(), **more):
    notes = {"pod-group-name": group, **dict(notes)}
    labels = {"kai.scheduler/queue": "team", **dict(labels)}
    more = {"schedulerName": "kai-scheduler", **more}
    return pod(f"{group}-{index}", gpus, notes=notes, labels=labels, **more)


def yunikorn_pod(app, index, gpus, size=0, *, placeholder=True, mark="internal.", **more):
    """With a `size`, a pod or a placeholder of a gang. One over quota has no `verdict`."""
    placeholder = placeholder and size
    groups = [{"name": "workers", "minMember": size, "minResource": {GPU: str(gpus)}}]
    notes = {
        "yunikorn.apache.org/task-group-name": "workers",
        "yunikorn.apache.org/task-groups": json.dumps(groups),
        **({f"{mark}yunikorn.apache.org/placeholder": "true"} if placeholder else {}),
    }
    labels = {"yunikorn.apache.org/app-id": app, "yunikorn.apache.org/queue": "root.team"}
    name = f"tg-{app}-workers-{index}" if placeholder else f"{app}-{index}"
    notes = notes if size else {}
    return pod(name, gpus, notes=notes, labels=labels, schedulerName="yunikorn", **more)


def fusion_pod(name, cards=1, notes=(), **more):
    asked = {"gpu-count": str(cards), "tflops-request": "10", "vram-request": "4Gi", **dict(notes)}
    notes = {f"tensor-fusion.ai/{key}": text for key, text in asked.items()}
    labels = {"tensor-fusion.ai/component": "worker"}
    more = {
        "resource": "tensor-fusion.ai/index_0",
        "schedulerName": "tensor-fusion-scheduler",
        **more,
    }
    return pod(name, 0 if more.get("nodeName") else 1, notes=notes, labels=labels, **more)


def native_group(name, members, topology=""):
    spec = {"schedulingPolicy": {"gang": {"minCount": members}} if members else {"basic": {}}}
    if topology:
        spec["schedulingConstraints"] = {"topology": [{"key": topology}]}
    return manifest("scheduling.k8s.io/v1alpha2", "PodGroup", name, spec)


def native_pod(group, index, gpus, **more):
    return pod(f"{group}-{index}", gpus, schedulingGroup={"podGroupName": group}, **more)


def native_workload(name, **minimums):
    groups = [{"name": key, "policy": {"gang": {"minCount": n}}} for key, n in minimums.items()]
    return manifest("scheduling.k8s.io/v1alpha1", "Workload", name, {"podGroups": groups})
