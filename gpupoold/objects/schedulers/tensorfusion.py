"""Reads TensorFusion's annotations."""

from gpupoold.api.records.schedulers import FUSION_COUNT, FUSION_MODEL, FUSION_VRAM
from gpupoold.objects.schedulers.wire import Integration, count, short
from gpupoold.settings.units import parse_quantity


def _vram(text: str) -> str:
    if (amount := parse_quantity(text)) > 1 << 50:
        # No ValueError, since without the annotation a node would be cleared for the pod in vain.
        raise OverflowError(f"{FUSION_VRAM} is over 1Pi")
    return str(amount)


TENSORFUSION = Integration([], {FUSION_COUNT: count, FUSION_MODEL: short, FUSION_VRAM: _vram})
