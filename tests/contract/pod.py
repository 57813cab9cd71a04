"""A borrower's engine, started, probed and stopped as its rendered pod says, with no cluster."""

import asyncio
import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import aiohttp

from gpupoold.api.start import Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.objects.served_names import read_served_names
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.sandbox.devices import CLASS
from gpupoold.sandbox.engine_flags import engine_options
from gpupoold.sandbox.variables import environment
from tests.conftest import run_alone
from tests.gateway.rig import MODEL, Leashed
from tests.support.dra import DraWorld
from tests.support.workloads import node_record, pool_record, resolved

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALIAS, ADAPTER = "alias", "tuned"


def render(grace="10m", cache=True, **spec):
    workload = resolved(**{"model": WEIGHTS, "servedNames": [MODEL, ALIAS], **spec})
    # A claim, since a node's cache would refuse to fill a disk that has less than a fifth free.
    claim = {"enabled": True, "claimName": "models"} if cache else {}
    fields, node = {"preemption": {"gracePeriod": grace}, "cache": claim}, node_record()
    if workload.spec.shares_card:
        fields["deviceClassName"], node = CLASS, DraWorld(a=1).ledger.nodes["a"].node
    pool = pool_record(**fields)
    size = Sizer().size(workload, pool, node)
    return borrower_manifest(Start("chat-abc", workload, pool, node.name, size, None), 0)


class Pod:
    """A subclass has `start`, `sigterm`, `exited`, `kill`, and three ways to pace its model.

    It takes no step after `hold`, goes slowly after `crawl`, and runs freely after `release`.
    """

    def __init__(self, **spec):
        self.manifest = render(**spec)
        self.container = self.manifest["spec"]["containers"][0]
        self.ip = "127.{}.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 3))
        self.port = self.container["ports"][0]["containerPort"]
        self.env = environment(self.container, self.ip)
        self.env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.defpath))

    def session(self):
        return aiohttp.ClientSession(f"http://{self.ip}:{self.port}")

    async def execute(self, command):
        child = await asyncio.create_subprocess_exec(*command, env=self.env, stderr=PIPE)
        _, errors = await child.communicate()
        return child.returncode, errors.decode().strip()

    async def startup_probe(self):
        return await self.execute(self.container["startupProbe"]["exec"]["command"])

    async def readiness_probe(self):
        """The status, or None if nothing answers."""
        try:
            async with self.session() as http:
                return (await http.get(self.container["readinessProbe"]["httpGet"]["path"])).status
        except aiohttp.ClientError:
            return None

    async def pre_stop(self, grace=None):
        container = render(grace)["spec"]["containers"][0] if grace else self.container
        return await self.execute(container["lifecycle"]["preStop"]["exec"]["command"])

    async def delete(self):
        await self.pre_stop()
        self.sigterm()
        await self.exited()

    def lend(self, rig):
        served = read_served_names(self.manifest["metadata"]["annotations"])
        rig.lend(self, self.ip)
        rig.change(self, address=f"{self.ip}:{self.port}", served_names=served)


class SimulatedPod(Pod):
    def __init__(self, adapter=False, args=(), **spec):
        adapters = ["--lora-modules", f"{ADAPTER}=/adapter"] if adapter else []
        super().__init__(args=[*adapters, *args], **spec)
        options = engine_options(self.container, self.manifest["metadata"]["annotations"])
        engine = self._engine = Leashed(**options)
        self.exited, self.kill, self.release = engine.exited, engine.kill, engine.allow

    async def start(self):
        await self._engine.start(self.ip, self.port)

    def hold(self):
        self._engine.allow(0)

    def crawl(self):
        self._engine.allow(3)

    def sigterm(self):
        self._engine.sigterm()


@contextmanager
def kept_running(pod):
    """For a fixture that outlasts each test's event loop."""
    try:
        run_alone(pod.start())
        yield pod
    finally:
        run_alone(pod.kill())
