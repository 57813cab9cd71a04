"""Reads TensorFusion's annotations."""

from gpupoold.api.records.schedulers import FUSION_COUNT, FUSION_MODEL, FUSION_VRAM
from gpupoold.objects.schedulers.wire import Integration, count
from gpupoold.settings.units import parse_quantity

TENSORFUSION = Integration(
    [], {FUSION_COUNT: count, FUSION_MODEL: str, FUSION_VRAM: lambda q: str(parse_quantity(q))}
)
