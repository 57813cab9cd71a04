"""The sentences that the text and the page share."""

from datetime import datetime
from typing import Any

import yaml

from gpupoold.api.resources.schedule import zone
from gpupoold.reports.numbers import amount, count, length, money, price, share
from gpupoold.reports.records import Outcome, Report, Simulation, Suggestion


class _Dumper(yaml.SafeDumper):
    """Writes as a person would: no anchors, and every time of day in quotes."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if ":" in value else style)


def answer(result: Simulation | Report) -> str:
    if isinstance(result, Report):
        if not result.timeline and not result.gpu_hours.total:
            return "Nothing was measured in this period."
        return _yield(result, result, "Lending served")
    first, *others = result.outcomes
    subject = f"With {first.name}, lending" if others else "Lending"
    text = _yield(result, first, f"{subject} would have served")
    best = max(result.outcomes, key=lambda each: each.gpu_hours.serving)
    if (most := amount(best.gpu_hours.serving)) != amount(first.gpu_hours.serving):
        text += f" The most, {most} GPU-hours, would have come from {best.name}."
    return text


def _yield(result: Simulation | Report, run: Outcome | Report, served: str) -> str:
    idle, serving = run.gpu_hours.idle, run.gpu_hours.serving
    if amount(idle) == "0":
        return "No GPU was idle, so there was nothing to lend."
    if amount(serving) == "0":
        return f"{served} no model, out of {count(idle, 'idle GPU-hour')}."
    text = f"{served} models for {count(serving, 'GPU-hour')}"
    text += f", {share(serving, idle)} of the idle time"
    if (each := result.gpu_hour_price) is not None:
        text += f", worth {money(serving * each)} at {price(each)} a GPU-hour"
    return f"{text}."


def period(result: Simulation | Report) -> str:
    start, end = (
        f"{datetime.fromtimestamp(at, zone(result.timezone)):%a %Y-%m-%d %H:%M}"
        for at in (result.start, result.end)
    )
    return f"{length(result.end - result.start)}, from {start} to {end}, {result.timezone} time"


def heading(suggestion: Suggestion) -> str:
    return "Suggested settings" if suggestion.confirmed else "Other settings that were tried"


def as_yaml(suggestion: Suggestion) -> list[str]:
    if not suggestion.spec:
        return []
    spec = {"spec": suggestion.spec}
    text = yaml.dump(spec, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=72)
    return text.splitlines()


def warnings(result: Simulation | Report) -> list[str]:
    """Each one once, after the names of its pool files unless all of them have it."""
    if isinstance(result, Report):
        return []
    names: dict[str, list[str]] = {}
    for outcome in result.outcomes:
        for warning in dict.fromkeys(outcome.warnings):
            names.setdefault(warning, []).append(outcome.name)
    lines = [
        warning if len(where) == len(result.outcomes) else f"{', '.join(where)}: {warning}"
        for warning, where in names.items()
    ]
    if result.suggestion:
        run = result.suggestion.outcome
        lines += [f"{run.name}: {warning}" for warning in run.warnings if warning not in names]
    return lines
