"""What a borrower leaves on its node that speeds the next start, as keys to remember it by."""

import hashlib
import re
from typing import NamedTuple

from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Size, Workload
from gpupoold.borrower.scripts.fetch_weights import FORMATS
from gpupoold.engines.choice import engine_of

# Kinds of key: an image on a node, a model in a node's cache, and a model in a shared claim.
IMAGE, CACHE, CLAIM = "image", "cache", "claim"
KEY = re.compile(rf"({IMAGE}|{CACHE}|{CLAIM})-[0-9a-f]{{12}}")

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# With these the engine loads other files than we would fetch, or from another place.
_UNFORESEEN = {"--download-dir", "--ignore-patterns", "--config"}


class Download(NamedTuple):
    model: str
    revision: str
    load_format: str


def download_of(workload: Workload) -> Download | None:
    """What its engine takes from the Hugging Face hub, if that can be told and fetched ahead."""
    engine = engine_of(workload.spec)
    flags = engine.flags.flags_in(workload.spec.args)
    load_format = flags.get("--load-format", "auto").lower()
    foreseen = load_format in FORMATS and _UNFORESEEN.isdisjoint(flags)
    if not (engine.has_python and foreseen and _REPOSITORY.fullmatch(workload.model)):
        return None
    return Download(workload.model, flags.get("--revision", ""), load_format)


def image_key(workload: Workload, size: Size) -> str:
    return _key(IMAGE, workload.spec.image or engine_of(workload.spec).images[size.device.vendor])


def cache_key(workload: Workload, pool: GPUPool) -> str:
    """Empty if nothing is cached. A model that needs no download still has its compile caches."""
    cache = pool.spec.cache
    if not (cache.enabled and engine_of(workload.spec).has_python):
        return ""
    kind, place = (CLAIM, cache.claim_name) if cache.claim_name else (CACHE, cache.host_path or "")
    return _key(kind, place.rstrip("/"), *(download_of(workload) or (workload.model,)))


def model_key(model: str) -> str:
    """For a borrower that does not say what it leaves, as those of earlier releases do not."""
    return _key(CACHE, model)


def _key(kind: str, *parts: str) -> str:
    return f"{kind}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"
