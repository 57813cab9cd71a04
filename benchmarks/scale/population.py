"""Nodes and running tenants, written straight into etcd.

On two cores the API server takes about a hundred writes a second, and then has no time for more.
"""

import asyncio
import base64
import itertools
import uuid

import aiohttp
import msgspec

from gpupoold.sandbox import devices, objects
from tests.support.dra import allocated

PODS_A_NODE = 30
GPUS_A_NODE = 8
STATIC = "static"  # the label of pods that need no kubelet
_STAMP = "2026-01-01T00:00:00Z"
_FOLDERS = {
    "Node": "minions",
    "Pod": "pods/default",
    "ResourceSlice": "resourceslices",
    "ResourceClaim": "resourceclaims/default",
}
_PUTS = 128  # etcd's limit for one transaction


def node_name(index):
    return f"node-{index:04}"


def running_pod(node, slot, gpus=0):
    """Over 3 kB. Replicas come in sets of ten, and every pod has a label of its own."""
    name, app = f"pod-{node}-{slot}", f"app-{node // 10}-{slot}"
    labels = {STATIC: "true", "app": app, "pod-template-hash": "5d8f7c9b64", "pod-name": name}
    pod = objects.tenant(
        name,
        gpus,
        requests={"cpu": "500m", "memory": "2Gi"},
        labels=labels,
        annotations={f"example.com/note-{n}": "n" * 60 for n in range(5)},
        nodeName=node_name(node),
        priority=0,
        volumes=[{"name": f"data-{n}", "configMap": {"name": f"{app}-{n}"}} for n in range(4)],
    )
    pod["spec"]["containers"][0] |= {
        "args": [f"--setting-{n}=value-{n}" for n in range(8)],
        "env": [{"name": f"VARIABLE_{n}", "value": "v" * 30} for n in range(14)],
        "volumeMounts": [{"name": f"data-{n}", "mountPath": f"/data/{n}"} for n in range(4)],
    }
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    container = {"name": "main", "ready": True, "restartCount": 0, "image": "trainer"}
    container |= {"imageID": "sha256:" + "0" * 64, "state": {"running": {"startedAt": _STAMP}}}
    pod["status"] = {
        "phase": "Running",
        "startTime": _STAMP,
        "conditions": [{"type": k, "status": "True", "lastTransitionTime": _STAMP} for k in kinds],
        "containerStatuses": [container],
    }
    return pod


def tenant_at(index, slot, idle_nodes):
    return running_pod(index, slot, 4 if index >= idle_nodes and slot < 2 else 0)


def with_claim(pod):
    """The pod, and an allocated claim in place of any GPUs that it asks for."""
    (pod,), name, node = devices.with_claims(pod), pod["metadata"]["name"], pod["spec"]["nodeName"]
    if "resourceClaims" not in pod["spec"]:
        return [pod]
    pod["spec"]["resourceClaims"] = [{"name": "gpus", "resourceClaimName": name}]
    status = allocated(node, *(4 * int(name[-1]) + n for n in range(4)))
    status["reservedFor"] = [{"resource": "pods", "name": name, "uid": _uid("Pod", name)}]
    return [pod, devices.claim(name, devices.request(4)) | {"status": status}]


def _uid(kind, name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{kind}/{name}"))


def _key(manifest):
    folder = _FOLDERS[manifest["kind"]]
    return base64.b64encode(f"/registry/{folder}/{manifest['metadata']['name']}".encode()).decode()


def put(manifest):
    uid = _uid(manifest["kind"], manifest["metadata"]["name"])
    manifest["metadata"] |= {"uid": uid, "creationTimestamp": _STAMP}
    value = base64.b64encode(msgspec.json.encode(manifest)).decode()
    return {"requestPut": {"key": _key(manifest), "value": value}}


def removal(manifest):
    return {"requestDeleteRange": {"key": _key(manifest)}}


async def commit(session, plane, operations):
    etcd = next(flag for flag in plane.etcd.command if "listen-client" in flag).partition("=")[2]
    body = msgspec.json.encode({"success": operations})
    async with session.post(f"{etcd}/v3/kv/txn", data=body) as response:
        response.raise_for_status()
        await response.read()


async def commit_all(plane, operations):
    async def load(session):
        while batch := list(itertools.islice(operations, _PUTS)):
            await commit(session, plane, batch)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(load(session), load(session))


def _everything(nodes, idle_nodes, dra):
    for index in range(nodes):
        node = objects.node(node_name(index), GPUS_A_NODE)
        yield from devices.with_claims(node) if dra else [node]
        for slot in range(PODS_A_NODE):
            pod = tenant_at(index, slot, idle_nodes)
            yield from with_claim(pod) if dra else [pod]


async def populate(plane, nodes, idle_nodes, dra=False):
    """Tenants hold every GPU but those of the first `idle_nodes`. Leaves the scheduler stopped."""
    await plane.scheduler.kill()
    await plane.apiserver.kill()
    await commit_all(plane, map(put, _everything(nodes, idle_nodes, dra)))
    await plane.apiserver.start()
