"""The list of schedulers, and the annotations that are kept for them."""

from functools import lru_cache

import structlog

from gpupoold.api.records import Labels
from gpupoold.kube.wire import Meta
from gpupoold.objects.schedulers.coscheduling import COSCHEDULING
from gpupoold.objects.schedulers.kai import KAI
from gpupoold.objects.schedulers.kubernetes import KUBERNETES
from gpupoold.objects.schedulers.kueue import KUEUE
from gpupoold.objects.schedulers.tensorfusion import TENSORFUSION
from gpupoold.objects.schedulers.volcano import VOLCANO
from gpupoold.objects.schedulers.yunikorn import YUNIKORN

log = structlog.get_logger(__name__)

_INTEGRATIONS = KUEUE, VOLCANO, COSCHEDULING, KAI, KUBERNETES, YUNIKORN, TENSORFUSION

SOURCES = [source for each in _INTEGRATIONS for source in each.sources]
_ALWAYS = {key for each in _INTEGRATIONS for key in each.annotations}
_UNTIL_BOUND = {key: read for each in _INTEGRATIONS for key, read in each.until_bound.items()}
_NONE: Labels = {}  # shared by nearly every pod


def read_annotations(meta: Meta, *, bound: bool) -> Labels:
    kept = {key: text for key, text in meta.annotations.items() if key in _ALWAYS}
    if not bound:
        for key in _UNTIL_BOUND.keys() & meta.annotations.keys():
            try:
                kept[key] = _UNTIL_BOUND[key](meta.annotations[key])
            except (ValueError, RecursionError) as error:
                _warn_once(f"{meta.namespace}/{meta.name}", key, str(error)[:200])
    return kept or _NONE


@lru_cache(maxsize=8192)
def _warn_once(pod: str, annotation: str, cause: str) -> None:
    log.warning("skipping a malformed annotation", pod=pod, annotation=annotation, cause=cause)
