"""Nodes and running tenants, written straight into etcd.

On two cores the API server takes about a hundred writes a second, and then has no time for more.
"""

import asyncio
import base64
import itertools
import uuid

import aiohttp
import msgspec

from gpupoold.sandbox import objects

PODS_A_NODE = 30
GPUS_A_NODE = 8
STATIC = "static"  # the label of pods that need no kubelet
_STAMP = "2026-01-01T00:00:00Z"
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


def _key(manifest):
    folder = "minions" if manifest["kind"] == "Node" else "pods/default"
    return base64.b64encode(f"/registry/{folder}/{manifest['metadata']['name']}".encode()).decode()


def put(manifest):
    uid = uuid.uuid5(uuid.NAMESPACE_OID, manifest["metadata"]["name"])
    manifest["metadata"] |= {"uid": str(uid), "creationTimestamp": _STAMP}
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


def _everything(nodes, idle_nodes):
    for index in range(nodes):
        yield objects.node(node_name(index), GPUS_A_NODE)
        yield from (tenant_at(index, slot, idle_nodes) for slot in range(PODS_A_NODE))


async def populate(plane, nodes, idle_nodes):
    """Tenants hold every GPU but those of the first `idle_nodes`. Leaves the scheduler stopped."""
    await plane.scheduler.kill()
    await plane.apiserver.kill()
    await commit_all(plane, map(put, _everything(nodes, idle_nodes)))
    await plane.apiserver.start()
