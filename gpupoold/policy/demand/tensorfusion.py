"""TensorFusion, whose webhook moves a pod's GPU request into annotations."""

import attrs

from gpupoold.api.records import PodTerm, Requirement, Tenant, Waiting, schedulers
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.demand.reshape import if_labelled, on_cards
from gpupoold.policy.selectors import IS_MODEL
from gpupoold.policy.state.nodes import FUSION_COMPONENT, PRODUCT
from gpupoold.settings.units import parse_quantity

# On a worker's node every card looks free to us, but TensorFusion has found none that is.
_AWAY_FROM_WORKERS = PodTerm(
    (Requirement(FUSION_COMPONENT, "In", ("worker",)),), "kubernetes.io/hostname", None
)


def needs(pod: Tenant, waiting: Waiting) -> PodSet | None:
    """A whole node, since it picks cards without asking the device plugin which are taken."""
    if waiting.scheduler != "tensor-fusion-scheduler":
        return None
    asked = pod.annotations
    memory = parse_quantity(asked.get(schedulers.FUSION_VRAM, "0")) >> 20
    # Its webhook adds a token resource, only to learn from the kubelet which container is which.
    real = {r: n for r, n in pod.shape.requests.items() if not r.startswith("tensor-fusion.ai/")}
    shape = attrs.evolve(pod.shape, requests=real)
    shape = on_cards(shape, int(asked.get(schedulers.FUSION_COUNT, 1)), memory)
    if model := asked.get(schedulers.FUSION_MODEL):
        shape = if_labelled(shape, Requirement(PRODUCT, IS_MODEL, (model,)))
    if not waiting.nominated:
        # Without its own label, so that waiting workers can share the node that is cleared.
        labels = {key: value for key, value in shape.labels.items() if key != FUSION_COMPONENT}
        apart = (*shape.anti_affinity, _AWAY_FROM_WORKERS)
        shape = attrs.evolve(shape, labels=labels, anti_affinity=apart)
    return PodSet(shape, whole_node=True)
