"""The sandbox as a test sees it: the real commands, and short ways to read the outcome."""

import asyncio
import json
import os
import sys
from functools import partial
from subprocess import PIPE, CompletedProcess

import pytest

from gpupoold.api import names
from gpupoold.kube.client import ApiError
from gpupoold.sandbox.cluster import Cluster, collection_of
from gpupoold.sandbox.daemon import ANY_PORT
from tests.support import NAMESPACE, eventually, tenant
from tests.support.audit import audit_log
from tests.support.chart import GATEWAY, OPERATOR, OPERATOR_USER


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def is_draining(pod):
    return "deletionTimestamp" in pod["metadata"]


def is_borrower(pod):
    meta = pod["metadata"]
    return (
        meta["namespace"] == NAMESPACE
        and meta.get("labels", {}).get(names.MANAGED_BY) == names.MANAGER
        and any(
            owner["kind"] == "GPUPool" and owner.get("controller")
            for owner in meta.get("ownerReferences", ())
        )
    )


def is_trespass(write):
    """Whether a write, granted or not, was to a node or to a pod that is not a borrower."""
    if write.resource != "pods":
        return write.resource == "nodes"
    if write.namespace != NAMESPACE or write.subresource or write.verb not in ("create", "delete"):
        return True
    # A webhook can take the labels and the owner off a pod of ours, but not this.
    return write.granted and not (
        is_borrower(write.response)
        or write.response["spec"].get("priorityClassName", "").startswith("gpupoold-")
    )


class Testbed(Cluster):
    __test__ = False

    async def create(self, *manifests):
        """Admission learns of a new PriorityClass from a watch, so a pod can be too early."""
        for each in manifests:
            created = await super().create(each)
            if each["kind"] == "PriorityClass":
                await eventually(partial(self._admits, each["metadata"]["name"]))
        return created

    async def _admits(self, priority_class):
        pod = tenant("probe", priorityClassName=priority_class)
        try:
            await self._call("POST", collection_of(pod), pod, query={"dryRun": "All"})
        except ApiError as error:
            return "no PriorityClass" not in str(error)
        return True

    def check(self):
        super().check()
        for daemon in self.daemons:
            if (start := daemon.output.find("Traceback")) >= 0:
                traceback = daemon.output[start : start + 8000].replace("\\n", "\n")
                pytest.fail(f"{daemon.name} logged: {traceback}", pytrace=False)

    async def events(self, reason, kind="GPUPool"):
        selector = f"involvedObject.kind={kind},reason={reason}"
        return await self.items("v1", "Event", fieldSelector=selector)

    async def operator(self, *flags, overlay=None, elect=False, kubeconfig=None, **options):
        """Starts `gpupoold run` with the chart's rights. `elect` turns leader election on."""
        flags += ("--kubeconfig", kubeconfig or await self.kubeconfig_of(OPERATOR))
        flags += () if elect else ("--no-leader-elect",)
        return await self.start("run", *flags, overlay=overlay, **options)

    async def gateway(self, *flags, kubeconfig=None, **options):
        """Starts `gpupoold gateway` with the chart's rights, at `.urls["gateway"]`."""
        flags += ("--kubeconfig", kubeconfig or await self.kubeconfig_of(GATEWAY))
        return await self.start("gateway", "--listen", ANY_PORT, *flags, **options)

    async def start(self, command, *flags, overlay=None, env=None, wait=True, program=None):
        """`overlay` is written to a --config-dir. With `wait`, returns once /readyz is 200.

        `program` is a command line to run in place of `python -m gpupoold`.
        """
        daemon = self.daemon(command, *flags, env=env or {})
        if program:
            daemon.command[: daemon.command.index(command)] = program
        if overlay is not None:
            folder = daemon.log.with_suffix(".config")
            folder.mkdir(exist_ok=True)
            (folder / "test.yaml").write_text(json.dumps(overlay))
            daemon.command += ["--config-dir", str(folder)]
        daemon.spawn()
        if wait:
            await daemon.ready()
        return daemon

    async def cli(self, *arguments, stdin=""):
        """Runs a `gpupoold` command to its end, as the administrator."""
        return await self._run([sys.executable, "-m", "gpupoold", *arguments], stdin)

    async def kubectl(self, *arguments, stdin=""):
        cache = f"--cache-dir={self.plane.folder / 'kubectl'}"
        return await self._run([self.plane.binaries / "kubectl", cache, *arguments], stdin)

    async def _run(self, command, stdin):
        env = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
        env["KUBECONFIG"] = str(self.plane.kubeconfig)
        child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env
        )
        out, err = await child.communicate(stdin.encode())
        return CompletedProcess(command, child.returncode, out.decode(), err.decode())

    async def condition(self, manifest, kind="Ready"):
        conditions = (await self.status(manifest)).get("conditions", ())
        return next((each for each in conditions if each["type"] == kind), {})

    async def borrowers(self, *, workload=None, pool=None, node=None):
        """All of them, pending and draining too, by name."""
        labels = {names.WORKLOAD_LABEL: workload, names.POOL_LABEL: pool}
        selector = ",".join(f"{key}={value}" for key, value in labels.items() if value)
        pods = await self.items("v1", "Pod", NAMESPACE, labelSelector=selector)
        return [p for p in pods if is_borrower(p) and node in (None, p["spec"].get("nodeName"))]

    async def lent(self, count, **which):
        """Waits until there are exactly `count` borrowers, all ready, and returns them."""
        found = []

        async def tally():
            found[:] = await self.borrowers(**which)
            ready = sum(is_ready(pod) and not is_draining(pod) for pod in found)
            return {"borrowers": len(found), "ready": ready}

        await eventually(tally, {"borrowers": count, "ready": count})
        return found

    async def running(self, pod):
        """Waits until the pod runs, and returns the name of its node."""

        async def phase():
            return (await self.status(pod))["phase"]

        await eventually(phase, "Running")
        return (await self.get(pod))["spec"]["nodeName"]

    async def unschedulable(self, pod):
        """Waits for the scheduler to say so."""

        async def verdict():
            return (await self.condition(pod, "PodScheduled"))["reason"]

        await eventually(verdict, "Unschedulable")

    async def gone(self, manifest):
        await eventually(lambda: self.get(manifest), None)

    def operator_writes(self, **fields):
        return audit_log(self.plane).writes(user=OPERATOR_USER, **fields)

    def drains(self):
        """The operator's own granted deletes, in order. The scheduler's victims are not here."""
        return [w for w in self.operator_writes(verb="delete", resource="pods") if w.granted]

    def trespasses(self):
        return [write for write in self.operator_writes() if is_trespass(write)]
