"""Stands in for the cluster in a dry run: writes become log lines and imaginary borrowers."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import attrs
import structlog

from gpupoold.api import Json
from gpupoold.api.names import is_device_resource
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.records import Borrower, Shape, Tenant, gpus_of
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload, WorkloadSpec
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.dry_run.tally import Tally
from gpupoold.controller.informers import Informers
from gpupoold.kube.client import Fenced
from gpupoold.policy.actions import Action, SetStatus, Statuses
from gpupoold.policy.core import Core, Step
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.observed import Record
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.victims import Shortage, in_victim_order, select_victims
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.node_info import NodeInfo, add

log = structlog.get_logger(__name__)

IMAGINARY = "imaginary"
# What a dry run lends to when its files name no workload: anything that fits one card.
ANY_WORKLOAD = WorkloadSpec(model="any", replicas=100_000)

_PASSING = (Why.SECRET_UNCHECKED, Why.STALE_CACHE)  # these keep a pool from lending for a moment
_PASSED = 15.0  # seconds after which they are the answer


class DryRunCore(Core):
    """Does for imaginary borrowers what kube-scheduler would, if it could see them."""

    prefetches = False  # an imaginary pod would warm nothing

    def __init__(self, namespace: str, settings: OperatorSettings) -> None:
        super().__init__(namespace, settings)
        self.ahead = 0.0  # seconds by which its wall clock is ahead of the real one
        self.began: float | None = None  # when it made its first plan
        self.settled = False  # the last plan left nothing to do
        self.statuses: Statuses = {}  # as of that plan
        self.tally = Tally()

    def wall(self) -> float:
        return time.time() + self.ahead

    def lend(self, now: float, wall: float, suffixes: Iterator[str]) -> Step:
        step = super().lend(now, wall + self.ahead, suffixes)
        if step.actions and isinstance(last := step.actions[-1], SetStatus):  # a plan was made
            self.statuses = last.statuses
            self.began = now if self.began is None else self.began
            live = self.ledger.live.values()
            self.tally.lent(gpus_of(live), now)
            blocked = (each.blocked for each in self.leadership.availability.values())
            early = now < self.began + _PASSED and any(b and b.why in _PASSING for b in blocked)
            leaving = any(each.borrower.uid == IMAGINARY for each in self.ledger.drains.values())
            self.settled = not (early or leaving) and all(each.uid for each in live)
        return step

    def may_create(self, start: Start, wall: float) -> bool:
        return super().may_create(start, wall + self.ahead)

    def stand_by(self) -> None:
        """It never leads again, and the summary needs what it decided."""

    def observe(self, old: Record | None, new: Record | None, now: float) -> list[Action]:
        actions = super().observe(old, new, now)
        if not (isinstance(new, Tenant) and (info := self.ledger.nodes.get(new.node))):
            return actions
        if self.observed.watches.relisted is not None:  # tenants that are gone may still count
            return actions
        here = [each for each in info.live.values() if each.uid in ("", IMAGINARY)]
        contested = new.shape.requests.keys() & {r for each in here for r in each.shape.requests}
        sharing = Counter(each.claim for each in here)
        shortage = Shortage({name: -_unused(info, name) for name in contested}, sharing)
        if not (victims := select_victims(shortage, in_victim_order(here))):
            return actions
        self._replan()
        waiting = old.shape if isinstance(old, Tenant) and not old.node else None
        movable = not any(each.share for each in victims)
        if waiting and movable and (other := self._free_for(waiting, victims)):
            for each in victims:  # the tenant would have gone there, so they change places
                self.ledger.put_borrower(attrs.evolve(each, node=other))
            return actions
        drains = [Drain(each, Why.PREEMPTED()) for each in victims]
        return actions + self.leadership.drains.begin(drains, now)

    def _free_for(self, tenant: Shape, victims: Sequence[Borrower]) -> str | None:
        """A node like the victims' own, whose unlent room would take the tenant, or them."""
        pool = self.observed.inventory.pools.get(victims[0].pool)
        own = pool.nodes.get(victims[0].node) if pool else None
        if not (pool and own and all(each.uid and each.pool == pool.name for each in victims)):
            return None
        held: dict[str, int] = {}
        for each in victims:
            add(held, each.shape.requests)
        needs = [*held.items(), *tenant.requests.items()]
        # With no requests, since the scheduler knows of no kept room.
        shapes = [attrs.evolve(s, requests={}) for s in (tenant, *(b.shape for b in victims))]
        for node in pool.nodes.values():
            if (
                all(_unused(node.info, name) >= amount for name, amount in needs)
                and node.hardware == own.hardware
                and not node.skip
                and all(could_use(node.info, shape) for shape in shapes)
            ):
                return node.name
        return None


def _unused(info: NodeInfo, resource: str) -> int:
    allocatable = info.node.allocatable.get(resource, 0) if info.node else 0
    lent = sum(each.shape.requests.get(resource, 0) for each in info.live.values())
    if is_device_resource(resource):
        lent = gpus_of(each for each in info.live.values() if each.resource == resource)
    return allocatable - info.tenancy.get(resource, 0) - lent


class DryRunWriter:
    dry_run = True

    def __init__(
        self, core: DryRunCore, informers: Informers, on_create: Callable[[Start], None]
    ) -> None:
        self._core = core
        self._observe = informers.observe
        self._on_create = on_create
        for priority_class in PRIORITY_CLASSES:  # these need not be installed either
            self._observe(None, priority_class)

    async def is_current(self, pool: GPUPool) -> bool:
        return True

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        if not still_right():
            raise Fenced
        self._on_create(start)
        borrower = as_borrower(start, self._core.wall())
        self._observe(None, attrs.evolve(borrower, uid=IMAGINARY, bound=True, ready=True))

    async def exists(self, borrower: str) -> bool:
        return False

    async def delete(self, drain: Drain, *, force: bool, timeout: float) -> None:
        if not force:
            self._core.tally.drained(drain)
        if drain.borrower.uid == IMAGINARY:
            self._observe(drain.borrower, None)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        kind = type(resource).__name__
        log.info("would set status", kind=kind, name=resource.name, status=status)

    async def event(self, event: Json) -> None:
        """The recorder has logged it already."""

    async def config_map(self, manifest: Json) -> None:
        """No tenant waits for an imaginary borrower, so no wait is stored."""
