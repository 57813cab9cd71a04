"""NVIDIA's KAI scheduler: gangs, queues, and fractions of cards."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Requirement, Tenant, Waiting, schedulers
from gpupoold.api.records.demand import Demand, PodSet, TopologyRequest
from gpupoold.api.records.schedulers import KaiGroup, KaiQueue, KaiTopology, SubGroup
from gpupoold.policy.demand.gangs import Job, JobDemand, from_group, from_pod_group
from gpupoold.policy.demand.quotas import Limit, with_parents
from gpupoold.policy.demand.reshape import on_cards, preferring

_NON_PREEMPTIBLE = 100  # the lowest priority that is
_CARD = "runai-gpu-group"  # on a reservation pod and on the fractions that share its card


def job_of(pod: Tenant) -> tuple[str | None, str]:
    role = pod.shape.labels.get("kai.scheduler/subgroup-name", "")
    return pod.annotations.get(schedulers.KAI_GROUP), role


def demand(job: Job) -> JobDemand:
    if not isinstance(group := job.objects.get("PodGroup"), KaiGroup):
        return from_pod_group(job)
    outcome = _from_group(job, group)
    if not (isinstance(outcome, Demand) and group.node_pool):
        return outcome
    # Only KAI's settings say whether the label divides the cluster.
    return preferring(outcome, Requirement(schedulers.KAI_NODE_POOL, "In", (group.node_pool,)))


def _from_group(job: Job, group: KaiGroup) -> JobDemand:
    reasons = () if job.placed else group.reasons  # which KAI leaves as they are from then on
    if "NonPreemptibleOverQuota" in reasons or "QueueDoesNotExist" in reasons:
        return None
    # To get under a limit KAI evicts, but only if that leaves the job all the room it needs.
    evicts = not _is_preemptible(job, group) and group.queue in job.shared[KaiQueue]
    if "OverLimit" in reasons and not evicts:
        return None
    root, urgent = group.root, bool(reasons)
    group = attrs.evolve(group, minimum=root.minimum, topology=_node_label(job, root))
    if not root.children:
        return from_group(job, group, urgent=urgent)
    pods = job.placed.copy()
    for kind, count in job.pending.items():
        pods[kind.role] += count
    if (parts := _required(job, root, pods, None)) is None:
        return None
    group = attrs.evolve(group, minimum=0, roles={each.name: each.minimum for each in parts})
    near = {each.name: each.topology for each in parts if each.topology}
    return from_group(job, group, urgent=urgent, near=near)


class _Part(NamedTuple):
    """A subgroup whose pods must start."""

    name: str
    minimum: int
    topology: TopologyRequest | None


def _required(
    job: Job, sub: SubGroup, pods: Counter[str], topology: TopologyRequest | None
) -> list[_Part] | None:
    """The parts that meet a subgroup's minimum with the fewest further pods, if it has enough."""
    if sub.name and sub.level:  # a pod set has one request, and the innermost is the hardest
        topology = TopologyRequest(_node_label(job, sub), sub.name)
    if not sub.children:
        return [_Part(sub.name, sub.minimum, topology)] if pods[sub.name] >= sub.minimum else None
    children = (_required(job, each, pods, topology) for each in sub.children)
    ready = [each for each in children if each is not None]
    ready.sort(key=lambda parts: sum(max(p.minimum - job.placed[p.name], 0) for p in parts))
    if len(ready) < sub.minimum:
        return None
    return [part for parts in ready[: sub.minimum] for part in parts]


def _node_label(job: Job, sub: SubGroup) -> str:
    topology = job.shared[KaiTopology].get(sub.topology)
    return topology.aliases.get(sub.level, sub.level) if topology else sub.level


def limits(job: Job) -> tuple[Limit, ...]:
    """KAI judges each job alone, and says nothing more of one that has begun."""
    group = job.objects.get("PodGroup")
    # A fraction needs a whole card cleared, but less than that of a quota.
    if not isinstance(group, KaiGroup) or any(kind.pod.shares_cards for kind in job.pending):
        return ()
    preemptible = _is_preemptible(job, group)
    whose = "" if preemptible else " for non-preemptible jobs"
    return tuple(
        Limit(f"KAI Queue {queue.name}{whose}", resource, left)
        for queue in with_parents(job.shared[KaiQueue], group.queue)
        for resource, left in (queue.room if preemptible else queue.non_preemptible_room).items()
    )


def _is_preemptible(job: Job, group: KaiGroup) -> bool:
    if group.preemptible is not None:
        return group.preemptible
    return all(kind.priority < _NON_PREEMPTIBLE for kind in job.pending)


def needs(pod: Tenant, waiting: Waiting) -> PodSet | None:
    """A fraction needs a whole card that no borrower is on."""
    asked = pod.annotations
    fraction = schedulers.KAI_FRACTION in asked or schedulers.KAI_MEMORY in asked
    # `gpu-memory` has no prefix, so we also check that the pod is KAI's.
    ours = waiting.scheduler == "kai-scheduler" or schedulers.KAI_GROUP in asked
    if not (fraction and ours):
        return None
    cards = int(asked.get(schedulers.KAI_DEVICES, 1))
    memory = int(asked.get(schedulers.KAI_MEMORY, 0))
    return PodSet(on_cards(pod.shape, cards, memory), shares_cards=True)


def per_card(pod: Tenant) -> int:
    fraction = pod.annotations.get(schedulers.KAI_FRACTION)
    return math.floor(1 / float(fraction)) if fraction and job_of(pod)[0] else 1


def unused_reservations(tenants: Iterable[Tenant]) -> int:
    """How many of a node's reserved cards no fraction is bound to yet."""
    reserved: set[str] = set()
    used: set[str] = set()
    for shape in (tenant.shape for tenant in tenants if not tenant.terminating):
        cards = (card for key, card in shape.labels.items() if key.startswith(_CARD))
        (reserved if NVIDIA_GPU in shape.requests else used).update(cards)
    return len(reserved - used)
