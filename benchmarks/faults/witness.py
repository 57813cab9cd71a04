"""Writes down every state of the cluster, from a watch on the sandbox's etcd.

A watch through the API server would lose events whenever that restarts, and would put pods, nodes
and pools in no common order.
"""

import asyncio
import base64
import json
import math
from contextlib import suppress
from datetime import datetime

import aiohttp
import attrs

from benchmarks.faults.history import History
from benchmarks.faults.world import BRAKE, Pod, Pool, World
from gpupoold.api import names

API_SERVER_FLAGS = {"storage-media-type": "application/json"}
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
        latest = int((await self._ask("kv/range", {"key": "AA=="}))["header"]["revision"])
        while self.revision < latest:  # noqa: ASYNC110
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
            case "minions":
                gpus = value and int(body()["status"]["allocatable"][names.NVIDIA_GPU])
                change = {"nodes": _put(world.nodes, name, gpus)}
            case "gpupools":
                change = {"pool": value and _pool(body())}
            case "inferenceworkloads":
                change = {"wanted": bool(value)}
            case "leases" if name == names.MANAGER and value:
                change = {"leader": body()["spec"].get("holderIdentity", "")}
            case _:
                return
        if attrs.evolve(world, **change) != world:
            self._history.worlds.append(attrs.evolve(world, revision=revision, **change))


def _put(items, name, value):
    return {key: each for key, each in {**items, name: value}.items() if each}


def _pod(pod: dict) -> Pod:
    meta, spec, status = pod["metadata"], pod["spec"], pod["status"]
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    owners = (o for o in meta.get("ownerReferences", ()) if o["kind"] == "GPUPool")
    owner = next((each["uid"] for each in owners if each.get("controller")), "")
    labelled = meta.get("labels", {}).get(names.MANAGED_BY) == names.MANAGER
    pin = spec.get("nodeSelector", {}).get("kubernetes.io/hostname", "")
    return Pod(
        name=meta["name"],
        gpus=int(spec["containers"][0]["resources"]["limits"][names.NVIDIA_GPU]),
        node=spec.get("nodeName", ""),
        pin=meta.get("annotations", {}).get(names.NODE, pin),
        pool=owner if labelled and meta["namespace"] == names.DEFAULT_NAMESPACE else "",
        created=datetime.fromisoformat(meta["creationTimestamp"]).timestamp(),
        grace=spec["terminationGracePeriodSeconds"],
        priority=spec["priority"],
        preempts=spec["preemptionPolicy"] != "Never",
        nominated=status.get("nominatedNodeName", ""),
        unschedulable=conditions.get("PodScheduled", {}).get("reason") == "Unschedulable",
        preempted="DisruptionTarget" in conditions,
        ready=conditions.get("Ready", {}).get("status") == "True",
        deleting="deletionTimestamp" in meta,
        ended=status["phase"] in ("Succeeded", "Failed"),
    )


def _pool(pool: dict) -> Pool:
    meta, spec = pool["metadata"], pool["spec"]
    closed = {
        BRAKE: meta.get("annotations", {}).get(names.PAUSED) == "true",
        "inference is off": not spec["workloads"]["inference"],
        "there is a blackout": spec.get("schedule", {}).get("blackouts"),  # each covers the run
    }
    cap = spec.get("capacity", {}).get("maxGPUs", math.inf)
    return Pool(meta["uid"], cap, next((why for why in closed if closed[why]), ""))
