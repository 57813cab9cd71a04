"""Watches everything that the core must know about, and passes each change on to it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from gpupoold.api import names
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Object
from gpupoold.objects import storage
from gpupoold.objects.dra import TAINT_RULES, dra_sources
from gpupoold.objects.namespaces import read_namespace
from gpupoold.objects.nodes import NodeObject, read_node
from gpupoold.objects.optional import optional_informers
from gpupoold.objects.pods import Pod, read_pod
from gpupoold.objects.priority_classes import PriorityClassObject, read_priority_class
from gpupoold.objects.resources import CustomObject, read_pool, read_profile, read_workload
from gpupoold.objects.runtime_classes import RuntimeClassObject, read_runtime_class
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.objects.unreadable import read_unreadable
from gpupoold.policy.actions import Action
from gpupoold.policy.core import Core
from gpupoold.policy.observed import Record
from gpupoold.policy.state.watches import Watches

log = structlog.get_logger(__name__)

_OPTIONAL_WAIT = 5.0
_STORAGE = (
    (
        "persistentvolumeclaim",
        "/api/v1/persistentvolumeclaims",
        storage.ClaimObject,
        storage.read_claim,
    ),
    ("persistentvolume", "/api/v1/persistentvolumes", storage.VolumeObject, storage.read_volume),
    (
        "storageclass",
        "/apis/storage.k8s.io/v1/storageclasses",
        storage.StorageClassObject,
        storage.read_storage_class,
    ),
)

Act = Callable[[list[Action]], None]


def crd_missing(name: str) -> str:
    return f"the CRD {name} is not installed; run `gpupoold manifests | kubectl apply -f -`"


def _is_absent(informer: Informer[Any]) -> bool:
    return informer.error is not None and informer.error.status == 404


def _unreadable(informer: Informer[Any]) -> str:
    if _is_absent(informer):
        return f"the cluster does not serve {names.DRA_API}, which came with Kubernetes 1.34"
    forbidden = informer.error and informer.error.status == 403
    return f"grant the operator list and watch on {informer.name}" if forbidden else ""


def _log_error(name: str, error: Exception) -> None:
    log.error("setting aside what cannot be judged", name=name, exc_info=error)


class Informers:
    def __init__(self, client: Client, core: Core, *, custom_resources: bool = True) -> None:
        """Without `custom_resources`, no CRD is needed."""
        self.act: Act = lambda _: None  # called after every change, with the core's answer
        self._core = core
        self._health = asyncio.Event()  # a watch has begun to work or to fail
        namespace = core.observed.resources.namespace
        core.observed.set_aside.on_error = _log_error

        def watch(
            kind: str, path: str, wire: Any, read: Callable[[Any], Any], *, optional: bool = False
        ) -> Informer[Any]:
            return Informer(
                client,
                path,
                wire,
                read,
                self.observe,
                optional=optional,
                on_health=self._health_changed,
                unreadable=partial(read_unreadable, kind),
            )

        self.pods = watch("pod", "/api/v1/pods", Pod, partial(read_pod, namespace=namespace))
        nodes = watch("node", "/api/v1/nodes", NodeObject, read_node)
        path = path_of("scheduling.k8s.io/v1", "priorityclasses")
        priority_classes = watch("priorityclass", path, PriorityClassObject, read_priority_class)
        readers = (
            ("pool", path_of(names.POOL_API, "gpupools"), read_pool),
            ("workload", path_of(names.WORKLOAD_API, "inferenceworkloads"), read_workload),
            ("profile", path_of(names.WORKLOAD_API, "inferenceprofiles", namespace), read_profile),
        )
        self.custom = [watch(k, p, CustomObject, r) for k, p, r in readers if custom_resources]
        self.missing_crds = ""  # what to tell the user, while any is not installed
        self.required = [self.pods, nodes, priority_classes, *self.custom]
        self._storage = [watch(*each, optional=True) for each in _STORAGE]
        path = path_of("node.k8s.io/v1", "runtimeclasses")
        self._runtime_classes = watch(
            "runtimeclass", path, RuntimeClassObject, read_runtime_class, optional=True
        )
        if_served = optional_informers(client, self.observe, self._health_changed)
        self._dra = [*map(if_served, dra_sources(namespace))]
        self.optional = [
            *self._storage,
            self._runtime_classes,
            watch("namespace", "/api/v1/namespaces", Object, read_namespace, optional=True),
            *self._dra,
            *map(if_served, (TAINT_RULES, *SOURCES)),
        ]
        self.all = [*self.required, *self.optional]
        self._health_changed()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self.all:
                tasks.create_task(informer.run())

    async def synced(self) -> None:
        """Does not wait for a CRD that is missing, since tenants still need their GPUs back."""
        while any(not (each.synced.is_set() or _is_absent(each)) for each in self.required):
            self._health.clear()
            await self._health.wait()
        # A job seen before its queue would look as if it had quota. But an optional watch that is
        # broken must not hold up every reclaim.
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPTIONAL_WAIT):
                for informer in self.optional:
                    await informer.synced.wait()

    def observe(self, old: Record | None, new: Record | None) -> None:
        self.act(self._core.observe(old, new, time.monotonic()))

    def _health_changed(self) -> None:
        self._health.set()
        absent = (each.name for each in self.custom if _is_absent(each))
        missing = "; ".join(map(crd_missing, absent))
        if missing and missing != self.missing_crds:
            log.warning(f"waiting, and lending nothing: {missing}")
        self.missing_crds = missing
        errors = {each: each.error.status for each in self.optional if each.error}
        # A scheduler that is not installed is no cause for doubt, nor is one that we may not read.
        failing = (each for each, status in errors.items() if status not in (403, 404))
        of_tenants = (each for each in errors if each is not self._runtime_classes)
        watches = Watches(
            stale=next((each.path for each in (*self.required, *failing) if not each.fresh), ""),
            forbidden=tuple(each.name for each in of_tenants if errors[each] == 403),
            storage_fresh=all(each.fresh for each in self._storage),
            devices_listed=all(each.synced.is_set() for each in self._dra),
            no_devices=next(filter(None, map(_unreadable, self._dra)), ""),
            pods_since=self.pods.watching_since,
            pods_fresh=self.pods.fresh,
            relisted=self.pods.partial_list,
        )
        self._core.observe_watches(watches)
        self.act([])
