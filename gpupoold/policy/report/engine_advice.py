"""Why a workload's engine would not run as its author expects."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from gpupoold.api.resources.pod_template.merge import mount_path
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.api.start import Device
from gpupoold.borrower.template import merged_templates
from gpupoold.engines.choice import engine_of
from gpupoold.engines.names import is_in_object_store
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
        if cause := next(image_objections(spec, PoolSpec(), device), None):
            yield Problem("spec.gpuModel", f"can run no replica, since {cause}")
    if engine.port < _FIRST_OPEN_PORT:
        only_root = f"is under {_FIRST_OPEN_PORT}, which on many nodes only root may listen on"
        yield Problem("spec.customEngine.port", only_root)
    if pool and pool.spec.cache.enabled and not engine.has_python:
        yield Problem("spec.engine", "is custom, so its replicas do not use the pool's model cache")


def advise_model(spec: WorkloadSpec, pools: Sequence[GPUPool]) -> Iterator[Problem]:
    """`pools` are those that it could run in, as far as they are known."""
    if spec.image or not (model := spec.model):  # another image may hold the model, or read more
        return
    if "://" in model and not is_in_object_store(model):
        yield Problem("spec.model", "is a URL, but only s3://, gs:// and az:// are streamed")
    if model.startswith("/") and pools:
        mounted = (path for pool in pools for path in _mounted(spec, pool))
        if not any(map(PurePosixPath(model).is_relative_to, mounted)):
            yield Problem("spec.model", "is a path at which no podTemplate mounts a volume")


def _mounted(spec: WorkloadSpec, pool: GPUPool) -> Iterator[str]:
    merged = merged_templates(pool.spec.pod_template, spec.pod_template)
    for engine in merged.get("spec", {}).get("containers", ()):
        yield from map(mount_path, engine.get("volumeMounts", ()))
