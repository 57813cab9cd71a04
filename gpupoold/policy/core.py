"""The one object that every driver talks to: the operator, its dry run, the commands and tests.

A driver tells it what was observed, how writes ended and the time, and carries out the actions
that come back. `now` is a monotonic clock and `wall` is Unix time. Starts, drains and reserved room
are in the ledger before a call returns, so the next decision sees them whatever has been sent.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import attrs

from gpupoold.api.gateway_report import GatewayReport
from gpupoold.api.names import DrainReason
from gpupoold.api.priority_classes import PriorityClass
from gpupoold.api.records import Borrower, RuntimeClass
from gpupoold.api.records.storage import Claim
from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool, SecretRef
from gpupoold.api.start import Start
from gpupoold.borrower.record import as_borrower
from gpupoold.policy.actions import Action, Create, Delete, Event
from gpupoold.policy.drains import DrainRequest
from gpupoold.policy.fit.protected import Protected
from gpupoold.policy.leadership import Leadership
from gpupoold.policy.lending.autoscale import Load
from gpupoold.policy.lending.availability import (
    Secrets,
    availability_of_pools,
    doubt_about,
    lead_time,
)
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.lending.limits import LONGEST_SLEEP, enforce_limits, enforce_pool_limits
from gpupoold.policy.lending.planner import Plan
from gpupoold.policy.lending.recheck import replace_gated
from gpupoold.policy.lending.resume import resume_flaps, resume_from_status
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.lending.usage import Sample
from gpupoold.policy.observed import Observed, Record
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.report.statuses import report
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.state.ledger import Drain
from gpupoold.policy.state.resources import same_but_for_status
from gpupoold.policy.state.watches import Watches

_CLOCK_CHECK = 5.0  # between plans under a schedule: the wall clock may jump, and no event says so
_PLANNED_FOR = Borrower | CustomResource | PriorityClass  # others matter through the inventory


class Step(NamedTuple):
    actions: list[Action]
    wake: float  # when to make the same call again, unless something changes first
    error: Exception | None = None  # that cut a plan short; its actions so far must still be done


class Core:
    prefetches = True
    simulated = False  # its clocks never jump, and nobody reads a status

    def __init__(self, namespace: str, settings: OperatorSettings) -> None:
        self.observed = Observed(namespace, settings.nodes)
        self.ledger = self.observed.ledger
        self.leading = False
        self._settings = settings
        self._sizer = Sizer(settings.cards, self.observed.runtime_classes)
        self._pools_changed = False
        self.leadership = Leadership.of(self.observed, self._settings)

    def take_over(self, now: float) -> list[Action]:
        self.leading = True
        self.leadership.reclaimer.resume(now)
        return self.leadership.drains.resume(now)

    def stand_by(self) -> None:
        self.leadership.reclaimer.close()
        self.leading, self.leadership = False, Leadership.of(self.observed, self._settings)

    # Observations.

    def observe(self, old: Record | None, new: Record | None, now: float) -> list[Action]:
        """Takes in a change to one object. None stands for an object that is not there."""
        drain = self.observed.update(old, new, now)
        if isinstance(old, _PLANNED_FOR) or isinstance(new, _PLANNED_FOR):
            self._replan()
            self._pools_changed |= any(isinstance(r, GPUPool | PriorityClass) for r in (old, new))
        elif isinstance(new or old, RuntimeClass) or self._is_our_claim(new):
            self._replan()  # a template may name it
        altered, self.observed.altered = self.observed.altered, []
        if not self.leading:
            return []
        if not drain:
            return self._drain(altered, now)
        self._replan()
        gone = drain.borrower.name not in self.ledger.drains
        return self.leadership.drains.pod_changed(drain, now, gone=gone)

    def _is_our_claim(self, record: Record | None) -> bool:
        namespace = self.observed.resources.namespace
        return isinstance(record, Claim) and record.name.startswith(f"{namespace}/")

    def observe_watches(self, watches: Watches) -> None:
        self.observed.watches_changed(watches)
        self._replan()

    def observe_sync(self, sync: SyncState) -> None:
        """From the first call on, the workloads are the control plane's."""
        self.leadership.sync = sync
        self._replan()

    def observe_secrets(self, secrets: Secrets) -> None:
        self.leadership.secrets = secrets
        self._replan()

    def secret_changed(self, secret: SecretRef) -> None:
        """It has another value, with which what has failed may work."""
        for pool in self.observed.resources.served(GPUPool).values():
            if pool.spec.hf_token_secret_ref == secret:
                self.observed.health.pool_changed(pool.name)
        self._replan()

    def admission_mended(self, workload: str, now: float, wall: float) -> list[Action]:
        """A new pod of that workload would be neither gated nor rewritten."""
        self.observed.health.workload_changed(workload)
        self._replan()
        return self._drain(replace_gated(self.view(now, wall), workload), now)

    def quota_answered(self, start: Start, error: str | None, now: float) -> None:
        """How admission answered a dry run that was to show whether a ResourceQuota has room."""
        cause = _refusal(start, error) if error else None
        self.observed.health.quota_answered(start, cause, now)
        self._replan()

    def engines_to_measure(self) -> list[Borrower]:
        wanted = self.leadership.desired.wanted
        scaled = {name for name, each in wanted.items() if each.workload.spec.autoscaling}
        return [
            b for b in self.ledger.live.values() if b.workload in scaled and b.ready and b.address
        ]

    @property
    def autoscales(self) -> bool:
        return any(e.workload.spec.autoscaling for e in self.leadership.desired.wanted.values())

    def observe_backlogs(self, reports: Sequence[GatewayReport | None], now: float) -> bool:
        """Comes before `observe_load`. Returns whether a plan is due."""
        desired = self.leadership.desired
        workloads = (each.workload for each in desired.wanted.values())
        if changed := desired.backlogs.observe(workloads, reports, now):
            self._replan()
        return changed

    def observe_load(self, loads: Mapping[str, Load], now: float) -> list[Action]:
        """Takes in the load on those engines, by workload."""
        desired = self.leadership.desired
        loads = desired.backlogs.without_batch_work(loads)
        desired.sleep.observe_load(loads, now)
        # So that one which has slept begins again with one replica.
        awake = (e.workload for n, e in desired.wanted.items() if not desired.sleep.is_asleep(n))
        if changes := list[Action](desired.autoscaler.observe(awake, loads, desired.backlogs, now)):
            self._replan()
        return changes

    def observe_usage(self, engine: Borrower, sample: Sample, now: float) -> bool:
        """Returns whether a plan is due."""
        if changed := self.leadership.desired.observe_usage(engine, sample, self._sizer, now):
            self._replan()
        return changed

    def observe_max_model_len(self, lengths: Mapping[str, int]) -> bool:
        """Takes them by workload, and returns whether a plan is due."""
        desired = self.leadership.desired
        if changed := not lengths.items() <= desired.max_model_len.items():
            self._replan()
        desired.max_model_len = lengths
        return changed

    def observe_gateways(self, reports: Sequence[GatewayReport], now: float) -> bool:
        """Takes an empty report for a gateway that gave none. Returns whether a plan is due."""
        if changed := self.leadership.desired.sleep.observe(reports, now):
            self._replan()
        return changed

    def engines_reported_hung(self, reports: Sequence[GatewayReport]) -> list[Borrower]:
        """Those that have hung for longest come first."""
        live = self.ledger.live
        found = sorted((-age, n) for r in reports for n, age in r.hung.items() if n in live)
        return [live[name] for name in dict.fromkeys(n for _, n in found) if live[name].ready]

    def observe_hangs(self, tokens: Mapping[str, float | None], now: float) -> list[Action]:
        """Takes how many tokens each of those engines has counted so far, if it tells."""
        if drains := self.leadership.hangs.observe(tokens, now):
            self._replan()
        return self._drain(drains, now)

    # Decisions.

    def reclaim(self, now: float) -> Step:
        """Decides for at most one waiting tenant, so that no call takes long."""
        reclaimer = self.leadership.reclaimer
        reclaimer.unused.watched_since = self.observed.watches.pods_since
        if actions := self.leadership.drains.begin(reclaimer.step(now), now):
            self._replan()
        while reclaimer.waits:
            actions.append(reclaimer.waits.pop())
        while reclaimer.awaited:  # a tenant now counts on these drains, whatever began them
            if drain := self.ledger.drains.get(reclaimer.awaited.pop()):
                actions.append(Delete(drain, urgent=True))
        return Step(actions, reclaimer.wake)

    def catch_up(self, now: float, most: int | None = None) -> bool:
        """Counts the GPUs of up to `most` changed nodes, and says whether that was all.

        `lend` and `view` do this themselves. A driver may do it first, in pieces.
        """
        resources, inventory = self.observed.resources, self.observed.inventory
        sampling = self.observed.sampling
        if self._pools_changed:
            self._pools_changed = False
            inventory.set_pools(resources.served(GPUPool).values())
            pools = (pool.record for pool in inventory.pools.values())
            valid = (pool.spec for pool in pools if pool.only_template_invalid or not pool.problem)
            # kube-scheduler evicts nobody for a claim.
            lending = [s for s in valid if s.workloads.inference and not s.device_class_name]
            sampling.configure(lending, self.observed.priorities.highest)
        inventory.set_preempting_flavors(self.observed.demands.kueue.queues.preempting_flavors)
        if not sampling.refresh(now, most):
            return False
        inventory.set_unlent(sampling.unlent)
        return inventory.refresh(now, most)

    def is_plan_due(self, now: float) -> bool:
        """Most tenants' events change nothing about GPUs, and cost no plan."""
        self.catch_up(now)
        return now >= self.leadership.plan_at or self.leadership.planned != self._versions()

    def lend(self, now: float, wall: float, suffixes: Iterator[str]) -> Step:
        """Plans for the whole cluster, if that is due. `suffixes` make pods' names unique.

        Whatever else fails, the brake, windows and caps still drain.
        """
        actions: list[Action] = []
        try:
            self.leadership.reclaimer.notice(now)
            for batch in self._plan(now, wall, suffixes) if self.is_plan_due(now) else ():
                actions += batch
        except Exception as error:
            self._replan()
            with suppress(Exception):  # the first error is the one to report
                actions += self._drain(enforce_pool_limits(self._snapshot(now, wall)), now)
            return Step(actions, now, error)
        return Step(actions, self.next_plan)

    @property
    def next_plan(self) -> float:
        return min(self.leadership.plan_at, self.observed.inventory.deadlines.next)

    def view(self, now: float, wall: float) -> Snapshot:
        self.leadership.desired.refresh(self.leadership.sync, now)
        return self._snapshot(now, wall)

    def _snapshot(self, now: float, wall: float) -> Snapshot:
        observed, lead = self.observed, self.leadership
        self.catch_up(now)
        lead.availability = availability_of_pools(
            observed, lead.sync, lead.secrets, lead.availability, wall
        )
        return Snapshot(
            now,
            wall,
            self.ledger,
            observed.inventory.pools,
            observed.health,
            observed.startups,
            observed.resources,
            observed.watches,
            lead.sync,
            lead.desired,
            lead.availability,
            self._sizer,
            self._settings.borrowers,
            lead.reclaimer.tenants.values(),
            lead.unplaced,
            observed.set_aside,
            observed.priorities,
            observed.sampling,
            observed.inventory.misplacing,
        )

    def _plan(self, now: float, wall: float, suffixes: Iterator[str]) -> Iterator[list[Action]]:
        """Yields each batch of actions as soon as it is in the ledger."""
        lead = self.leadership
        if not lead.resumed:
            lead.resumed = True
            resume_flaps(self.observed, now)
            self.catch_up(now)
            resume_from_status(self.observed, now, wall)
        snapshot = self.view(now, wall)
        yield self._end_prefetches(snapshot) if self.prefetches else []
        over_limits, deadline = enforce_limits(snapshot)
        yield self._drain(over_limits, now)
        self.catch_up(now)
        plan = Plan(snapshot, protected := lead.reclaimer.protected(), suffixes)
        self.ledger.for_batch = set(plan.for_batch)
        for start in plan.starts:
            self.ledger.put_borrower(as_borrower(start, wall))
            yield [Create(start)]
        yield self._drain([*plan.drains.values()], now)
        yield self._start_prefetches(snapshot, protected, suffixes) if self.prefetches else []
        self.catch_up(now)
        lead.desired.stable |= plan.rolled_out
        self.observed.health.review(plan.recovered, wall)
        lead.unplaced, lead.planned = plan.unplaced, self._versions()
        change = min((each.wake - wall for each in lead.availability.values()), default=math.inf)
        lead.plan_at = min(deadline, plan.wake, now + change)
        if self.simulated:
            return
        lead.plan_at = min(
            lead.plan_at, now + (_CLOCK_CHECK if change < math.inf else LONGEST_SLEEP)
        )
        yield [*lead.losses.news(snapshot.pools.values())]
        states = lead.prefetcher.states
        yield [report(attrs.evolve(snapshot, unplaced=plan.unplaced, prefetch=states))]

    def _end_prefetches(self, snapshot: Snapshot) -> list[Action]:
        lead, actions = self.leadership, list[Action]()
        with snapshot.set_aside.guard("prefetch", "end", "the pods that prefetch"):
            doubts = {
                name: doubt_about(pool.record, self.observed, lead.sync, lead.secrets)
                for name, pool in snapshot.pools.items()
            }
            for pod, cause in lead.prefetcher.review(snapshot, doubts):
                actions += [*self._drain([Drain(pod, None)], snapshot.now), Event(pod, cause)]
        return actions

    def _start_prefetches(
        self, snapshot: Snapshot, protected: Protected, suffixes: Iterator[str]
    ) -> list[Action]:
        actions = list[Action]()
        with snapshot.set_aside.guard("prefetch", "start", "the next prefetch"):
            for start in self.leadership.prefetcher.starts(snapshot, protected, suffixes):
                self.ledger.put_borrower(as_borrower(start, snapshot.wall))
                actions.append(Create(start))
        return actions

    def _drain(self, drains: list[Drain], now: float) -> list[Action]:
        for drain in drains:
            if not (drain.cause and drain.reason is DrainReason.UNHEALTHY):
                continue
            if drain.borrower.prefetches:
                self.leadership.prefetcher.failed(drain.borrower, drain.cause)
            else:
                self.observed.health.record_failure(drain.borrower, drain.cause, now)
        return self.leadership.drains.begin(drains, now)

    def _versions(self) -> tuple[int, ...]:
        parts = self.observed.inventory, self.leadership.reclaimer, self.observed.set_aside
        return *(each.version for each in parts), self.observed.priorities.lowest

    def _replan(self) -> None:
        self.leadership.plan_at = -math.inf

    # Creates, and how they end.

    def may_create(self, start: Start, wall: float) -> bool:
        """Whether nothing since the plan has taken the start's room or put it past a limit."""
        pool = self.observed.resources.pool(start.pool.uid)
        availability = self.leadership.availability.get(start.pool.name)
        lead = 0 if start.fetch else lead_time(start.pool.spec.preemption.grace_period, 0)
        is_open = bool(availability and not availability.blocked)
        return (
            self.ledger.is_staying(start.name)
            and bool(pool and same_but_for_status(pool, start.pool))
            and (self.leadership.prefetcher.may_create(start) if start.fetch else is_open)
            and (start.closes_at is None or wall < start.closes_at - lead)
            and not self.observed.watches.stale
            and (not start.joins or self.ledger.nodes[start.node].sharing(start.joins) > 1)
            and not any(
                map(self.ledger.nodes[start.node].is_overcommitted, start.size.shape.requests)
            )
        )

    def created(self, start: Start, wall: float) -> list[Action]:
        pod = as_borrower(start, wall)
        if pod.prefetches:
            return [Event(pod, Why.PREFETCH_BEGUN(pod.prefetches))]
        if pod.share:
            return [Event(pod, Why.LENT_SHARE(pod.share.vram, pod.claim, pod.model))]
        return [Event(pod, Why.LENT(pod.gpus, pod.resource, pod.model))]

    def create_refused(
        self, start: Start, error: str, now: float, wall: float, *, sent: bool = True
    ) -> list[Action]:
        pod, cause = as_borrower(start, wall), _refusal(start, error, sent)
        if pod.prefetches:
            cause = self.leadership.prefetcher.failed(pod, cause)
        else:
            self.observed.health.record_failure(pod, cause, now)
        return [Event(pod, cause), *self.not_created(start.name)]

    def claim_failed(self, name: str, error: str, now: float) -> list[Action]:
        """Its pod exists, and can never be scheduled."""
        borrower = self.ledger.borrower(name)
        self._replan()
        return self._drain([Drain(borrower, Why.CLAIM_NOT_CREATED(error))], now) if borrower else []

    def create_failed(self, start: Start, error: str, wall: float) -> None:
        """The server gave no verdict. The start still counts, since its pod may exist."""
        if not self.ledger.is_unseen(start.name):
            return
        pod, cause = as_borrower(start, wall), Why.CREATE_FAILED(error)
        if pod.prefetches:
            self.leadership.prefetcher.failed(pod, cause)
        else:
            self.observed.health.record_error(pod, cause)
        self._replan()

    def not_created(self, name: str) -> list[Action]:
        """Call this only when sure: until then, a start counts towards the limits."""
        if not self.ledger.is_unseen(name):
            return []
        self.ledger.drop_borrower(name)
        self._replan()
        return self.leadership.drains.forget(name)

    # Deletes, and how they end.

    def delete_order(self, name: str) -> list[str]:
        """A node's unbound borrowers go first, or they would beat the tenant to the freed room."""
        if not (drain := self.ledger.drains.get(name)):
            return []
        neighbours = self.ledger.nodes[drain.borrower.node].draining.values()
        return [*(each.name for each in neighbours if not each.bound), name]

    def next_request(self, name: str) -> tuple[DrainRequest, Drain] | None:
        """Answer with `deleted` or `checked`, and ask again. After a failure, just ask again."""
        return self.leadership.drains.next_request(name)

    def deleted(self, name: str, now: float) -> list[Action]:
        return self.leadership.drains.deleted(name, now)

    def checked(self, name: str, now: float, *, exists: bool) -> list[Action]:
        self._replan()
        return self.leadership.drains.checked(name, now, exists=exists)

    def timer_fired(self, name: str, now: float) -> list[Action]:
        return self.leadership.drains.timer_fired(name, now)


def _refusal(start: Start, error: str, sent: bool = True) -> Cause:
    """Without the pod's name, it reads the same at every try and for every workload."""
    error = error.replace(f'pods "{start.name}" is ', "")
    by = "the API server" if sent else "gpupoold"
    return Why.CREATE_REFUSED(by, error.replace(start.name, start.workload.name))
