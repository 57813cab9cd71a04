"""The list of schedulers, and the annotations that are kept for them."""

from gpupoold.api.records import Labels
from gpupoold.kube.wire import Meta
from gpupoold.objects.schedulers.coscheduling import COSCHEDULING
from gpupoold.objects.schedulers.kai import KAI
from gpupoold.objects.schedulers.kubernetes import KUBERNETES
from gpupoold.objects.schedulers.kueue import KUEUE
from gpupoold.objects.schedulers.tensorfusion import TENSORFUSION
from gpupoold.objects.schedulers.volcano import VOLCANO
from gpupoold.objects.schedulers.wire import short
from gpupoold.objects.schedulers.yunikorn import YUNIKORN

_INTEGRATIONS = KUEUE, VOLCANO, COSCHEDULING, KAI, KUBERNETES, YUNIKORN, TENSORFUSION

SOURCES = [source for each in _INTEGRATIONS for source in each.sources]
_ALWAYS = {key: short for each in _INTEGRATIONS for key in each.annotations}
_UNTIL_BOUND = _ALWAYS | {k: read for each in _INTEGRATIONS for k, read in each.until_bound.items()}
_NONE: Labels = {}  # shared by nearly every pod


def read_annotations(meta: Meta, *, bound: bool) -> tuple[Labels, Labels]:
    """Those that are kept, and what is wrong with each that is malformed."""
    readers, kept, malformed = _ALWAYS if bound else _UNTIL_BOUND, {}, {}
    for key, text in meta.annotations.items():
        if read := readers.get(key):
            try:
                kept[key] = read(text)
            except (ValueError, RecursionError) as error:
                malformed[key] = str(error)[:100]
    return kept or _NONE, malformed
