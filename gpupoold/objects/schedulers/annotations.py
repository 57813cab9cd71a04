"""Keeps the annotations that a scheduler's dialect reads, and only those that make sense."""

import re
from collections.abc import Callable
from functools import lru_cache

import msgspec
import structlog

from gpupoold.api.records import Labels, schedulers
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.schedulers.wire import Count
from gpupoold.settings.units import parse_quantity

log = structlog.get_logger(__name__)


class _TaskGroup(Wire):
    min_member: Count


def _count(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError("not a whole number above zero")
    return text


def _fraction(text: str) -> str:
    if not 0.0001 <= float(text) <= 1:
        raise ValueError("not a fraction of one card")
    return text


def _gang_size(task_groups: str) -> str:
    return str(
        sum(each.min_member for each in msgspec.json.decode(task_groups, type=list[_TaskGroup]))
    )


def _quantity(text: str) -> str:
    return str(parse_quantity(text))


_MEMBERSHIP = {
    schedulers.VOLCANO_GROUP,
    schedulers.VOLCANO_TASK,
    schedulers.KAI_GROUP,
    schedulers.KUEUE_WORKLOAD,
    schedulers.KUEUE_GROUP,
    *schedulers.KUEUE_TOPOLOGY,
    schedulers.YUNIKORN_APP,
    schedulers.YUNIKORN_PLACEHOLDER,
}
# These matter only until the pod is bound. Each gives what is kept, or raises ValueError.
_NEEDS: dict[str, Callable[[str], str]] = {
    schedulers.KAI_FRACTION: _fraction,
    schedulers.KAI_MEMORY: _count,
    schedulers.KAI_DEVICES: _count,
    schedulers.KUEUE_GROUP_SIZE: _count,
    schedulers.YUNIKORN_TASK_GROUP: str,
    schedulers.YUNIKORN_TASK_GROUPS: _gang_size,
    schedulers.FUSION_COUNT: _count,
    schedulers.FUSION_MODEL: str,
    schedulers.FUSION_VRAM: _quantity,
}
_NOTHING: Labels = {}


def read_marks(meta: Meta, *, bound: bool) -> Labels:
    marks = {key: text for key, text in meta.annotations.items() if key in _MEMBERSHIP}
    if not bound:
        for key in _NEEDS.keys() & meta.annotations.keys():
            try:
                marks[key] = _NEEDS[key](meta.annotations[key])
            except (ValueError, RecursionError) as error:
                _warn_once(f"{meta.namespace}/{meta.name}", key, str(error)[:200])
    return marks or _NOTHING


@lru_cache(maxsize=8192)
def _warn_once(pod: str, annotation: str, cause: str) -> None:
    log.warning("skipping a malformed annotation", pod=pod, annotation=annotation, cause=cause)
