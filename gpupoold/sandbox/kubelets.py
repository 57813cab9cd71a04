"""Stands in for the kubelet of every node, from one watch on the pods that are bound."""

import asyncio
import ipaddress
import itertools
import random
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpupoold.engines.vllm import VLLM
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.engine_flags import engine_options
from gpupoold.sandbox.pod import BoundPod, SimulatedPod
from gpupoold.sandbox.processes import ProcessGroup
from gpupoold.settings.errors import UserError


def default_engine(pod: BoundPod) -> SimulatedEngine:
    return SimulatedEngine(**engine_options(pod.spec.containers[0], pod.metadata.annotations))


class Kubelets:
    """Pods run no engine until `engines` is set."""

    def __init__(
        self, client: Client, processes: ProcessGroup, speed: float, label_selector: str
    ) -> None:
        self.client = client
        self.processes = processes
        self.speed = speed
        self.start_time = 1 / speed  # from binding until the process runs
        self.engines: Callable[[BoundPod], SimulatedEngine] | None = None
        self.calling = asyncio.Semaphore(32)
        self.admitting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by node
        self.admitted: dict[str, dict[str, Counter[str]]] = defaultdict(dict)  # by node and UID
        self.pods: dict[str, SimulatedPod] = {}  # by UID, until both process and object are gone
        self._label_selector = label_selector

    def __getitem__(self, name: str) -> SimulatedPod:
        """The newest pod of that name, in any namespace."""
        for pod in reversed(self.pods.values()):
            if pod.name == name:
                return pod
        raise KeyError(name)

    async def run(self) -> None:
        def changed(old: BoundPod | None, new: BoundPod | None) -> None:
            if old is None and new is not None:
                uid = new.metadata.uid
                pod = self.pods[uid] = SimulatedPod(self, new, next(addresses))
                tasks.create_task(pod.run()).add_done_callback(lambda _: self.pods.pop(uid))
            elif old is not None and old.metadata.uid in self.pods:
                self.pods[old.metadata.uid].observe(new)

        query = {"fieldSelector": "spec.nodeName!=", "labelSelector": self._label_selector}
        if self._label_selector:  # from the cache, or the server would read every pod for one page
            query["resourceVersion"] = "0"
        pods = path_of("v1", "pods")
        informer = Informer(self.client, pods, BoundPod, lambda pod: pod, changed, query=query)
        with _own_addresses() as addresses:
            async with asyncio.TaskGroup() as tasks:
                await informer.run()


@contextmanager
def _own_addresses() -> Iterator[Iterator[str]]:
    """Reserves a /16 of loopback from other sandboxes, by a UDP socket on its first address."""
    for block in random.SystemRandom().sample(range(1, 255), 254):
        hosts = map(str, ipaddress.ip_network(f"127.{block}.0.0/16").hosts())
        with socket.socket(type=socket.SOCK_DGRAM) as holder:
            try:
                holder.bind((next(hosts), VLLM.port))
            except OSError:
                continue
            yield itertools.cycle(hosts)
            return
    raise UserError("cannot bind any address in 127.0.0.0/8 for pods; the sandbox needs Linux")
