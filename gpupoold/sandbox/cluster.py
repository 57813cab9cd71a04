"""A control plane with gpupoold's resources installed and simulated kubelets at work."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from gpupoold.api import Json, names
from gpupoold.api.resources.crds import cluster_manifests
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.sandbox import objects
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.kubelets import Kubelets

NAMESPACE = names.DEFAULT_NAMESPACE
_CLUSTER_WIDE = (
    "Namespace",
    "Node",
    "PriorityClass",
    "RuntimeClass",
    "CustomResourceDefinition",
    "ClusterRole",
    "ClusterRoleBinding",
    "PersistentVolume",
    "StorageClass",
    "DeviceClass",
    "DeviceTaintRule",
    "ResourceSlice",
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
)
_TIMEOUT = 60.0  # the API server shares this machine, which may be busy


def base_manifests() -> list[Json]:
    return [objects.namespace(NAMESPACE), objects.NEVER_PREEMPTS, *cluster_manifests()]


def collection_of(manifest: Json) -> str:
    kind = manifest["kind"]
    plural = kind.lower().removesuffix("y") + {"s": "es", "y": "ies"}.get(kind[-1], "s")
    namespace = "" if kind in _CLUSTER_WIDE else manifest["metadata"].get("namespace", NAMESPACE)
    return path_of(manifest["apiVersion"], plural, namespace)


def path_to(manifest: Json) -> str:
    return f"{collection_of(manifest)}/{manifest['metadata']['name']}"


class Cluster:
    """Acts as the administrator. An object is named by its manifest, as built or as returned."""

    def __init__(self, plane: ControlPlane, client: Client, kubelets: Kubelets) -> None:
        self.plane = plane
        self.client = client
        self.kubelets = kubelets
        self.daemons: list[Daemon] = []
        self._call = partial(client.call, timeout=_TIMEOUT)
        self._simulation = asyncio.create_task(kubelets.run())

    @classmethod
    @asynccontextmanager
    async def on(
        cls, plane: ControlPlane, *, speed: float = 1, label_selector: str = ""
    ) -> AsyncIterator[Self]:
        """Runs the kubelets, for every pod or for those selected. Daemons end with the block."""
        async with (
            Client.connect(plane.kubeconfig) as client,
            Client.connect(plane.kubeconfig_for("kubelet")) as kubelet,
        ):
            cluster = cls(plane, client, Kubelets(kubelet, plane.processes, speed, label_selector))
            try:
                yield cluster
            finally:
                for daemon in cluster.daemons:
                    await daemon.kill()
                cluster._simulation.cancel()
                await asyncio.wait([cluster._simulation])
                cluster.check()

    def check(self) -> None:
        """Raises whatever has stopped the kubelets."""
        if self._simulation.done() and not self._simulation.cancelled():
            self._simulation.result()

    async def install(self) -> None:
        """Creates gpupoold's namespace, CRDs and PriorityClasses."""
        await self.create(*base_manifests())

    async def create(self, *manifests: Json) -> Json:
        """Creates them in order, refusing unknown fields as kubectl does. Returns the last."""
        post = partial(self._call, "POST", query={"fieldValidation": "Strict"})
        created = [await post(collection_of(each), each) for each in manifests]
        for definition in created:
            if definition["kind"] == "CustomResourceDefinition":
                await self._served(definition["spec"])
        return created[-1]

    async def get(self, manifest: Json) -> Json | None:
        try:
            return await self._call("GET", path_to(manifest))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def status(self, manifest: Json) -> Json:
        return dict((await self.get(manifest) or {}).get("status", {}))

    async def patch(self, manifest: Json, **patch: Any) -> Json:
        """A merge patch, as in `patch(pool, spec={...})`. A `status` is patched on its own."""
        return await self._call("PATCH", path_to(manifest) + "/status" * ("status" in patch), patch)

    async def delete(self, manifest: Json, grace: int | None = None) -> None:
        await self._call("DELETE", path_to(manifest), {"gracePeriodSeconds": grace})

    async def items(
        self, api_version: str, kind: str, namespace: str = "", **query: str
    ) -> list[Json]:
        head = {"apiVersion": api_version, "kind": kind}
        path = collection_of({**head, "metadata": {"namespace": namespace}})
        page = await self._call("GET", path, query=query)
        return [{**head, **item} for item in page["items"]]

    async def token(self, account: str) -> str:
        path = path_of("v1", "serviceaccounts", NAMESPACE, account)
        granted = await self._call("POST", f"{path}/token", {"spec": {"expirationSeconds": 86400}})
        return str(granted["status"]["token"])

    async def kubeconfig_of(self, account: str) -> Path:
        return self.plane.kubeconfig_for(account, await self.token(account))

    def daemon(self, command: str, *flags: object, env: Mapping[str, str] = {}) -> Daemon:
        """`gpupoold COMMAND`, not yet started, with its probes on a free port."""
        arguments = [*command.split(), "--http-address", ANY_PORT, *map(str, flags)]
        name = f"{arguments[0]}-{len(self.daemons)}"
        daemon = Daemon(self.plane.processes, name, arguments, env)
        daemon.log.write_bytes(b"")
        self.daemons.append(daemon)
        return daemon

    async def _served(self, definition: Json) -> None:
        version = next(each["name"] for each in definition["versions"] if each["served"])
        path = path_of(f"{definition['group']}/{version}", definition["names"]["plural"])
        async with asyncio.timeout(_TIMEOUT):
            while True:
                with suppress(ApiError):
                    await self.client.get(path)
                    return
                await asyncio.sleep(0.02)
