"""The causes that a drain can have had.

Doubt never delays a reclaim, so the operator may act on a stale cache, and a refused delete may
land late. A cause therefore counts if it held in any state since the last calm spell. The drain's
Event narrows which cause to look for, and can never stand in for one. But an operator that started
the borrower has read its pool, and no earlier state of the pool counts.
"""

from collections.abc import Iterator, Sequence

import attrs

from benchmarks.faults.history import Change
from benchmarks.faults.world import BRAKE, Pod, World, total
from tests.support.audit import Write

_PATIENCE = 3  # seconds in which a tenant that may preempt is the scheduler's business


@attrs.frozen
class Drain:
    change: Change
    write: Write
    reason: str
    named: str
    known: int  # the oldest revision of the pool that the operator can have had
    spent: dict[str, set[str]]

    def causes(self, window: list[World], unseen: Sequence[Pod] = ()) -> Iterator[str]:
        """A tenant's name, or else a reason."""
        yield from self._limits(window, unseen)
        yield from self.tenants(window)

    def _limits(self, window: list[World], unseen: Sequence[Pod]) -> Iterator[str]:
        borrower, node = self.change.pod, self.change.pod.place
        most = total(pod for pod in unseen if pod.pool == borrower.pool)
        most += max(total(world.staying(pool=borrower.pool)) for world in window)
        replicas = sum(pod.workload == borrower.workload for pod in unseen)
        replicas += max(len(w.staying(workload=borrower.workload)) for w in window)
        flapped = any(node in world.nodes and world.nodes[node].flapping for world in window)
        for world in window:
            then = world.pods.get(borrower.name, borrower)
            pool, wanted = world.pool_of(borrower), world.workloads.get(borrower.workload)
            # The brake is an annotation, so a read cannot tell that it was on and is off again.
            counts = world.revision >= self.known
            closed = pool and pool.closed and (counts or pool.closed == BRAKE)
            unclaimed = (
                borrower.has_claim and borrower.name not in world.claims and not borrower.ready
            )
            held = {
                "PoolRemoved": counts and not pool,
                "InferenceDisabled": closed,
                "ScheduleInactive": closed,
                "OverCapacity": counts and pool and most > pool.cap,
                "NodeUnavailable": node not in _usable(world)
                or (flapped and (then.unschedulable or then.ended))
                or (unclaimed and borrower.name not in self.change.before.claims),
                "ScaleDown": not wanted or replicas > wanted.replicas,
                "SpecChanged": wanted and wanted.seed != borrower.seed,
                "Displaced": self.reason in ("", "Displaced")
                and outranked(world, borrower, unseen),
                "Unhealthy": then.ended or unclaimed,
            }
            yield from (why for why in held if held[why] and self.reason in ("", why))

    def tenants(self, window: list[World]) -> Iterator[str]:
        # The watch on nodes may be at another moment than the watch on pods.
        steady = set.intersection(*map(_usable, window))
        steady -= {name for world in window for name, each in world.nodes.items() if each.flapping}
        seen = {name: each for world in window for name, each in world.nodes.items()}
        reclaim = self.reason in ("", "TenantReclaim", "Unhealthy")
        for world in window:
            world = world if world.nodes == seen else attrs.evolve(world, nodes=seen)
            if reclaim and self._in_the_way(world):
                yield "unbound"
            for tenant in world.waiting:
                # Until the kubelet has rejected it, such a pod overfills its node.
                told = reclaim or (tenant.names_node and self.reason == "OverCapacity")
                if told and self._needs(world, tenant, steady):
                    yield tenant.name

    def _in_the_way(self, world: World) -> bool:
        """One that is not bound yet serves nobody, and could beat a tenant to the room."""
        borrower = self.change.pod
        then = world.pods.get(borrower.name)
        if then.node if then else borrower.ready:
            return False
        short = world.room(borrower.pin) < (0 if then else borrower.gpus)
        return bool((then and then.unschedulable) or short or world.contested(borrower.pin))

    def _needs(self, world: World, tenant: Pod, steady: set[str]) -> bool:
        node = self.change.pod.place
        # Kueue gives no verdict on a job that is like one which it has just turned down.
        like = world.waiting if tenant.queued else [tenant]
        refused = any(each.unschedulable and each.queued == tenant.queued for each in like)
        due = tenant.names_node or (refused and not tenant.preempts)
        if self.named not in ("", tenant.job or tenant.name) or node not in world.homes(tenant):
            return False
        if not due and self.write.received < tenant.created + _PATIENCE:
            return False
        world = world.without(self.spent[tenant.name])
        known = {node} if tenant.nominated == node else {node, *steady}

        def certain(home: str) -> int:
            return world.room(home) - world.contested(home, but=tenant.name) if home in known else 0

        return not world.fits(tenant, certain)


def _usable(world: World) -> set[str]:
    return world.nodes.keys() - {pod.place for pod in world.pods.values() if pod.unreadable}


def outranked(world: World, borrower: Pod, unseen: Sequence[Pod]) -> bool:
    """Whether a workload that lacks replicas has a higher QoS, or the same and fewer GPUs.

    Any such workload outranks a replica that still starts above its own workload's `replicas`.
    """
    if not (own := world.workloads.get(borrower.workload)):
        return False
    others = (pod for pod in (*world.staying(), *unseen) if pod.name != borrower.name)
    siblings = [pod for pod in others if pod.workload == borrower.workload]
    surge = len(siblings) >= own.replicas and not world.pods.get(borrower.name, borrower).ready
    for name, rival in world.workloads.items():
        has = world.staying(workload=name)
        fairer = rival.priority == own.priority and total(has) + rival.gpus <= total(siblings)
        if len(has) < rival.replicas and (rival.priority > own.priority or fairer or surge):
            return True
    return False
