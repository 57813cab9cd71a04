"""Reads what a borrower's annotations say about its engine."""

import re
from functools import lru_cache

from gpupoold.api import names
from gpupoold.api.records import EngineTraits, Labels
from gpupoold.api.resources.custom_engine import HEALTH_PATH, MAX_LOAD_METRICS, METRIC_NAME

_RELEASED = EngineTraits()
_LOAD_METRICS = re.compile(f"{METRIC_NAME}(,{METRIC_NAME}){{0,{MAX_LOAD_METRICS - 1}}}")


def read_traits(annotations: Labels) -> EngineTraits:
    """These are untrusted. The path goes into a URL, whose host it must not change."""
    path, metrics = annotations.get(names.HEALTH_PATH, ""), annotations.get(names.LOAD_METRICS)
    tflops = annotations.get(names.CARD_TFLOPS, "")
    return _traits(
        annotations.get(names.CONTINUES, "true") == "true",
        path if re.fullmatch(HEALTH_PATH, path) else _RELEASED.health_path,
        metrics if metrics is None or _LOAD_METRICS.fullmatch(metrics) else "",
        annotations.get(names.TAKES_PRIORITY) == "true",
        int(tflops) if re.fullmatch("[0-9]{1,6}", tflops) else 0,
        annotations.get(names.TOKENIZER, "")[:64],
    )


@lru_cache(maxsize=256)  # so that a workload's borrowers share one
def _traits(
    continues: bool,
    health_path: str,
    metrics: str | None,
    takes_priority: bool,
    tflops: int,
    tokenizer: str,
) -> EngineTraits:
    gauges = _RELEASED.load_gauges if metrics is None else filter(None, metrics.split(","))
    return EngineTraits(continues, health_path, tuple(gauges), takes_priority, tflops, tokenizer)
