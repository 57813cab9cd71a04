"""Each kind of tenant, as the objects to create, in order.

All take a name, the GPUs for each pod, and a node that the kind may tie them to. None may preempt
unless it is asked to, so none runs on lent GPUs without the operator.
"""

from benchmarks.faults.layout import HOSTNAME, NODES, ZONE, zone_of
from gpupoold.sandbox import objects
from tests.support.scheduler_objects import manifest

COSCHEDULING = "scheduler-plugins-scheduler"
JOB = "example.com/job"  # the label that ties a pod to its ReplicaSet or Workload
QUOTAS = {"ample": 1_000_000, "none": 0}  # in GPUs, by queue
_TOO_MANY_PODS = 200_000
_TOO_MANY_RESOURCES = {f"example.com/r{number}": "1" for number in range(70)}


def _pod(name: str, gpus: int, **fields: object) -> dict:
    return objects.tenant(name, gpus, **{"preempts": False, **fields})


def anywhere(name: str, gpus: int, _node: str, **fields: object) -> list[dict]:
    return [_pod(name, gpus, **fields)]


def pinned(name: str, gpus: int, node: str, **fields: object) -> list[dict]:
    return [_pod(name, gpus, nodeSelector={HOSTNAME: node}, **fields)]


def zonal_volume(name: str, gpus: int, node: str) -> list[dict]:
    volume = _volume(name, ZONE, zone_of(node), csi={"driver": "example.com", "volumeHandle": name})
    return [volume, *_claimant(name, gpus, volumeName=name)]


def late_volume(name: str, gpus: int, node: str) -> list[dict]:
    """A local volume, which is bound only once the scheduler has chosen a node."""
    storage_class = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    volume = _volume(name, HOSTNAME, node, local={"path": "/mnt/data"})
    return [storage_class, volume, *_claimant(name, gpus)]


def _volume(name: str, label: str, value: str, **source: object) -> dict:
    """Its class is its own, so that only the claim of the same name can have it."""
    term = {"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]}
    spec = {"storageClassName": name, "accessModes": ["ReadWriteOnce"], **source}
    spec |= {
        "capacity": {"storage": "1Gi"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    return manifest("v1", "PersistentVolume", name, spec, namespace="")


def _claimant(name: str, gpus: int, **spec: object) -> list[dict]:
    spec |= {"storageClassName": name, "accessModes": ["ReadWriteOnce"]}
    spec |= {"resources": {"requests": {"storage": "1Gi"}}}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
    return [manifest("v1", "PersistentVolumeClaim", name, spec), _pod(name, gpus, volumes=volumes)]


def spread(name: str, gpus: int, node: str) -> list[dict]:
    """It has a peer in each of the other zones already."""
    labels = {"app": name}
    others = {zone_of(each): each for each in NODES if zone_of(each) != zone_of(node)}
    peers = [_pod(f"{name}-{zone}", 0, labels=labels, nodeName=on) for zone, on in others.items()]
    constraint = {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    constraint["labelSelector"] = {"matchLabels": labels}
    return [*peers, _pod(name, gpus, labels=labels, topologySpreadConstraints=[constraint])]


def names_its_node(name: str, gpus: int, node: str) -> list[dict]:
    return [_replica_set(name, 1, gpus, {}, nodeName=node)]


def gang(name: str, gpus: int, _node: str, count: int = 2) -> list[dict]:
    labels = {"scheduling.x-k8s.io/pod-group": name}
    pods = _replica_set(name, count, gpus, labels, schedulerName=COSCHEDULING)
    return [_pod_group(name, count, gpus), pods]


def _pod_group(name: str, count: int, gpus: int) -> dict:
    spec = {"minMember": count, "minResources": {"nvidia.com/gpu": str(count * gpus)}}
    return manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, spec)


def _replica_set(name: str, count: int, gpus: int, labels: dict, **fields: object) -> dict:
    spec = _pod(name, gpus, restartPolicy="Always", **fields)["spec"]
    template = {"metadata": {"labels": {JOB: name, **labels}}, "spec": spec}
    spec = {"replicas": count, "selector": {"matchLabels": {JOB: name}}, "template": template}
    return manifest("apps/v1", "ReplicaSet", name, spec)


def queued(name: str, gpus: int, _node: str, count: int = 2, queue: str = "ample") -> list[dict]:
    """Kueue's Workload for a job whose pods must share a zone. They may preempt once they exist."""
    template = {"metadata": {}, "spec": objects.tenant(name, gpus)["spec"]}
    pod_set = {"name": "main", "count": count, "template": template}
    pod_set["topologyRequest"] = {"required": ZONE}
    spec = {"active": True, "queueName": queue, "priority": 0, "podSets": [pod_set]}
    return [manifest("kueue.x-k8s.io/v1beta2", "Workload", name, spec)]


def over_quota(name: str, gpus: int, node: str) -> list[dict]:
    return queued(name, gpus, node, queue="none")


def odd_fields(name: str, gpus: int, node: str) -> list[dict]:
    """The operator must leave out three of its fields, and can still make room for it."""
    return pinned(
        name,
        gpus,
        node,
        labels={f"l{number}": "" for number in range(1001)},
        annotations={"pod-group-name": "x" * 318},
        tolerations=[{"key": f"k{number}", "operator": "Exists"} for number in range(257)],
    )


def odd_requests(name: str, gpus: int, _node: str) -> list[dict]:
    vram = {"tensor-fusion.ai/vram-request": "1e70"}
    return [
        _pod(f"{name}-vast", 0, requests={"cpu": "1e400", "memory": "1e70"}),
        _pod(f"{name}-fusion", 0, schedulerName="tensor-fusion-scheduler", annotations=vram),
        _unreadable(name, gpus),
    ]


def odd_counts(name: str, gpus: int, node: str) -> list[dict]:
    return [_pod_group(name, _TOO_MANY_PODS, gpus), *queued(name, gpus, node, _TOO_MANY_PODS)]


def odd_and_bound(name: str, gpus: int, node: str) -> list[dict]:
    return [_unreadable(name, gpus, nodeName=node)]


def _unreadable(name: str, gpus: int, **fields: object) -> dict:
    pod = _pod(name, gpus, **fields)
    pod["spec"]["containers"][0]["resources"]["limits"] |= _TOO_MANY_RESOURCES
    return pod
