"""TensorFusion, whose webhook moves a pod's GPU request into annotations."""

import attrs

from gpupoold.api.names import AMD_GPU, HOSTNAME, NVIDIA_GPU
from gpupoold.api.records import PodTerm, Requirement, Shape, Tenant, Waiting, schedulers
from gpupoold.api.records.demand import Demand, PodSet
from gpupoold.policy.demand.reshape import devices, if_labelled, on_cards, preferring
from gpupoold.policy.selectors import IS_MODEL
from gpupoold.policy.state.nodes import FUSION_COMPONENT
from gpupoold.policy.state.selection import PRODUCT
from gpupoold.settings.units import parse_quantity

# On a worker's node every card looks free to us, but TensorFusion has found none that is.
_AWAY_FROM_WORKERS = PodTerm((Requirement(FUSION_COMPONENT, "In", ("worker",)),), HOSTNAME, None)
_IN_A_POOL = Requirement("tensor-fusion.ai/node-selector-hash", "Exists")


def needs(pod: Tenant, waiting: Waiting) -> PodSet | None:
    """A worker needs a whole node: it may be given a card that the device plugin has handed out."""
    if waiting.scheduler != schedulers.FUSION_SCHEDULER:
        return None
    if not _is_worker(pod):
        # In progressive migration it schedules all other GPU pods too, away from its workers.
        return PodSet(_apart(pod.shape, waiting)) if devices(pod.shape.requests) else None
    asked = pod.annotations
    memory = parse_quantity(asked.get(schedulers.FUSION_VRAM, "0")) >> 20
    # Its webhook adds a token resource, only to learn from the kubelet which container is which.
    real = {r: n for r, n in pod.shape.requests.items() if not r.startswith("tensor-fusion.ai/")}
    resource = AMD_GPU if asked.get(schedulers.FUSION_VENDOR) == "AMD" else NVIDIA_GPU
    shape = attrs.evolve(pod.shape, requests=real)
    shape = on_cards(shape, int(asked.get(schedulers.FUSION_COUNT, 1)), memory, resource)
    if model := asked.get(schedulers.FUSION_MODEL):
        shape = if_labelled(shape, Requirement(PRODUCT, IS_MODEL, (model,)))
    return PodSet(_apart(shape, waiting), whole_node=True)


def refined(pod: Tenant, waiting: Waiting, demand: Demand) -> Demand:
    """A card that the device plugin gives back does not wake a waiting worker."""
    if waiting.scheduler != schedulers.FUSION_SCHEDULER or not _is_worker(pod):
        return demand
    return attrs.evolve(preferring(demand, _IN_A_POOL), requeue=schedulers.FLUSH)


def _is_worker(pod: Tenant) -> bool:
    return pod.shape.labels.get(FUSION_COMPONENT) == "worker"


def _apart(shape: Shape, waiting: Waiting) -> Shape:
    if waiting.nominated:
        return shape
    # Without its own label, so that waiting workers can share the node that is cleared.
    labels = {key: value for key, value in shape.labels.items() if key != FUSION_COMPONENT}
    apart = (*shape.anti_affinity, _AWAY_FROM_WORKERS)
    return attrs.evolve(shape, labels=labels, anti_affinity=apart)
