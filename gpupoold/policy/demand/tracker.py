"""Follows tenants and their schedulers' objects, and keeps the demands that they amount to."""

from collections import Counter
from typing import Any

import attrs

from gpupoold.api.records import Borrower, Shape, Tenant, Waiting
from gpupoold.api.records.demand import Demand
from gpupoold.api.records.kueue import LocalQueue
from gpupoold.api.records.schedulers import Group, Scheduler, SchedulerObject
from gpupoold.api.records.waits import MOST_PODS
from gpupoold.policy.demand import kai, schedulers, volcano, yunikorn
from gpupoold.policy.demand.gangs import (
    PER_POD,
    Job,
    JobDemand,
    PodSignature,
    SharedObjects,
    job_key,
)
from gpupoold.policy.demand.kueue.backlog import Backlog
from gpupoold.policy.demand.kueue.jobs import key_of
from gpupoold.policy.demand.overcommit import Overcommit
from gpupoold.policy.demand.quotas import within
from gpupoold.policy.demand.reshape import with_labels
from gpupoold.policy.demand.schedulers import SCHEDULERS, Membership, membership
from gpupoold.policy.demand.stale import Stale
from gpupoold.policy.indexes import tally
from gpupoold.policy.selectors import selected_keys
from gpupoold.policy.state.node_info import add
from gpupoold.policy.state.set_aside import SetAside

_KEYS_KEPT = 10_000  # of labels that no pod selects on any more


class Demands:
    """Events only mark what they touch. `refresh` does the work, once for any number of them."""

    def __init__(self, set_aside: SetAside) -> None:
        self.current: dict[str, Demand] = {}
        self.served: set[str] = set()  # demands that the last refresh removed for having their room
        self.requoted: list[Demand] = []  # of which it changed only what is left of their quotas
        self.selected = Counter[str]()  # label keys, and how many pods' affinities look at each
        self.overcommit = Overcommit()
        self._set_aside = set_aside
        self._signatures: dict[str, PodSignature] = {}  # by UID, as each was counted
        self._unbound: dict[str, tuple[Tenant, Job | None]] = {}  # by UID
        self._jobs: dict[str, Job] = {}
        self._shared = SharedObjects()
        self.kueue = Backlog(self._shared, set_aside)
        self._stale_pods: set[str] = set()
        self._stale_jobs: set[str] = set()
        self._stale_schedulers: set[Scheduler] = set()
        self._later_jobs, self._later_pods = Stale(), Stale()  # whose queues have changed
        self._just_bound: set[str] = set()

    @property
    def is_behind(self) -> bool:
        """Whether the last `refresh` left work for the next."""
        later = self._later_jobs or self._later_pods or self._stale_schedulers
        return bool(later) or self.kueue.is_behind

    def source(self, key: str) -> Tenant | Job | None:
        """The pod or the job whose demand has that key."""
        return self._unbound[key][0] if key in self._unbound else self._jobs.get(key)

    def tenant_changed(self, old: Tenant | None, new: Tenant | None) -> None:
        if old:
            old = self._unbound[old.uid][0] if old.waiting else old
            if old.shape.anti_affinity or old.shape.affinity or old.shape.spread:
                self.selected.subtract(selected_keys(old.shape))
            if member := membership(old):
                self._count(old, member, -1)
            if old.waiting:
                del self._unbound[old.uid]
                self._stale_pods.add(old.uid)
                if not (new and new.waiting):
                    self._set_aside.put("pod", old.uid, None)
                if new and new.node:
                    self._just_bound.add(old.uid)
        if new:
            new = self._judgeable(new, new.waiting) if new.waiting else new
            if new.shape.anti_affinity or new.shape.affinity or new.shape.spread:
                self._note_selectors(new.shape)
            job = self._count(new, member, 1) if (member := membership(new)) else None
            if new.waiting:
                self._unbound[new.uid] = new, job
                self._stale_pods.add(new.uid)

    def borrower_changed(self, uid: str, new: Borrower | None) -> None:
        taken_over = self._shared.taken_over
        before = bool(taken_over)
        (taken_over.add if new and yunikorn.has_taken_over(new) else taken_over.discard)(uid)
        if bool(taken_over) != before:
            self._stale_schedulers.add(Scheduler.YUNIKORN)

    def group_changed(self, old: SchedulerObject | None, new: SchedulerObject | None) -> None:
        if old:
            records, name = self._home(old)
            if records.get(name) is old:  # a relist shows a namesake before it removes this one
                del records[name]
        if new:
            records, name = self._home(new)
            records[name] = new
        for record, step in ((old, -1), (new, 1)):
            if record and record.scheduler is Scheduler.KUEUE:
                self.kueue.changed(record, step)

    def refresh(self, most: int | None = None) -> set[str]:
        """Brings `current` up to date, and returns the keys that came, changed or went.

        Of the jobs and pods that only a queue's change has touched, it takes `most` of each.
        """
        self.served, self._just_bound = self._just_bound, set()
        if (stale := self._stale_schedulers) and (most is None or not self._later_jobs):
            self._later_jobs.add(k for k, job in self._jobs.items() if job.scheduler in stale)
            stale.clear()
        assignments = self.kueue.refresh(all_queues=most is None)
        self._later_jobs.add(map(key_of, assignments.changed))
        keys = *map(key_of, assignments.came_or_went), *self._later_jobs.take(most)
        self._stale_jobs.update(key for key in keys if key in self._jobs)
        found = {key: self._job_demand(self._jobs[key]) for key in self._stale_jobs}
        self._stale_pods.update(self._later_pods.take(most))
        found |= {uid: self._pod_demand(uid) for uid in self._stale_pods}
        self._stale_jobs, self._stale_pods = set(), set()
        changed = {key for key, demand in found.items() if demand != self.current.get(key)}
        same = (each for key, each in found.items() if each and key not in changed)
        self.requoted = [each for each in same if each.quotas]
        self.current |= {each.key: each for each in self.requoted}
        for key in changed:
            if demand := found[key]:
                self.current[key] = demand
            else:
                del self.current[key]
        return changed

    def _judgeable(self, pod: Tenant, waiting: Waiting) -> Tenant:
        """The pod, or one that asks for nothing if it cannot be told what it needs."""
        with self._set_aside.guard("pod", pod.uid, f"pod {pod.shape.namespace}/{pod.name}"):
            schedulers.needs(pod, waiting)
            kai.per_card(pod)
            return pod
        return attrs.evolve(pod, waiting=Waiting(gated=True))

    def _job_demand(self, job: Job) -> Demand | None:
        _, demand = SCHEDULERS[job.scheduler]
        outcome: JobDemand = PER_POD  # failing all else, its pods are served one by one
        limits, job.limits = job.limits, ()
        with self._set_aside.guard("job", job.key, job.title):
            job.limits = schedulers.limits(job)
            outcome = demand(job)
        if isinstance(outcome, Demand):
            created = min(
                (each.created for each in job.objects.values() if each.created), default=0
            )
            outcome = within(job.limits, attrs.evolve(outcome, created=created))
        if outcome == job.outcome == PER_POD and limits != job.limits:
            self._later_pods.add(job.unbound)
        if (outcome == PER_POD) != (job.outcome == PER_POD):
            self._stale_pods.update(job.unbound)
        if outcome == PER_POD and job.placed:
            self.served.add(job.key)
        job.outcome = outcome
        if job.scheduler is Scheduler.VOLCANO:
            self.overcommit.put(job.key, volcano.inqueue(job))
        if not (job.objects or job.unbound or job.placed):
            del self._jobs[job.key]
            self._set_aside.put("job", job.key, None)
        return outcome if isinstance(outcome, Demand) else None

    def _pod_demand(self, uid: str) -> Demand | None:
        pod, job = self._unbound.get(uid, (None, None))
        if not pod or not (waiting := pod.waiting) or schedulers.held(pod, waiting):
            return None
        if not job or waiting.nominated:
            return schedulers.pod_demand(pod, waiting)
        alone = job.outcome == PER_POD
        return within(job.limits, schedulers.pod_demand(pod, waiting)) if alone else None

    def _home(self, record: SchedulerObject) -> tuple[dict[str, Any], str]:
        if isinstance(record, Group):
            job = self._job(record.scheduler, record.namespace, record.name)
            job.origin = record.origin or job.origin
            return job.objects, record.kind
        if not isinstance(record, LocalQueue):  # they are many, and the backlog knows their jobs
            self._stale_schedulers.add(record.scheduler)
        return self._shared[type(record)], record.name

    def _job(self, scheduler: Scheduler, namespace: str, name: str) -> Job:
        key = job_key(scheduler, namespace, name)
        self._stale_jobs.add(key)
        if key not in self._jobs:
            self._jobs[key] = Job(key, scheduler, namespace, name, self._shared)
        return self._jobs[key]

    def _count(self, pod: Tenant, member: Membership, step: int) -> Job:
        job = self._job(member.scheduler, pod.shape.namespace, member.name)
        waiting = pod.waiting
        if waiting and step > 0:
            if not (job.unbound or job.has_demand):  # a new wait begins
                job.members = {}
            if len(job.members) < MOST_PODS:
                job.members[pod.name] = waiting.origin
            job.unbound[pod.uid] = pod
        elif waiting:
            del job.unbound[pod.uid]
        if not waiting or waiting.nominated:
            if not pod.terminating:
                tally(job.placed, member.role, step)
                if job.scheduler is Scheduler.VOLCANO:
                    add(job.allocated, pod.shape.requests, step)
                tally(job.nodes, waiting.nominated if waiting else pod.node, step)
        elif schedulers.held(pod, waiting):
            job.held += step
        else:
            signature = self._signatures.pop(pod.uid, None)
            if not signature:
                signature = self._signatures[pod.uid] = self._signature(pod, waiting, member.role)
            tally(job.pending, signature, step)
            job.refused += step * schedulers.refused(waiting)
            job.urgent += step * schedulers.urgent(waiting)
        return job

    def _signature(self, pod: Tenant, waiting: Waiting, role: str) -> PodSignature:
        """Without the labels that nothing selects on, pods that differ by an index are equal."""
        needs = with_labels(schedulers.needs(pod, waiting), self.selected)
        return PodSignature(role, pod.priority, needs, kai.per_card(pod))

    def _note_selectors(self, shape: Shape) -> None:
        keys = selected_keys(shape)
        new_keys = {key for key in keys if key not in self.selected}
        self.selected.update(keys)
        if not new_keys:
            return
        if len(self.selected) > _KEYS_KEPT:
            self.selected += Counter()  # which drops the keys whose count is 0
        for uid in list(self._signatures):
            pod, _ = self._unbound[uid]
            if not new_keys.isdisjoint(pod.shape.labels) and (member := membership(pod)):
                self._count(pod, member, -1)
                self._count(pod, member, 1)
