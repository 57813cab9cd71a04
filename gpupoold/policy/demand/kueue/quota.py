"""How much quota a ClusterQueue has left, as Kueue reckons it, and how much it could preempt."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, cached_property

import attrs

from gpupoold.api.records.kueue import ClusterQueue, FlavorResource, ResourceQuota, Workload
from gpupoold.policy.demand.kueue.queues import Member

_NO_QUOTA = ResourceQuota()


@attrs.define
class Usage:
    """Some Workloads that hold quota, and their sum."""

    workloads: dict[int, Workload] = attrs.Factory(dict)  # by identity, since a name can be reused
    total: Counter[FlavorResource] = attrs.Factory(Counter)

    @classmethod
    def of(cls, workloads: Iterable[Workload]) -> "Usage":
        usage = cls()
        for each in workloads:
            usage.add(each)
        return usage

    def add(self, workload: Workload) -> None:
        assert workload.admission
        self.workloads[id(workload)] = workload
        self.total.update(workload.admission.usage)

    def remove(self, workload: Workload) -> None:
        assert workload.admission
        del self.workloads[id(workload)]
        self.total.subtract(workload.admission.usage)


NO_USAGE = Usage()


class Quotas:
    """The sums of one tree of cohorts. They hold until its usage or its configuration changes."""

    def __init__(self, root: Member, usage: Mapping[str, Usage]) -> None:
        self.root = root
        self._usage = usage
        self._subtree = cache(self._sum)
        self.reclaimable = cache(self._reclaimable)

    def usage(self, queue: ClusterQueue) -> Usage:
        return self._usage.get(queue.name, NO_USAGE)

    def available(self, member: Member, key: FlavorResource) -> int:
        """What it keeps for itself, and what its borrowing limit lets it have from its cohort."""
        quota, used, kept = self._subtree(member, key)
        if not member.parent:
            return quota - used
        from_parent = self.available(member.parent, key)
        if (limit := member.record.quotas.get(key, _NO_QUOTA).borrowing_limit) is not None:
            from_parent = min(from_parent, quota - max(used, kept) + limit)
        return max(0, kept - used) + from_parent

    def guaranteed(self, member: Member, key: FlavorResource) -> int:
        """The part of that which lending limits keep out of the root cohort."""
        _, used, kept = self._subtree(member, key)
        return max(0, kept - used) + self.guaranteed(member.parent, key) if member.parent else 0

    def _sum(self, member: Member, key: FlavorResource) -> tuple[int, int, int]:
        """Its quota and usage with what its children pass up, and the quota that it keeps."""
        record = member.record
        own = record.quotas.get(key, _NO_QUOTA)
        quota = own.nominal
        used = self.usage(record).total[key] if isinstance(record, ClusterQueue) else 0
        for child in member.children:
            its_quota, its_used, kept = self._subtree(child, key)
            quota += its_quota - kept
            used += max(0, its_used - kept)
        return quota, used, 0 if own.lending_limit is None else max(0, quota - own.lending_limit)

    def _reclaimable(self, below: float) -> Usage:
        """The Workloads under a priority in queues that borrow, and how much they borrow."""
        found = Usage()
        for queue in self.root.cluster_queues():
            usage = self.usage(queue)
            nominal = Counter({key: quota.nominal for key, quota in queue.quotas.items()})
            if borrowed := usage.total - nominal:
                victims = Usage.of(w for w in usage.workloads.values() if w.priority < below)
                found.workloads |= victims.workloads
                found.total += victims.total & borrowed
        return found


class Left(dict[FlavorResource, int]):
    """The quota for one Workload, once Kueue has preempted all that it may for it."""

    def __init__(self, quotas: Quotas, member: Member, queue: ClusterQueue, of: Workload) -> None:
        self._quotas, self._member, self._queue = quotas, member, queue
        self._own = self._others = NO_USAGE
        if policy := queue.within_cluster_queue:
            fields = 2 if policy == "LowerOrNewerEqualPriority" else 1
            running = quotas.usage(queue).workloads.values()
            self._own = Usage.of(w for w in running if w.order[:fields] > of.order[:fields])
        if member.parent and (policy := queue.reclaim_within_cohort):
            self._others = quotas.reclaimable(math.inf if policy == "Any" else of.priority)

    @cached_property
    def victims(self) -> frozenset[str]:
        """As NAMESPACE/NAME."""
        usage = self._quotas.usage(self._queue).workloads
        others = (each for key, each in self._others.workloads.items() if key not in usage)
        return frozenset(
            f"{w.namespace}/{w.name}" for w in (*self._own.workloads.values(), *others)
        )

    def __missing__(self, key: FlavorResource) -> int:
        left = self._quotas.available(self._member, key) + self._own.total[key]
        if reclaimable := self._others.total[key]:
            quota = self._queue.quotas.get(key, _NO_QUOTA)
            # It may reclaim only up to its nominal quota, unless it may borrow as it preempts.
            beyond = quota.borrowing_limit if self._queue.borrow_within_cohort else 0
            if beyond is not None:
                used = self._quotas.usage(self._queue).total[key] - self._own.total[key]
                reclaimable = min(reclaimable, quota.nominal + beyond - used - left)
            left += max(0, reclaimable)
        self[key] = left
        return left
