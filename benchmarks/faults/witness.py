"""Writes down every state of the cluster, from a watch on the sandbox's etcd.

A watch through the API server would lose events whenever that restarts, and would put pods, nodes
and pools in no common order.
"""

import asyncio
import base64
import json
import math
import time
from contextlib import suppress
from datetime import datetime

import aiohttp
import attrs

from benchmarks.faults.history import History, Rejection
from benchmarks.faults.layout import GPUS, HOSTNAME, NODES
from benchmarks.faults.tenants import JOB, QUOTAS
from benchmarks.faults.world import BRAKE, Node, Pod, Pool, Workload, World
from gpupoold.api import names

API_SERVER_FLAGS = {"storage-media-type": "application/json"}
_MOST_RESOURCES = 64  # that the operator reads of a pod
_EVERY_KEY = {"key": "AA==", "range_end": "AA=="}


class Witness:
    def __init__(self, etcd: str, history: History) -> None:
        self.revision = 1  # that of an empty etcd
        self.touched: dict[str, int] = {}  # the last revision of each resource
        self._etcd = etcd
        self._history = history

    @property
    def world(self) -> World:
        return self._history.worlds[-1]

    async def run(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                await self._watch()
            await asyncio.sleep(0.05)

    async def catch_up(self) -> None:
        latest = math.inf
        while self.revision < latest:
            if latest == math.inf:
                with suppress(aiohttp.ClientError, KeyError):  # etcd may be restarting
                    reply = await self._ask("kv/range", {"key": "AA=="})
                    latest = int(reply["header"]["revision"])
                    continue
            await asyncio.sleep(0.01)

    async def compact(self) -> None:
        await self._ask("kv/compaction", {"revision": self.revision})

    async def _ask(self, route: str, body: dict) -> dict:
        async with aiohttp.request("POST", f"{self._etcd}/v3/{route}", json=body) as response:
            return await response.json()

    async def _watch(self) -> None:
        body = {"create_request": {**_EVERY_KEY, "start_revision": self.revision + 1}}
        options = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": 1 << 26}
        async with aiohttp.request("POST", f"{self._etcd}/v3/watch", json=body, **options) as reply:
            async for line in reply.content:
                result = json.loads(line).get("result", {})
                assert "compact_revision" not in result, "the history has a gap"
                for event in result.get("events", ()):
                    self._take(event["kv"])

    def _take(self, stored: dict) -> None:
        revision = int(stored["mod_revision"])
        assert revision - self.revision in (0, 1), "the history has a gap"
        self.revision = revision
        parts = base64.b64decode(stored["key"]).decode().split("/")[2:]
        if len(parts) < 2:
            return
        resource, name = parts["." in parts[0]], parts[-1]  # a group's name may come first
        self.touched["nodes" if resource == "minions" else resource] = revision
        value = stored.get("value")

        def body() -> dict:
            return json.loads(base64.b64decode(value))

        world = self.world
        match resource:
            case "pods":
                change = {"pods": _put(world.pods, name, value and _pod(body()))}
                if value and name in world.pods.keys() - change["pods"] and _is_rejected(body()):
                    rejection = Rejection(world.pods[name], time.time(), revision)
                    self._history.rejections.append(rejection)
            case "replicasets":
                change = {"jobs": _put(world.jobs, name, value and _replica_set(body()))}
            case "workloads":
                change = {"jobs": _put(world.jobs, name, value and _queued_job(body()))}
            case "persistentvolumes":
                change = {"volumes": _put(world.volumes, name, value and _volume(body()))}
            case "resourceclaims" if parts[-2] == names.DEFAULT_NAMESPACE:
                change = {"claims": _put(world.claims, name, value and _claim(body()))}
            case "minions":
                change = {"nodes": _put(world.nodes, name, value and _node(body()))}
            case "gpupools":
                change = {"pools": _put(world.pools, name, value and _pool(body()))}
            case "inferenceworkloads":
                change = {"workloads": _put(world.workloads, name, value and read_workload(body()))}
            case "leases" if name == names.MANAGER and value:
                change = {"leader": body()["spec"].get("holderIdentity", "")}
            case _:
                return
        if attrs.evolve(world, **change) != world:
            self._history.worlds.append(attrs.evolve(world, revision=revision, **change))


def _put(items, name, value):
    return {key: each for key, each in {**items, name: value}.items() if each}


def _template(meta: dict, spec: dict) -> Pod:
    """What a pod and a job's template have in common."""
    requests = spec["containers"][0]["resources"].get("requests", {})
    claims = (each.get("persistentVolumeClaim") for each in spec.get("volumes", ()))
    scheduler = spec.get("schedulerName", "")
    return Pod(
        name=meta["name"],
        gpus=int(requests.get(names.NVIDIA_GPU, 0)) or _claimed(meta, spec),
        pin=spec.get("nodeSelector", {}).get(HOSTNAME, ""),
        created=datetime.fromisoformat(meta["creationTimestamp"]).timestamp(),
        scheduler=scheduler,
        volume=next((claim["claimName"] for claim in claims if claim), ""),
        spreads="topologySpreadConstraints" in spec,
        hopeless=bool(requests.keys() - {names.NVIDIA_GPU}) or "fusion" in scheduler,
        unreadable=len(requests) > _MOST_RESOURCES,
    )


def _claimed(meta: dict, spec: dict) -> int:
    """A tenant's template has the count in its name."""
    (source,) = spec.get("resourceClaims", [{}])
    template = source.get("resourceClaimTemplateName", "-0")
    return int(meta.get("annotations", {}).get(names.DEVICES) or template.rpartition("-")[2])


def _claim(claim: dict) -> str:
    return claim["metadata"]["ownerReferences"][0]["name"]


def _pod(pod: dict) -> Pod | None:
    """A tenant that has ended holds nothing and waits for nothing, so it is left out."""
    meta, spec, status = pod["metadata"], pod["spec"], pod["status"]
    labels, node = meta.get("labels", {}), spec.get("nodeName", "")
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    record = attrs.evolve(
        _template(meta, spec),
        node=node,
        grace=spec["terminationGracePeriodSeconds"],
        priority=spec["priority"],
        preempts=spec["preemptionPolicy"] != "Never" and "resourceClaims" not in spec,
        has_claim="resourceClaims" in spec,
        nominated=status.get("nominatedNodeName", ""),
        unschedulable=conditions.get("PodScheduled", {}).get("reason") == "Unschedulable",
        preempted="DisruptionTarget" in conditions,
        ready=conditions.get("Ready", {}).get("status") == "True",
        deleting="deletionTimestamp" in meta,
        ended=status["phase"] in ("Succeeded", "Failed"),
        job=labels.get(JOB, ""),
        app=labels.get("app", ""),
    )
    owners = (o for o in meta.get("ownerReferences", ()) if o["kind"] == "GPUPool")
    owner = next((each for each in owners if each.get("controller")), None)
    labelled = labels.get(names.MANAGED_BY) == names.MANAGER
    if owner and names.PREFETCH in meta.get("annotations", {}) and not record.gpus:
        return None  # the checks count only GPUs
    if owner and labelled and meta["namespace"] == names.DEFAULT_NAMESPACE:
        pin, workload = meta["annotations"][names.NODE], labels[names.WORKLOAD_LABEL]
        record = attrs.evolve(record, seed=_seed(spec["containers"][0]))
        return attrs.evolve(
            record, pin=pin, pool=owner["name"], pool_uid=owner["uid"], workload=workload
        )
    if node and not conditions:  # it named its node, whose kubelet may yet reject it
        record = attrs.evolve(record, node="", pin=node)
    return None if record.ended else record


def _is_rejected(pod: dict) -> bool:
    return pod["status"].get("message", "").startswith("Pod was rejected")


def _replica_set(replica_set: dict) -> Pod:
    spec = replica_set["spec"]["template"]["spec"]
    job, pin = _template(replica_set["metadata"], spec), spec.get("nodeName", "")
    count = replica_set["spec"]["replicas"]
    return attrs.evolve(job, job=job.name, count=count, pin=pin, names_node=bool(pin))


def _queued_job(workload: dict) -> Pod | None:
    (pod_set,), status = workload["spec"]["podSets"], workload.get("status", {})
    if "admission" in status:
        return None
    job = _template(workload["metadata"], pod_set["template"]["spec"])
    return attrs.evolve(
        job,
        job=job.name,
        count=pod_set["count"],
        queued=True,
        shares=pod_set["topologyRequest"]["required"],
        unschedulable=bool(status),
        hopeless=job.gpus * pod_set["count"] > QUOTAS[workload["spec"]["queueName"]],
    )


def _volume(volume: dict) -> tuple[str, str]:
    (term,) = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    (expression,) = term["matchExpressions"]
    return expression["key"], *expression["values"]


def _node(node: dict) -> Node:
    status, taints = node["status"], node.get("spec", {}).get("taints")
    ready = any((c["type"], c["status"]) == ("Ready", "True") for c in status["conditions"])
    in_slice = GPUS * (node["metadata"]["name"] in NODES)
    gpus = int(status["allocatable"].get(names.NVIDIA_GPU, in_slice))
    return Node(gpus, node["metadata"]["labels"], flapping=bool(taints) or not ready)


def read_workload(manifest: dict) -> Workload:
    spec = manifest["spec"]
    return Workload(spec["replicas"], spec["gpus"], names.QoS(spec["qos"]).priority, _seed(spec))


def _seed(holder: dict) -> str:
    return next((each for each in holder.get("args", ()) if each.startswith("--seed=")), "")


def _pool(pool: dict) -> Pool:
    meta, spec = pool["metadata"], pool["spec"]
    closed = {
        BRAKE: meta.get("annotations", {}).get(names.PAUSED) == "true",
        "inference is off": not spec["workloads"]["inference"],
        "there is a blackout": spec.get("schedule", {}).get("blackouts"),  # each covers the run
    }
    cap = spec.get("capacity", {}).get("maxGPUs", math.inf)
    return Pool(meta["uid"], cap, next((why for why in closed if closed[why]), ""))
