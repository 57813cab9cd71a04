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
from gpupoold.sandbox.audit import POLICY, AuditLog
from gpupoold.sandbox.processes import ProcessGroup, Program

LOOPBACK = "127.0.0.1"
# Each may do anything. They differ so that the audit log tells who wrote.
_USERS = ("admin", "scheduler", "kubelet", "gpupoold")
_PATIENCE = 180
# Each waits for work of the controller manager, which does not run here: a default service
# account, taking the not-ready taint off, taking a finalizer off.
_NEEDS_CONTROLLERS = "ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection"


def most_allocated(resource: str) -> dict[str, Any]:
    """A scheduler configuration that packs pods, as GPU clusters commonly do."""
    strategy = {"type": "MostAllocated", "resources": [{"name": resource, "weight": 1}]}
    return {
        "profiles": [
            {
                "plugins": {"score": {"disabled": [{"name": "NodeResourcesBalancedAllocation"}]}},
                "pluginConfig": [
                    {"name": "NodeResourcesFit", "args": {"scoringStrategy": strategy}}
                ],
            }
        ]
    }


class Server(Program):
    """A part of the control plane. It keeps its port and its data when started again."""

    def __init__(
        self, processes: ProcessGroup, program: Path, flags: Mapping[str, object], health: str
    ) -> None:
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        super().__init__(processes, program.name, [str(program), *arguments])
        self._health = health

    async def ready(self) -> None:
        async with aiohttp.ClientSession() as session:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while self.running:
                        with suppress(aiohttp.ClientError):
                            async with session.get(self._health, ssl=False) as response:
                                # An older scheduler has no /readyz.
                                if response.ok or response.status == 404:
                                    return
                        await asyncio.sleep(0.1)
        raise self.failure("did not start")


class ControlPlane:
    """Belongs to no event loop, so that one can serve many tests.

    `scheduler` is merged into the KubeSchedulerConfiguration, `apiserver_flags` into the flags.
    """

    def __init__(
        self,
        binaries: Path,
        *,
        host: str = LOOPBACK,
        port: int = 0,
        scheduler: Mapping[str, Any] = {},
        apiserver_flags: Mapping[str, object] = {},
    ) -> None:
        self.binaries = binaries
        self.processes = processes = ProcessGroup()
        self.folder = folder = processes.folder
        self.tokens = {user: secrets.token_hex(16) for user in _USERS}
        self.ca_file = folder / "apiserver.crt"  # the API server writes it, with its own CA
        self.service_account_key = self._write("service-accounts.key", _private_key())
        self.audit = AuditLog(folder / "audit.log")
        port, scheduler_port = (
            port or processes.reserve_port(host),
            processes.reserve_port(LOOPBACK),
        )
        etcd, peer = (f"http://{LOOPBACK}:{processes.reserve_port(LOOPBACK)}" for _ in range(2))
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
            "service-account-key-file": self.service_account_key,
            "service-account-signing-key-file": self.service_account_key,
            "disable-admission-plugins": _NEEDS_CONTROLLERS,
            "audit-policy-file": self._write("audit-policy.json", json.dumps(POLICY)),
            "audit-log-path": self.audit.path,
            "audit-log-maxsize": 1 << 20,  # MB: never rotated
            **apiserver_flags,
        }
        scheduler_flags = {
            "config": self._write_scheduler_config(scheduler),
            "bind-address": LOOPBACK,
            "secure-port": scheduler_port,
            "tls-cert-file": self.ca_file,
            "tls-private-key-file": folder / "apiserver.key",
        }
        self.etcd = Server(processes, binaries / "etcd", etcd_flags, f"{etcd}/health")
        self.apiserver = Server(processes, binaries / "kube-apiserver", flags, f"{self.url}/readyz")
        self.scheduler = Server(
            processes,
            binaries / "kube-scheduler",
            scheduler_flags,
            f"https://{LOOPBACK}:{scheduler_port}/readyz",
        )
        self.servers = (self.etcd, self.apiserver, self.scheduler)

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
        """With another configuration, or else with the first."""
        self._write_scheduler_config(self._scheduler_config if config is None else config)
        await self.scheduler.restart()

    def kubeconfig_for(self, user: str, token: str = "", *, server: str = "") -> Path:
        """Writes the user's kubeconfig. One who is not in `tokens` must bring a token."""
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
