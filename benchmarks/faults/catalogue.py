"""The faults of a storm. Each mends what it broke, and returns whether it really hit."""

import asyncio
import math
import re
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from random import Random

import aiohttp
import attrs

from benchmarks.faults import layout, tenants
from benchmarks.faults.layout import IMPOSTOR, NODES, POOLS
from benchmarks.faults.rig import LEASE_SECONDS, Replica, Rig, pool_read_by
from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.api.resources.crds import cluster_manifests
from gpupoold.kube.client import ApiError
from gpupoold.sandbox import objects
from gpupoold.sandbox.container import Behaviour
from tests.support import proxy
from tests.support.proxy import Call, Rule

WATCHED = (*["pods"] * 4, "nodes", "gpupools", "inferenceworkloads")
WATCHED += ("workloads", "podgroups", "persistentvolumeclaims", "persistentvolumes")
_AIM = 3.0  # seconds that a fault waits for the moment that it needs
_NOTICED = 10.0  # a silent watch that ends sooner was cut by another fault


@attrs.frozen
class Kind:
    inject: Callable[[Rig, Random], Awaitable[bool]]
    weight: float
    takes: str = ""  # what it needs to itself


def watch_of(resource: str) -> Callable[[Call], bool]:
    return lambda call: call.is_watch and call.path.endswith(f"/{resource}")


def _pod_write(*methods: str) -> Callable[[Call], bool]:
    """To a pod, or to its claim."""
    return lambda call: (
        call.method in methods and bool(re.search("/(pods|resourceclaims)", call.path))
    )


@contextmanager
def injected(replica: Replica, fault, when, times: float = math.inf) -> Iterator[Rule]:
    rule = replica.proxy.inject(fault, when, times)
    try:
        yield rule
    finally:
        replica.proxy.rules[:] = [each for each in replica.proxy.rules if each is not rule]


def _target(rig: Rig, chance: Random) -> Replica:
    """The leader, mostly: a standby that is misled may lead next."""
    anyone, leader = chance.choice(rig.operators), rig.leader()
    return leader if leader and chance.random() < 0.8 else anyone


async def _at_a_write(rig: Rig, replica: Replica, chance: Random, number: int) -> None:
    """Signals the process around one of its writes, or at any moment if it makes none."""
    early, lost = chance.random() < 0.3, chance.random() < 0.3

    async def strike(exchange):
        replica.daemon.signal(number)
        return await (proxy.hang_up(exchange) if lost else exchange.forward())

    def when(call: Call) -> bool:
        return bool(pool_read_by(call)) if early else _pod_write("POST", "DELETE")(call)

    with injected(replica, strike, when, times=1) as rule:
        if not await rig.until(lambda: rule.hits, chance.uniform(0.1, 2)):
            replica.daemon.signal(number)


async def kill_operator(rig: Rig, chance: Random) -> bool:
    replica = _target(rig, chance)
    await _at_a_write(rig, replica, chance, signal.SIGKILL)
    killed = await replica.daemon.exited() == -signal.SIGKILL
    await start_operator(rig, replica)
    return killed


async def start_operator(rig: Rig, replica: Replica) -> None:
    """As a kubelet would: one that cannot reach the API server at its start exits."""

    def listens() -> bool:
        if not replica.daemon.running:
            replica.spawn()
        return replica.state() != "starting"

    await rig.until(listens)


async def freeze_leader(rig: Rig, chance: Random, *, until_deposed: bool) -> bool:
    if not await rig.until(rig.leader) or not (leader := rig.leader()):
        return False
    (standby,) = (each for each in rig.operators if each is not leader)
    await _at_a_write(rig, leader, chance, signal.SIGSTOP)
    hit = not until_deposed or await rig.until(lambda: standby.state() == "leading")
    await asyncio.sleep(chance.random())
    leader.daemon.signal(signal.SIGCONT)
    return hit and leader.daemon.running


async def jump_clock(rig: Rig, chance: Random) -> bool:
    replica, offset = _target(rig, chance), chance.choice((-1, 1)) * chance.uniform(60, 12 * 3600)

    async def set_clock(seconds: float) -> bool:
        draft = replica.clock_file.with_suffix(".new")
        draft.write_text(str(seconds))
        draft.replace(replica.clock_file)
        if replica.state() != "starting":  # or the signal might end it
            replica.daemon.signal(signal.SIGUSR1)
        return await rig.until(lambda: f'"offset": {seconds}}}' in replica.daemon.output, _AIM)

    # A drain that outlasts the jump shows whether its deadline goes by the wall clock.
    with stuck_drains(rig, chance.choice(list(NODES))):
        jumped = await set_clock(offset)
        await asyncio.sleep(chance.uniform(0.5, 2))
    await set_clock(0.0)
    return jumped


@contextmanager
def stuck_drains(rig: Rig, node: str) -> Iterator[frozenset[str]]:
    names = {pod.name for pod in rig.witness.world.staying() if pod.node == node}
    pods = [pod for pod in rig.cluster.kubelets.pods.values() if pod.name in names]
    for pod in pods:
        pod.behaviour = Behaviour.NEVER_EXITS
    try:
        yield frozenset(pod.name for pod in pods if pod.alive)
    finally:
        for pod in pods:
            pod.behaviour = Behaviour.NORMAL
        draining = {pod.name for pod in rig.witness.world.borrowers() if pod.deleting}
        for pod in pods:
            gone = pod.name not in rig.witness.world.pods
            if pod.alive and (gone or pod.name in draining):
                pod.exit()


async def restart_server(name: str, rig: Rig, chance: Random) -> bool:
    plane = rig.cluster.plane
    server = getattr(plane, name)
    await server.kill()
    await asyncio.sleep(chance.random())
    await server.start()
    await plane.apiserver.ready()
    if server is plane.apiserver:  # or their watches would back off for up to 30 s
        await asyncio.gather(plane.restart_scheduler(), rig.controller_manager.restart())
    return True


async def compact(rig: Rig, chance: Random) -> bool:
    """The watch resumes from before the compaction, so the 410 is the API server's own."""
    replica, when, gone = _target(rig, chance), watch_of(chance.choice(WATCHED)), []

    async def note(lines):
        # A server that has never restarted may still have it all, and must not replay it.
        line = await lines.readline()
        gone.append(b'"code":410' in line)
        if gone[-1]:
            yield line

    async def from_the_past(exchange):
        exchange.query["resourceVersion"] = "1"
        return await exchange.forward(note)

    with suppress(aiohttp.ClientError), injected(replica, from_the_past, when, times=1):
        await rig.witness.compact()
        replica.proxy.cut(when)
        await rig.until(lambda: gone, _AIM)
    return any(gone)


async def silence_watch(rig: Rig, chance: Random, *, until_noticed: bool) -> bool:
    replica, when = _target(rig, chance), watch_of(chance.choice(WATCHED))
    with injected(replica, proxy.go_silent, when, times=1) as rule:
        replica.proxy.cut(when)
        if not await rig.until(lambda: rule.hits, _AIM):
            return False
    if not until_noticed:
        await asyncio.sleep(chance.uniform(0.5, 2))
        replica.proxy.cut(when)
        return True
    began, mark = time.monotonic(), len(replica.proxy.calls)
    again = await rig.until(lambda: any(map(when, replica.proxy.calls[mark:])))
    return again and time.monotonic() - began > _NOTICED


async def close_pool_unseen(rig: Rig, chance: Random) -> bool:
    """One of its borrowers ends too, so the leader's cache tells it to start another there."""
    replica, when = rig.leader(), watch_of("gpupools")
    if not (replica and (lent := rig.witness.world.staying())):
        return False
    borrower = chance.choice(lent)
    with injected(replica, proxy.go_silent, when, times=1) as rule:
        replica.proxy.cut(when)
        if not await rig.until(lambda: rule.hits, _AIM):
            return False
    await rig.owner.limit(borrower.pool, closed="blackout")
    await rig.owner.delete(objects.tenant(borrower.name, namespace=DEFAULT_NAMESPACE))
    await asyncio.sleep(_AIM)
    replica.proxy.cut(when)
    await rig.owner.limit(borrower.pool)
    return True


async def cut_watch(rig: Rig, chance: Random) -> bool:
    """Once between lines, and then in the middle of one. Only the second is counted."""
    replica, when, cut = _target(rig, chance), watch_of(chance.choice(("pods", "gpupools"))), []

    async def cut_line(exchange):
        response = await proxy.cut_line(exchange)
        cut.append(True)
        return response

    with injected(replica, cut_line, when, times=1):
        replica.proxy.cut(when)
        return await rig.until(lambda: cut, _AIM)


async def throttle(rig: Rig, chance: Random) -> bool:
    replica, share = _target(rig, chance), chance.choice((0.5, 1))
    refusal = proxy.refuse(429, chance.choice((None, 1)))
    with injected(replica, refusal, lambda _: chance.random() < share) as rule:
        if chance.random() < 0.5:
            replica.proxy.cut(lambda call: call.is_watch)
        await asyncio.sleep(chance.uniform(0.5, 2))
    return bool(rule.hits)


async def lose_reply(method: str, rig: Rig, chance: Random) -> bool:
    """The API server does it, and the operator gets a time-out, a 504 or a broken connection."""
    await rig.until(rig.leader, LEASE_SECONDS)
    replica, granted = rig.leader() or chance.choice(rig.operators), []
    ending = chance.choice((proxy.hang_up, proxy.refuse(504), proxy.refuse(504), _never_answer))

    async def lose(exchange):
        with suppress(aiohttp.ClientError):
            async with exchange.upstream() as reply:
                await reply.read()
                granted.append(reply.ok)
        return await ending(exchange)

    with injected(replica, lose, _pod_write(method), times=1):
        if not await rig.until(lambda: granted, 0.5):
            await rig.owner.provoke(chance, drain=method == "DELETE")
        await rig.until(lambda: granted, _AIM)
    return any(granted)


async def _never_answer(_: proxy.Exchange) -> None:
    await asyncio.Event().wait()


async def rotate_token(rig: Rig, chance: Random) -> bool:
    """The old token is refused for good, a little before the new one reaches the file."""
    replica = _target(rig, chance)
    try:
        token = await rig.cluster.token(replica.account)
    except ApiError:
        return False
    old = {call.token for call in replica.proxy.calls[-100:]}
    rule = replica.proxy.inject(proxy.refuse(401), lambda call: call.token in old, math.inf)
    await rig.until(lambda: rule.hits, _AIM)
    await asyncio.sleep(chance.random())
    replica.proxy.kubeconfig(token)
    return bool(rule.hits)


async def vanish_node(rig: Rig, chance: Random) -> bool:
    witness, spared = rig.witness, {"", IMPOSTOR["spec"]["nodeName"]}

    def lending() -> list[str]:
        return sorted({pod.node for pod in witness.world.staying()} - spared)

    if not await rig.until(lending, _AIM):
        return False
    node = chance.choice(lending())
    manifest = layout.node(node)

    def draining() -> bool:
        return any(pod.deleting and pod.node == node for pod in witness.world.borrowers())

    with stuck_drains(rig, node):
        gpus = max(witness.world.idle(node), 1)
        await rig.owner.submit(tenants.pinned, gpus, node, preempts=chance.random() < 0.5)
        if not await rig.until(draining, _AIM):
            return False
        await rig.owner.delete(manifest)
        mid_drain = draining()
        await asyncio.sleep(chance.uniform(0.2, 1.5))
        await _collect_pods(rig, node)
    await rig.owner.create(manifest)
    return mid_drain


async def _collect_pods(rig: Rig, node: str) -> None:
    """As the controller manager does, though much later, with the pods of a node that is gone."""
    for pod in [pod for pod in rig.witness.world.pods.values() if pod.node == node]:
        namespace = DEFAULT_NAMESPACE if pod.pool else "default"
        await rig.owner.delete(objects.tenant(pod.name, namespace=namespace), grace=0)


async def flap_node(rig: Rig, chance: Random) -> bool:
    """The node lifecycle controller's taint follows the condition, each way."""
    node = layout.node(chance.choice(list(NODES)))
    taint = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
    for ready, taints in (("False", [taint]), ("True", None)):
        await rig.owner.patch(node, status={"conditions": [{"type": "Ready", "status": ready}]})
        await rig.owner.patch(node, spec={"taints": taints})
        await asyncio.sleep(chance.uniform(0.2, 1))
    return True


async def add_vast_node(rig: Rig, chance: Random) -> bool:
    labels = {layout.ZONE: "a", layout.POOL: chance.choice(POOLS)}
    await rig.owner.create(node := objects.node("vast", 4097, labels=labels))
    await asyncio.sleep(chance.uniform(0.5, 2))
    await rig.owner.delete(node)
    await _collect_pods(rig, "vast")
    return True


async def bind_unreadable_pod(rig: Rig, chance: Random) -> bool:
    (pod,) = tenants.odd_and_bound(rig.owner.new_name(), 0, chance.choice(list(NODES)))
    await rig.owner.create(pod)
    await asyncio.sleep(chance.uniform(0.5, 2))
    await rig.owner.delete(pod)
    return True


async def reapply_pool(rig: Rig, chance: Random) -> bool:
    name = chance.choice(POOLS)
    await rig.owner.delete(rig.owner.pools[name])
    await asyncio.sleep(chance.choice((0, 1)))
    await rig.owner.create(rig.owner.pools[name])
    return True


async def reapply_crd(rig: Rig, chance: Random) -> bool:
    owner = rig.owner
    resource = chance.choice([*owner.pools.values(), *owner.workloads])
    crd = next(m for m in cluster_manifests() if _defines(m, resource["kind"]))

    async def gone() -> bool:
        with suppress(ApiError):
            return await rig.cluster.get(crd) is None
        return False

    await owner.delete(crd)
    deleted = await rig.until(gone)
    await asyncio.sleep(chance.random())
    await owner.create(crd)
    await owner.create(*owner.pools.values(), *owner.workloads)
    return deleted


def _defines(manifest: dict, kind: str) -> bool:
    return manifest.get("spec", {}).get("names", {}).get("kind") == kind


async def roll_out(rig: Rig, chance: Random) -> bool:
    """The others make room for a surge, and take it back while the rollout goes on."""
    if not rig.owner.workloads:
        return False
    *others, edited = rig.owner.workloads
    name, replicas = edited["metadata"]["name"], edited["spec"]["replicas"]

    def surges() -> bool:
        return len(rig.witness.world.staying(workload=name)) > replicas

    for each in others:
        await rig.owner.patch(each, spec={"replicas": 2})
    await rig.owner.patch(edited, spec={"args": [f"--seed={chance.randrange(1 << 30)}"]})
    hit = await rig.until(surges, _NOTICED)
    await asyncio.sleep(chance.uniform(0, 2))
    for each in others:
        await rig.owner.patch(each, spec={"replicas": each["spec"]["replicas"]})
    return hit


async def restart_hub(rig: Rig, chance: Random) -> bool:
    await (rig.hub.kill() if chance.random() < 0.5 else rig.hub.stop())
    await asyncio.sleep(chance.random())
    await rig.hub.start()
    return True


async def restart_gateway(number: int, rig: Rig, _: Random) -> bool:
    rig.gateway_since = math.inf
    rig.gateway.signal(number)
    await rig.gateway.exited()
    await rig.gateway.start()
    rig.gateway_since = time.time()
    return True


# The weights favour what is quick, so that a run has room for many faults.
FAULTS = {
    "operator kill -9": Kind(kill_operator, 4, "processes"),
    "leader frozen briefly": Kind(partial(freeze_leader, until_deposed=False), 1, "processes"),
    "leader frozen until deposed": Kind(partial(freeze_leader, until_deposed=True), 2, "processes"),
    "clock jump": Kind(jump_clock, 4, "clock"),
    "API server restart": Kind(partial(restart_server, "apiserver"), 1, "plane"),
    "etcd restart": Kind(partial(restart_server, "etcd"), 1, "plane"),
    "compaction and 410": Kind(compact, 6),
    "watch silent briefly": Kind(partial(silence_watch, until_noticed=False), 5),
    "watch silent until noticed": Kind(partial(silence_watch, until_noticed=True), 3),
    "pool closed unseen": Kind(close_pool_unseen, 3, "pool"),
    "cut watch": Kind(cut_watch, 5),
    "429 storm": Kind(throttle, 5),
    "lost reply to a create": Kind(partial(lose_reply, "POST"), 7),
    "lost reply to a delete": Kind(partial(lose_reply, "DELETE"), 4),
    "rotated token": Kind(rotate_token, 3, "token"),
    "node vanishes mid-drain": Kind(vanish_node, 4, "node"),
    "node not ready briefly": Kind(flap_node, 4, "node"),
    "node with too many GPUs": Kind(add_vast_node, 1.5, "vast node"),
    "unreadable pod on a node": Kind(bind_unreadable_pod, 2),
    "pool deleted and applied": Kind(reapply_pool, 1.5, "pool"),
    "CRD deleted and applied": Kind(reapply_crd, 1, "pool"),
    "rollout with a surge": Kind(roll_out, 4, "workloads"),
    "hub restart": Kind(restart_hub, 3, "hub"),
    "gateway restart": Kind(partial(restart_gateway, signal.SIGTERM), 1, "gateway"),
    "gateway kill -9": Kind(partial(restart_gateway, signal.SIGKILL), 1, "gateway"),
}
