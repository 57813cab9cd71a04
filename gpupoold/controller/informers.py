"""The operator's picture of the cluster: the informers, and what they keep up to date."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import attrs

from gpupoold.api import names
from gpupoold.api.records import Borrower, Node, Tenant
from gpupoold.api.records.schedulers import SchedulerObject
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.objects.nodes import NodeObject, read_node
from gpupoold.objects.pods import Pod, read_pod
from gpupoold.objects.priority_classes import PriorityClass, read_priority_class
from gpupoold.objects.resources import CustomObject, read_pool, read_profile, read_workload
from gpupoold.objects.schedulers.informers import scheduler_informers
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.state.health import Health
from gpupoold.policy.state.inventory import Inventory
from gpupoold.policy.state.ledger import Drain, Ledger

Resource = GPUPool | InferenceWorkload | InferenceProfile

_FOREIGN_WAIT = 5.0


@attrs.frozen
class Listeners:
    """Called after the ledger has taken a change in."""

    room: Callable[[], None] = lambda: None  # a tenant, a node or a scheduler's object changed
    other: Callable[[], None] = lambda: None  # anything but a tenant changed
    borrower: Callable[[Borrower, bool], None] = lambda _borrower, _gone: None


class Cluster:
    def __init__(
        self, client: Client, namespace: str, given: Iterable[Resource] | None = None
    ) -> None:
        """With `given` resources, the cluster's own are not read and its CRDs are not needed."""
        self.namespace = namespace
        self.ledger = Ledger()
        self.inventory = Inventory(self.ledger)
        self.demands = Demands()
        self.health = Health()
        self.listeners = Listeners()
        self.resources: dict[str, Resource] = {each.uid: each for each in given or ()}  # by UID
        self.resources_version = 0

        def watch(path: str, wire: Any, record: Any, on_change: Any) -> Informer[Any]:
            return Informer(client, path, wire, record, on_change, on_health=self._changed)

        self.pods = watch(
            "/api/v1/pods", Pod, partial(read_pod, namespace=namespace), self.pod_changed
        )
        self.nodes = watch("/api/v1/nodes", NodeObject, read_node, self._node_changed)
        self._classes = watch(
            path_of("scheduling.k8s.io/v1", "priorityclasses"),
            PriorityClass,
            read_priority_class,
            lambda _old, _new: self._changed(),
        )
        readers = {
            path_of(names.POOL_API, "gpupools"): read_pool,
            path_of(names.WORKLOAD_API, "inferenceworkloads"): read_workload,
            path_of(names.WORKLOAD_API, "inferenceprofiles", namespace): read_profile,
        }
        self.custom = [
            watch(path, CustomObject, read, self._resource_changed)
            for path, read in (readers.items() if given is None else ())
        ]
        self.required = [self.pods, self.nodes, self._classes, *self.custom]
        self.schedulers = scheduler_informers(client, self._group_changed, self._changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in (*self.required, *self.schedulers):
                tasks.create_task(informer.run())

    async def synced(self) -> None:
        for informer in self.required:
            await informer.synced.wait()
        # A job seen before its queue would look as if it had quota. But these are optional, and
        # one that is broken must not hold up every reclaim.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FOREIGN_WAIT):
                for informer in self.schedulers:
                    await informer.synced.wait()

    def tidy(self) -> None:
        """For a standby, where no plan takes in the changes that have been noted."""
        self.demands.refresh()
        self.inventory.refresh(time.monotonic())
        borrowers = self.ledger.live.values()
        self.health.keep_only({each.workload for each in borrowers}, borrowers)

    def missing_classes(self) -> list[str]:
        present = self._classes.records.values()
        return [qos.priority_class for qos in names.QoS if qos not in present]

    def pools(self) -> list[GPUPool]:
        """Those that are served."""
        return [each for each in self._own() if isinstance(each, GPUPool)]

    def workloads(self) -> list[InferenceWorkload]:
        return [each for each in self._own() if isinstance(each, InferenceWorkload)]

    def profiles(self) -> dict[str, InferenceProfile]:
        return {each.name: each for each in self._own() if isinstance(each, InferenceProfile)}

    def _own(self) -> Iterable[Resource]:
        # During a relist, an object that was deleted and made again is there twice. The later wins.
        own = (each for each in self.resources.values() if each.namespace == self.namespace)
        return {(type(each), each.name): each for each in own}.values()

    def pod_changed(self, old: Tenant | Borrower | None, new: Tenant | Borrower | None) -> None:
        # A pod changes sides when someone edits its labels or its owner.
        now = time.monotonic()
        was, is_ = (pod if isinstance(pod, Tenant) else None for pod in (old, new))
        if was or is_:
            self.ledger.tenant_changed(was, is_, now)
            self.demands.tenant_changed(was, is_)
        if isinstance(new, Borrower):
            self.health.observe(old if isinstance(old, Borrower) else None, new, now)
            self.ledger.put_borrower(new)
            if new.deleting:
                self.ledger.begin_drain(self._adopt(new))
            self._borrower_changed(new, gone=False)
        elif isinstance(old, Borrower) and self.ledger.borrower(old.name) is old:
            self.health.observe(old, None, now)
            self._borrower_changed(old, gone=True)
            self.ledger.drop_borrower(old.name)
        self.listeners.room()

    def _adopt(self, borrower: Borrower) -> Drain:
        """A drain that someone else has begun."""
        if borrower.preempted:
            return Drain(borrower, names.DrainReason.TENANT_RECLAIM, "preempted by the scheduler")
        pool = self.resources.get(borrower.pool_uid)
        if isinstance(pool, GPUPool) and not pool.deleting:
            return Drain(borrower, None)
        return Drain(borrower, names.DrainReason.POOL_REMOVED, "its pool was deleted")

    def _borrower_changed(self, borrower: Borrower, *, gone: bool) -> None:
        self.listeners.borrower(borrower, gone)
        self._changed()

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        self.ledger.node_changed(old, new)
        if old and not new:
            self.health.forget_node(old.name)
        self.listeners.room()

    def _group_changed(self, old: SchedulerObject | None, new: SchedulerObject | None) -> None:
        self.demands.group_changed(old, new)
        self.listeners.room()

    def _resource_changed(self, old: Resource | None, new: Resource | None) -> None:
        if new:
            self.resources[new.uid] = new
        elif old:
            del self.resources[old.uid]
        if not (old and new and attrs.evolve(old, status=new.status) == new):
            self.resources_version += 1
        self._changed()

    def _changed(self) -> None:
        self.listeners.other()
