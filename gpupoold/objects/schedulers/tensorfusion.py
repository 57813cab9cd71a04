"""Reads TensorFusion's annotations and verdicts."""

from gpupoold.api.records import schedulers as keys
from gpupoold.objects.schedulers.wire import Integration, count, short
from gpupoold.settings.units import parse_quantity


def _vram(text: str) -> str:
    if (amount := parse_quantity(text)) > 1 << 50:
        # No ValueError, since without the annotation a node would be cleared for the pod in vain.
        raise OverflowError(f"{keys.FUSION_VRAM} is over 1Pi")
    return str(amount)


TENSORFUSION = Integration(
    [],
    {
        keys.FUSION_COUNT: count,
        keys.FUSION_MODEL: short,
        keys.FUSION_VENDOR: short,
        keys.FUSION_VRAM: _vram,
    },
)


def is_over_quota(scheduler: str, message: str) -> bool:
    """Only the message tells a GPUResourceQuota that is used up from a lack of cards."""
    return scheduler == keys.FUSION_SCHEDULER and "quota exceeded in namespace" in message
