"""The system under test: two operators, each behind its own proxy, a gateway and perhaps a hub."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import attrs
import structlog

from benchmarks.faults import launcher
from benchmarks.faults.history import Fault, History, Read
from benchmarks.faults.owner import MODEL, NODES, Owner
from benchmarks.faults.witness import API_SERVER_FLAGS, Witness
from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import LOOPBACK, ControlPlane
from gpupoold.sandbox.daemon import Daemon
from gpupoold.sandbox.engine import SimulatedEngine
from tests.support.chart import GATEWAY, OPERATOR, rbac_manifests
from tests.support.proxy import Call, Proxy

log = structlog.get_logger(__name__)

LEASE_SECONDS = 5
_ACCOUNTS = ("operator-a", "operator-b")  # one each, so that the audit log tells them apart
_KUBELET_SPEED = 5


@attrs.frozen
class Replica:
    account: str
    daemon: Daemon
    proxy: Proxy
    clock_file: Path

    @property
    def user(self) -> str:
        return _user(self.account)

    def spawn(self) -> None:
        with self.daemon.log.open("a") as output:
            output.write('\n{"event": "starting"}\n')
        self.daemon.spawn()

    def state(self) -> str:
        """The last of these events in its log."""
        output, states = self.daemon.output, ("starting", "listening", "leading", "standing by")
        last = max(states, key=lambda state: output.rfind(f'"event": "{state}"'))
        return last if self.daemon.running else "starting"


@attrs.define
class Rig:
    cluster: Cluster
    owner: Owner
    witness: Witness
    history: History
    operators: list[Replica]
    gateway: Daemon
    hub: Daemon | None
    gateway_url: str
    patience: float
    gateway_since: float = math.inf  # when it was last ready; infinite while it restarts

    async def until(self, probe: Callable[[], object], seconds: float | None = None) -> bool:
        """Whether `probe`, which may be asynchronous, came true in time."""
        deadline = time.monotonic() + (seconds or self.patience)
        while True:
            outcome = probe()
            if await outcome if isinstance(outcome, Awaitable) else outcome:
                return True
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.05)

    def leader(self) -> Replica | None:
        """By their logs. It only aims the faults: the checker goes by the Lease."""
        return next((each for each in self.operators if each.state() == "leading"), None)

    def note(self, kind: str, began: float, hit: bool) -> None:
        self.history.faults.append(Fault(kind, began, time.time(), hit))
        log.info(kind, hit=hit, took=round(time.time() - began, 1), revision=self.witness.revision)

    def crashes(self) -> list[str]:
        return [each.name for each in self.cluster.daemons if "Traceback" in each.output]


def _user(account: str) -> str:
    return f"system:serviceaccount:{DEFAULT_NAMESPACE}:{account}"


@asynccontextmanager
async def assemble(
    binaries: Path, *, remote: bool, patience: float, sabotage: Sequence[str] = ()
) -> AsyncIterator[Rig]:
    plane = ControlPlane(binaries, apiserver_flags=API_SERVER_FLAGS)
    plane.etcd.command.remove("--unsafe-no-fsync=true")  # it is going to be killed
    etcd = next(flag for flag in plane.etcd.command if flag.startswith("--listen-client-urls"))
    history = History(operators=frozenset(map(_user, _ACCOUNTS)), hub=remote)
    witness = Witness(etcd.partition("=")[2], history)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(plane)
        proxies = [await stack.enter_async_context(Proxy(plane)) for _ in _ACCOUNTS]
        cluster = await stack.enter_async_context(Cluster.on(plane, speed=_KUBELET_SPEED))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(witness.run()).cancel)
        cluster.kubelets.engines = lambda pod: _Engine(pod.metadata.name, history)
        await cluster.install()
        await cluster.create(*_rights(binaries))
        owner = Owner(cluster, witness, embedded=not remote)
        await owner.open()

        hub, flags = _hub(cluster) if remote else (None, ())
        env = {launcher.SABOTAGE: " ".join(sabotage)}
        operators = []
        for account, proxy in zip(_ACCOUNTS, proxies, strict=True):
            clock_file = plane.folder / f"{account}.clock"
            clock_file.write_text("0")
            kubeconfig = proxy.kubeconfig(await cluster.token(account))
            own = "--kubeconfig", kubeconfig, "--lease-duration", f"{LEASE_SECONDS}s", *flags
            daemon = _launch(cluster, "run", *own, **env, **{launcher.CLOCK_FILE: str(clock_file)})
            operators.append(Replica(account, daemon, proxy, clock_file))
            _note_calls(operators[-1], witness, history)
        address = f"{LOOPBACK}:{plane.processes.reserve_port(LOOPBACK)}"
        own = "--kubeconfig", await cluster.kubeconfig_of(GATEWAY), "--listen", address
        gateway = _launch(cluster, "gateway", *own, **env)
        await asyncio.gather(*(daemon.start() for daemon in cluster.daemons))
        url = f"http://{address}"
        yield Rig(
            cluster, owner, witness, history, operators, gateway, hub, url, patience, time.time()
        )


def _rights(binaries: Path) -> list[dict]:
    """The chart's, with its operator's account replaced by ours."""
    subjects = [
        {"kind": "ServiceAccount", "name": name, "namespace": DEFAULT_NAMESPACE}
        for name in _ACCOUNTS
    ]
    manifests = [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
        for name in _ACCOUNTS
    ]
    for manifest in rbac_manifests(binaries):
        ours = any(subject["name"] == OPERATOR for subject in manifest.get("subjects", ()))
        manifests.append({**manifest, "subjects": subjects} if ours else manifest)
    return manifests


def _hub(cluster: Cluster) -> tuple[Daemon, tuple[object, ...]]:
    """The daemon, and the flags that put an operator under it."""
    folder, token = cluster.plane.folder / "hub", secrets.token_hex(16)
    folder.mkdir()
    workloads = {"chat": {"model": MODEL, "replicas": sum(NODES.values())}}
    config = {"hub": {"workloads": workloads, "clusters": {"here": {"tokens": [token]}}}}
    (folder / "hub.yaml").write_text(json.dumps(config))
    (folder / "token").write_text(token)
    address = f"{LOOPBACK}:{cluster.plane.processes.reserve_port(LOOPBACK)}"
    flags = {
        "control-plane-url": f"http://{address}",
        "control-plane-token-file": folder / "token",
        "cluster-name": "here",
        "allow-model": MODEL,
        "sync-interval": "1s",
    }
    hub = cluster.daemon("hub", "--config-dir", folder, "--listen", address)
    return hub, tuple(f"--{flag}={value}" for flag, value in flags.items())


def _launch(cluster: Cluster, *arguments: object, **env: str) -> Daemon:
    daemon = cluster.daemon(*arguments, env={**env, "PYTHONPATH": str(Path(__file__).parents[2])})
    daemon.command[daemon.command.index("gpupoold")] = launcher.__name__
    return daemon


def _note_calls(replica: Replica, witness: Witness, history: History) -> None:
    def note(call: Call) -> bool:
        if call.method == "GET" and call.path.endswith("/gpupools/pool"):
            history.reads.append(Read(replica.user, time.time(), witness.revision))
        elif call.method == "POST" and call.path.endswith("/pods"):
            history.posts.append((replica.user, time.time()))
        return False

    replica.proxy.inject(None, note)  # a rule that sees every call, and matches none


class _Engine(SimulatedEngine):
    def __init__(self, pod: str, history: History) -> None:
        super().__init__(MODEL, tokens_per_second=20)
        self._pod = pod
        self._serving = history.serving

    async def compute(self, until: float) -> None:
        self._serving.setdefault(self._pod, time.time())
        await super().compute(until)
