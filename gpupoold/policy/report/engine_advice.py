"""Why a workload's engine would not run as its author expects."""

from collections.abc import Iterator

from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.api.start import Device
from gpupoold.engines.choice import engine_of
from gpupoold.policy.cards import CARDS, named_card
from gpupoold.policy.lending.images import image_objections

_FIRST_OPEN_PORT = 1024


def advise_engine(spec: WorkloadSpec, pool: GPUPool | None) -> Iterator[Problem]:
    """`spec` is merged with its profile, and `pool` is the one that it names, if that is known."""
    engine = engine_of(spec)
    if spec.vendor and not spec.image and spec.vendor.lower() not in engine.images:
        yield Problem("spec.vendor", f"needs spec.image, unless it is {' or '.join(engine.images)}")
    if card := named_card(spec.gpu_model or "", CARDS):
        device = Device("amd" if card.product.startswith("AMD") else "nvidia", card.product)
        if cause := next(image_objections(spec, device), None):
            yield Problem("spec.gpuModel", f"can run no replica, since {cause}")
    if engine.port < _FIRST_OPEN_PORT:
        only_root = f"is under {_FIRST_OPEN_PORT}, which on many nodes only root may listen on"
        yield Problem("spec.customEngine.port", only_root)
    if pool and pool.spec.cache.enabled and not engine.has_python:
        yield Problem("spec.engine", "is custom, so its replicas do not use the pool's model cache")
