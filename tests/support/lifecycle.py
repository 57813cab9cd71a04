"""Starts a control plane once, and hands it to each test as good as new."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

from gpupoold.kube.client import ApiError, path_of
from gpupoold.sandbox.cluster import base_manifests, path_to
from gpupoold.sandbox.control_plane import ControlPlane
from tests.support.audit import audit_log
from tests.support.chart import rbac_manifests
from tests.support.cluster import Testbed
from tests.support.waiting import ALARMS

SPEED = 20
_ALWAYS_EMPTIED = ("pods", "nodes", "events")


def _baseline(plane):
    return [*base_manifests(), *rbac_manifests(plane.binaries)]


async def new_plane(binaries, **options):
    plane = await ControlPlane(binaries, **options).__aenter__()
    async with Testbed.on(plane) as cluster:
        await cluster.create(*_baseline(plane))
    audit_log(plane).forget()
    return plane


@asynccontextmanager
async def testbed(plane):
    """Afterwards, checks what must hold in every test, and undoes what this one did."""
    pids = [server.pid for server in plane.servers]
    try:
        async with Testbed.on(plane, speed=SPEED) as cluster:
            ALARMS.append(cluster.check)
            try:
                yield cluster
            finally:
                ALARMS.remove(cluster.check)
                for daemon in cluster.daemons:
                    _print_tail(daemon)
        assert not cluster.trespasses(), "the operator wrote to a tenant or a node"
    finally:
        await _revive(plane, pids)
        async with Testbed.on(plane, label_selector="no-such-label") as janitor:
            await _wipe(janitor)
        audit_log(plane).forget()


def _print_tail(daemon):
    """pytest shows it only after a failure."""
    tail = "\n".join(daemon.output.splitlines()[-40:]).replace("\\n", "\n")
    print(f"--- end of the log of {daemon.name} ---\n{tail}")


async def _revive(plane, pids):
    for server in plane.servers:
        server.signal(signal.SIGCONT)
    if pids != [server.pid for server in plane.servers if server.running]:
        for server in (plane.etcd, plane.apiserver):
            await (server.ready() if server.running else server.start())
        await plane.restart_scheduler()  # else its watches could still be backing off


async def _wipe(cluster):
    """The audit log tells what there is to undo. Namespaces stay: nothing here can end one."""
    writes = [
        w for w in audit_log(cluster.plane).writes() if w.granted and w.subresource != "token"
    ]
    doomed = set()
    for write in writes:
        if write.code == 201 and not write.subresource and write.resource != "namespaces":
            name = "" if write.resource in _ALWAYS_EMPTIED else write.name
            doomed.add(path_of(write.api_version, write.resource, write.namespace, name))
    touched = {(write.resource, write.name) for write in writes}
    spoiled = [m for m in _baseline(cluster.plane) if tuple(path_to(m).split("/")[-2:]) in touched]
    doomed |= {path_to(manifest) for manifest in spoiled if manifest["kind"] != "Namespace"}
    # Policies and webhooks go first, since they may forbid the rest.
    first = {path for path in doomed if "admissionregistration" in path}
    for paths in (first, doomed - first):
        await asyncio.gather(*(_remove(cluster.client, path) for path in paths))
    for manifest in spoiled:
        if manifest["kind"] == "Namespace":
            await cluster.client.call("PUT", path_to(manifest), manifest)
        else:
            await cluster.create(manifest)


async def _remove(client, path):
    """Deletes an object or a collection, finalizers or not, and returns once it has gone."""
    try:
        while True:
            await client.call("DELETE", path, {"gracePeriodSeconds": 0}, timeout=120)
            left = await client.get(path)
            if left.get("items") == []:
                return
            for item in left.get("items", [left]):
                if item["metadata"].get("finalizers") and "customresourcedefinitions" not in path:
                    own = path if item is left else f"{path}/{item['metadata']['name']}"
                    with suppress(ApiError):
                        await client.patch(own, {"metadata": {"finalizers": None}})
            await asyncio.sleep(0.02)
    except ApiError as error:
        if error.status not in (404, 405):  # 405: a review, which is never stored
            raise
