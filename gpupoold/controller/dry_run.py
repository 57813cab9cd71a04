"""Stands in for the cluster in a dry run: writes become log lines and imaginary borrowers."""

import time
from collections.abc import Callable, Sequence

import attrs
import structlog

from gpupoold.api import Json
from gpupoold.api.priority_classes import PRIORITY_CLASSES
from gpupoold.api.records import Borrower, Shape, Tenant
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.informers import Informers
from gpupoold.kube.client import Fenced
from gpupoold.policy.actions import Action
from gpupoold.policy.core import Core
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.observed import Record
from gpupoold.policy.reasons import Why
from gpupoold.policy.reclaim.victims import Shortage, in_victim_order, select_victims
from gpupoold.policy.state.ledger import Drain, NodeInfo, add

log = structlog.get_logger(__name__)

IMAGINARY = "imaginary"


class DryRunCore(Core):
    """Does for imaginary borrowers what kube-scheduler would, if it could see them."""

    def observe(self, old: Record | None, new: Record | None, now: float) -> list[Action]:
        actions = super().observe(old, new, now)
        if not (isinstance(new, Tenant) and (info := self.ledger.nodes.get(new.node))):
            return actions
        if self.observed.watches.relisted is not None:  # tenants that are gone may still count
            return actions
        here = [each for each in info.live.values() if each.uid in ("", IMAGINARY)]
        contested = new.shape.requests.keys() & {r for each in here for r in each.shape.requests}
        shortage = Shortage({name: -_unused(info, name) for name in contested})
        if not (victims := select_victims(shortage, in_victim_order(here))):
            return actions
        self._replan()
        waiting = old.shape if isinstance(old, Tenant) and not old.node else None
        if waiting and (other := self._free_for(waiting, victims)):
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
        constraints = attrs.evolve(tenant, requests={})  # the scheduler knows of no kept room
        for node in pool.nodes.values():
            if (
                all(_unused(node.info, name) >= amount for name, amount in needs)
                and node.hardware == own.hardware
                and not node.skip
                and could_use(node.info, constraints)
            ):
                return node.name
        return None


def _unused(info: NodeInfo, resource: str) -> int:
    allocatable = info.node.allocatable.get(resource, 0) if info.node else 0
    lent = sum(each.shape.requests.get(resource, 0) for each in info.live.values())
    return allocatable - info.tenancy.get(resource, 0) - lent


class DryRunWriter:
    dry_run = True

    def __init__(self, informers: Informers) -> None:
        self._observe = informers.observe
        for priority_class in PRIORITY_CLASSES:  # these need not be installed either
            self._observe(None, priority_class)

    async def is_current(self, pool: GPUPool) -> bool:
        return True

    async def create(self, start: Start, still_right: Callable[[], bool]) -> None:
        if not still_right():
            raise Fenced
        borrower = as_borrower(start, time.time())
        self._observe(None, attrs.evolve(borrower, uid=IMAGINARY, bound=True, ready=True))

    async def exists(self, borrower: str) -> bool:
        return False

    async def delete(self, borrower: Borrower, *, force: bool, timeout: float) -> None:
        if borrower.uid == IMAGINARY:
            self._observe(borrower, None)

    async def status(self, resource: GPUPool | InferenceWorkload, status: Json) -> None:
        kind = type(resource).__name__
        log.info("would set status", kind=kind, name=resource.name, status=status)

    async def event(self, event: Json) -> None:
        """The recorder has logged it already."""
