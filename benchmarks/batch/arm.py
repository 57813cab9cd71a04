"""One model with its own nodes, gateway and batch service, on the sandbox's control plane."""

import asyncio
import json
import re
from pathlib import Path

import aiohttp

from benchmarks.batch.engine import BYTES_IN_A_TOKEN
from tests.support import eventually, node, pool, workload

ENDPOINT = "/v1/completions"


def body_of(model, name, prompt_tokens, tokens):
    prompt = f"{name} ".ljust(prompt_tokens * BYTES_IN_A_TOKEN, "x")
    return {"model": model, "prompt": prompt, "max_tokens": tokens}


class Arm:
    def __init__(self, cluster, session: aiohttp.ClientSession, name, engines):
        self.cluster, self.session, self.name, self.engines = cluster, session, name, engines
        self.model = f"sandbox/{name}"
        self._made = []

    async def start(self, **settings):
        cluster, labels = self.cluster, {"arm": self.name}
        self.nodes = [f"{self.name}-{number}" for number in range(self.engines)]
        self._made = [
            *(node(name, 1, labels=labels) for name in self.nodes),
            pool(self.name, nodeSelector=labels),
            workload(self.name, self.engines, model=self.model, pool=self.name),
        ]
        await cluster.create(*self._made)
        self.pods = await cluster.lent(self.engines, workload=self.name)
        listen = f"127.0.0.1:{cluster.plane.processes.reserve_port('127.0.0.1')}"
        flag = f"--batch-url=http://{listen}/v1"
        self.gateway = await cluster.gateway(flag, overlay={"gateway": settings})
        self.url = self.gateway.urls["gateway"] + "/v1"
        self.service = cluster.daemon(
            "batch serve",
            f"--data-dir={cluster.plane.folder / self.name}",
            f"--gateway-url={self.url}",
            f"--listen={listen}",
        )
        await self.service.start()
        replicas = "gpupoold_gateway_replicas"
        await eventually(lambda: self.gateway.metric(replicas, model=self.model), self.engines)
        return self

    async def stop(self):
        await asyncio.gather(self.service.kill(), self.gateway.kill())
        await self.cluster.delete(self._made[-1])
        await self.cluster.lent(0, workload=self.name)

    async def call(self, method, path, **options):
        async with self.session.request(method, self.url + path, **options) as reply:
            reply.raise_for_status()
            return await reply.json()

    async def upload(self, sizes):
        """Takes the tokens of each line's prompt and answer, and returns the file."""
        path = self.cluster.plane.folder / f"{self.name}.jsonl"
        with path.open("w") as file:
            for number, size in enumerate(sizes):
                body = body_of(self.model, name := f"line-{number}", *size)
                line = {"custom_id": name, "method": "POST", "url": ENDPOINT, "body": body}
                file.write(json.dumps(line) + "\n")
        with path.open("rb") as file:
            return await self.call("POST", "/files", data={"purpose": "batch", "file": file})

    async def submit(self, file):
        fields = {"input_file_id": file["id"], "endpoint": ENDPOINT, "completion_window": "24h"}
        self.batch_id = (await self.call("POST", "/batches", json=fields))["id"]

    async def batch(self):
        return await self.call("GET", f"/batches/{self.batch_id}")

    async def until(self, condition):
        while not condition(batch := await self.batch()):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return batch

    async def ended(self):
        return await self.until(lambda each: each["status"] not in ("validating", "in_progress"))

    def peak_memory(self):
        """Of the service's present process, in MB."""
        status = Path(f"/proc/{self.service.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
