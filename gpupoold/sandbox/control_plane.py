"""A real etcd, kube-apiserver and kube-scheduler on loopback."""

import asyncio
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import aiohttp
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.sandbox.processes import ProcessGroup, Program

LOOPBACK = "127.0.0.1"
# All of these may do anything. They differ so that the audit log shows who wrote.
_USERS = ("admin", "scheduler", "kubelet", "gpupoold")
_START_TIMEOUT = 180
# These admission plugins would wait for the controller manager, which does not run here.
_NEEDS_CONTROLLERS = "ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection"
# They make claims from templates, deallocate them, and delete them along with their pods.
DRA_CONTROLLERS = "resourceclaim-controller", "garbage-collector-controller"
_DRA_GATES = "DRADeviceTaints=true,DRAPartitionableDevices=true,DRAExtendedResource=true"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "omitManagedFields": True,
    "rules": [
        {"level": "None", "verbs": ["get", "list", "watch"]},
        {"level": "None", "users": ["system:apiserver", "kubelet"]},
        {"level": "Metadata", "users": ["admin"]},
        {"level": "RequestResponse"},
    ],
}


class Server(Program):
    """A part of the control plane. It keeps its port and its data when started again."""

    def __init__(
        self, group: ProcessGroup, program: Path, flags: Mapping[str, object], health: str
    ) -> None:
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        super().__init__(group, program.name, [str(program), *arguments])
        self._health = health

    async def ready(self) -> None:
        async with aiohttp.ClientSession() as session:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_TIMEOUT):
                    while self.running:
                        with suppress(aiohttp.ClientError):
                            async with session.get(self._health, ssl=False) as response:
                                # An older scheduler has no /readyz.
                                if response.ok or response.status == 404:
                                    return
                        await asyncio.sleep(0.1)
        raise self.failure("did not start")


class ControlPlane:
    """It belongs to no event loop, so one control plane can serve many tests.

    `scheduler` is merged into the KubeSchedulerConfiguration, `apiserver_flags` into the flags.
    With `dra`, the controllers that claims need run too, and DRA's newer features are on.
    """

    def __init__(
        self,
        binaries: Path,
        *,
        host: str = LOOPBACK,
        port: int = 0,
        scheduler: Mapping[str, Any] = {},
        apiserver_flags: Mapping[str, object] = {},
        dra: bool = False,
    ) -> None:
        self._gates = {"feature-gates": _DRA_GATES} if dra else {}
        self.binaries = binaries
        self.processes = group = ProcessGroup()
        self.folder = folder = group.folder
        self.tokens = {user: secrets.token_hex(16) for user in _USERS}
        self.ca_file = folder / "apiserver.crt"  # the API server writes it, with its own CA
        account_key = self._write("service-accounts.key", _private_key())
        self.audit_file = folder / "audit.log"
        port, scheduler_port = (port or group.reserve_port(host), group.reserve_port(LOOPBACK))
        etcd, peer = (f"http://{LOOPBACK}:{group.reserve_port(LOOPBACK)}" for _ in range(2))
        self.url = f"https://{host}:{port}"
        self.kubeconfig = self.kubeconfig_for("admin")
        self._scheduler_config = scheduler

        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "heartbeat-interval": 20,  # a lone member still waits out one election
            "election-timeout": 100,
            "quota-backend-bytes": 8 << 30,
            "unsafe-no-fsync": "true",
        }
        users = "".join(
            f"{token},{user},{user},system:masters\n" for user, token in self.tokens.items()
        )
        flags = {
            "etcd-servers": etcd,
            "bind-address": host,
            "advertise-address": host,
            "secure-port": port,
            "cert-dir": folder,
            "endpoint-reconciler-type": "none",  # the others refuse a loopback address
            "service-cluster-ip-range": "10.96.0.0/16",
            "authorization-mode": "RBAC",
            "token-auth-file": self._write("tokens.csv", users),
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": account_key,
            "service-account-signing-key-file": account_key,
            "disable-admission-plugins": _NEEDS_CONTROLLERS,
            "audit-policy-file": self._write("audit-policy.json", json.dumps(_AUDIT_POLICY)),
            "audit-log-path": self.audit_file,
            "audit-log-maxsize": 1 << 20,  # MB: never rotated
            **self._gates,
            **({"runtime-config": "resource.k8s.io/v1alpha3=true"} if dra else {}),
            **apiserver_flags,
        }
        scheduler_flags = {
            "config": self._write_scheduler_config(scheduler),
            "bind-address": LOOPBACK,
            "secure-port": scheduler_port,
            "tls-cert-file": self.ca_file,
            "tls-private-key-file": folder / "apiserver.key",
            **self._gates,
        }
        self.etcd = Server(group, binaries / "etcd", etcd_flags, f"{etcd}/health")
        self.apiserver = Server(group, binaries / "kube-apiserver", flags, f"{self.url}/readyz")
        readyz = f"https://{LOOPBACK}:{scheduler_port}/readyz"
        self.scheduler = Server(group, binaries / "kube-scheduler", scheduler_flags, readyz)
        self.servers = [self.etcd, self.apiserver, self.scheduler]
        if dra:
            self.servers.append(self.controller_manager(*DRA_CONTROLLERS, qps=2000))

    def controller_manager(
        self, *controllers: str, qps: int, flags: Mapping[str, object] = {}
    ) -> Server:
        """Not yet started."""
        port = self.processes.reserve_port(LOOPBACK)
        flags = {
            "controllers": ",".join(controllers),
            "kubeconfig": self.kubeconfig,
            "leader-elect": "false",
            "bind-address": LOOPBACK,
            "secure-port": port,
            "tls-cert-file": self.ca_file,
            "tls-private-key-file": self.folder / "apiserver.key",
            "kube-api-qps": qps,
            "kube-api-burst": 2 * qps + 2,
            **self._gates,
            **flags,
        }
        program = self.binaries / "kube-controller-manager"
        return Server(self.processes, program, flags, f"https://{LOOPBACK}:{port}/healthz")

    async def __aenter__(self) -> Self:
        try:
            for server in self.servers:
                await server.start()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.processes.close()

    async def restart_scheduler(self, config: Mapping[str, Any] | None = None) -> None:
        """Without `config`, it goes back to the first configuration."""
        self._write_scheduler_config(self._scheduler_config if config is None else config)
        await self.scheduler.restart()

    def kubeconfig_for(self, user: str, token: str = "", *, server: str = "") -> Path:
        """Writes the user's kubeconfig. A user who is not in `tokens` needs `token`."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.ca_file)}
        context = {"cluster": "sandbox", "user": user, "namespace": DEFAULT_NAMESPACE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self.tokens[user]}}],
            "contexts": [{"name": "sandbox", "context": context}],
        }
        port = cluster["server"].rpartition(":")[2]
        return self._write(f"{user}-{port}.kubeconfig", json.dumps(config))

    def _write_scheduler_config(self, config: Mapping[str, Any]) -> Path:
        # The default of 50 requests a second would hold back a compressed replay.
        client = {"kubeconfig": str(self.kubeconfig_for("scheduler")), "qps": 2000, "burst": 2000}
        defaults = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": client,
            "leaderElection": {"leaderElect": False},
        }
        return self._write("scheduler.json", json.dumps({**defaults, **config}))

    def _write(self, name: str, text: str) -> Path:
        draft = self.folder / f"{name}.new"  # a running program may be reading the file
        draft.write_text(text)
        return draft.replace(self.folder / name)


def _private_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    ).decode()
