"""NVIDIA's KAI scheduler: gangs, and fractions of cards."""

import math
from collections.abc import Iterable

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Tenant, Waiting, schedulers
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.demand.gangs import Job, JobDemand, from_pod_group
from gpupoold.policy.demand.reshape import on_cards

_QUOTA = {"NonPreemptibleOverQuota", "OverLimit", "QueueDoesNotExist"}
_CARD = "runai-gpu-group"  # on a reservation pod and on the fractions that share its card


def job_of(pod: Tenant) -> tuple[str | None, str]:
    role = pod.shape.labels.get("kai.scheduler/subgroup-name", "")
    return pod.annotations.get(schedulers.KAI_GROUP), role


def demand(job: Job) -> JobDemand:
    reasons = group.reasons if (group := job.objects.get("PodGroup")) else ()
    return None if _QUOTA.intersection(reasons) else from_pod_group(job, urgent=bool(reasons))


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
