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

from benchmarks.faults import launcher, schedulers
from benchmarks.faults.history import Fault, History, Read
from benchmarks.faults.layout import MODELS, WORKLOADS
from benchmarks.faults.owner import Owner
from benchmarks.faults.witness import API_SERVER_FLAGS, Witness, read_workload
from benchmarks.faults.world import Pod, World
from gpupoold.api import names
from gpupoold.kube.wire import Meta
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import DRA_CONTROLLERS, LOOPBACK, ControlPlane, Server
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
    controller_manager: Server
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
    return f"system:serviceaccount:{names.DEFAULT_NAMESPACE}:{account}"


@asynccontextmanager
async def assemble(
    binaries: Path,
    *,
    remote: bool,
    patience: float,
    sabotage: Sequence[str] = (),
    dra: bool = False,
) -> AsyncIterator[Rig]:
    plane = ControlPlane(binaries, apiserver_flags=API_SERVER_FLAGS)
    plane.etcd.command.remove("--unsafe-no-fsync=true")  # it is going to be killed
    etcd = next(flag for flag in plane.etcd.command if flag.startswith("--listen-client-urls"))
    history = History(operators=frozenset(map(_user, _ACCOUNTS)), hub=remote)
    if remote:  # the hub's workloads are not in etcd
        workloads = {each["metadata"]["name"]: read_workload(each) for each in WORKLOADS}
        history.worlds = [World(workloads=workloads)]
    witness = Witness(etcd.partition("=")[2], history)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(plane)
        controller_manager = _controller_manager(plane, dra)
        controller_manager.spawn()
        proxies = [await stack.enter_async_context(Proxy(plane)) for _ in _ACCOUNTS]
        cluster = await stack.enter_async_context(Cluster.on(plane, speed=_KUBELET_SPEED))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(witness.run()).cancel)
        cluster.kubelets.engines = lambda pod: _Engine(pod.metadata, history)
        await cluster.install()
        await cluster.create(*_rights(binaries))
        owner = Owner(cluster, witness, embedded=not remote, dra=dra)
        stand_ins = schedulers.Schedulers(cluster, witness, owner)
        stack.callback(tasks.create_task(stand_ins.run()).cancel)
        await owner.create(*schedulers.installation())
        await owner.open()

        hub, flags = _hub(cluster) if remote else (None, ())
        flags = *flags, *_node_settings(plane)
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
        gateway = _launch(cluster, "gateway", *own, *_listed_models(plane), **env)
        await asyncio.gather(controller_manager.ready(), *(d.start() for d in cluster.daemons))
        programs, url = (controller_manager, operators, gateway, hub), f"http://{address}"
        yield Rig(cluster, owner, witness, history, *programs, url, patience, time.time())


def _controller_manager(plane: ControlPlane, dra: bool) -> Server:
    flags = {
        "flex-volume-plugin-dir": plane.folder / "flex",  # or it makes one under /usr
        "pvclaimbinder-sync-period": "1s",
    }
    if dra:
        controllers = "persistentvolume-binder-controller", *DRA_CONTROLLERS
        return plane.controller_manager(*controllers, qps=200, flags=flags)
    # A ReplicaSet replaces a rejected pod at once and for ever, as fast as `qps` lets it.
    controllers = "persistentvolume-binder-controller", "replicaset-controller"
    return plane.controller_manager(*controllers, qps=4, flags=flags)


def _node_settings(plane: ControlPlane) -> tuple[str, Path]:
    """However slow the machine, no flap outlasts the patience, and no wait outlasts a storm."""
    folder = plane.folder / "operator"
    folder.mkdir(exist_ok=True)
    settings = {"operator": {"nodes": {"patience": "1h", "recovery": "0.1s"}}}
    (folder / "nodes.yaml").write_text(json.dumps(settings))
    return "--config-dir", folder


def _listed_models(plane: ControlPlane) -> tuple[str, Path]:
    """Under a hub, a new gateway would answer 404 for a model that has no borrower."""
    folder = plane.folder / "gateway"
    folder.mkdir()
    settings = {"gateway": {"models": {model: {} for model in MODELS.values()}}}
    (folder / "models.yaml").write_text(json.dumps(settings))
    return "--config-dir", folder


def _rights(binaries: Path) -> list[dict]:
    """The chart's, with its operator's account replaced by ours."""
    subjects = [
        {"kind": "ServiceAccount", "name": name, "namespace": names.DEFAULT_NAMESPACE}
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
    workloads = {each["metadata"]["name"]: each["spec"] for each in WORKLOADS}
    config = {"hub": {"workloads": workloads, "clusters": {"here": {"tokens": [token]}}}}
    (folder / "hub.yaml").write_text(json.dumps(config))
    (folder / "token").write_text(token)
    address = f"{LOOPBACK}:{cluster.plane.processes.reserve_port(LOOPBACK)}"
    flags = {
        "control-plane-url": f"http://{address}",
        "control-plane-token-file": folder / "token",
        "cluster-name": "here",
        "allow-model": "sandbox/*",
        "sync-interval": "1s",
    }
    hub = cluster.daemon("hub", "--config-dir", folder, "--listen", address)
    return hub, tuple(f"--{flag}={value}" for flag, value in flags.items())


def _launch(cluster: Cluster, *arguments: object, **env: str) -> Daemon:
    daemon = cluster.daemon(*arguments, env={**env, "PYTHONPATH": str(Path(__file__).parents[2])})
    daemon.command[daemon.command.index("gpupoold")] = launcher.__name__
    return daemon


def pool_read_by(call: Call) -> str:
    return call.path.partition("/gpupools/")[2] if call.method == "GET" else ""


def _sent(pod: dict) -> Pod:
    meta, limits = pod["metadata"], pod["spec"]["containers"][0]["resources"]["limits"]
    pool, workload = (meta["labels"][key] for key in (names.POOL_LABEL, names.WORKLOAD_LABEL))
    gpus = int(limits.get(names.NVIDIA_GPU) or meta["annotations"][names.DEVICES])
    node = meta["annotations"][names.NODE]
    return Pod(meta["name"], gpus, pin=node, pool=pool, workload=workload)


def _note_calls(replica: Replica, witness: Witness, history: History) -> None:
    def note(call: Call) -> bool:
        if pool := pool_read_by(call):
            history.reads.append(Read(replica.user, pool, time.time(), witness.revision))
        elif call.method == "POST" and call.path.endswith("/pods"):
            history.posts.append((replica.user, time.time(), _sent(json.loads(call.body))))
        return False

    replica.proxy.inject(None, note)  # a rule that sees every call, and matches none


class _Engine(SimulatedEngine):
    def __init__(self, pod: Meta, history: History) -> None:
        super().__init__(pod.annotations[names.MODEL], tokens_per_second=20)
        self._pod = pod.name
        self._serving = history.serving

    async def compute(self, until: float) -> None:
        self._serving.setdefault(self._pod, time.time())
        await super().compute(until)
