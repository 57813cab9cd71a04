"""Stands in for the kubelet of every node, from one watch on the pods that are bound."""

import asyncio
import ipaddress
import itertools
import random
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpupoold.api.names import MODEL
from gpupoold.engines.vllm import VLLM
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.sandbox.container import Behaviour
from gpupoold.sandbox.engine import Engine
from gpupoold.sandbox.pod import SimulatedPod
from gpupoold.sandbox.pod_spec import BoundPod
from gpupoold.sandbox.processes import ProcessGroup
from gpupoold.settings.errors import UserError


def default_engine(pod: BoundPod) -> Engine:
    return Engine(pod.metadata.annotations[MODEL])


class Kubelets:
    """The settings may be changed at any time, and hold for the pods that start from then on."""

    def __init__(
        self, client: Client, processes: ProcessGroup, speed: float = 1, label_selector: str = ""
    ) -> None:
        self.client = client
        self.processes = processes
        self.speed = speed
        self.load_seconds = 0.0  # how long a borrower runs before it is ready
        self.behaviour = Behaviour.NORMAL  # of pods that do not ask for one
        self.engines: Callable[[BoundPod], Engine] | None = None
        self.writing = asyncio.Semaphore(32)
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
    """A /16 of loopback, held against other sandboxes by a UDP socket on its first address."""
    for block in random.SystemRandom().sample(range(1, 255), 254):
        hosts = map(str, ipaddress.ip_network(f"127.{block}.0.0/16").hosts())
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind((next(hosts), VLLM.port))
            except OSError:
                continue
            yield itertools.cycle(hosts)
            return
    raise UserError("cannot bind any address in 127.0.0.0/8 for pods; the sandbox needs Linux")
