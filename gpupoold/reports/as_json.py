"""A result for programs. Lengths of time are in seconds."""

import json
import math
from collections.abc import Sequence
from typing import Any, get_args

import attrs

from gpupoold.api import Json
from gpupoold.api.resources.schedule import DAYS
from gpupoold.reports import hours
from gpupoold.reports.records import Hour, Outcome, Report, Simulation, Unlent, Use
from gpupoold.settings.units import format_time


def as_json(result: Simulation | Report) -> str:
    facts = _simulation(result) if isinstance(result, Simulation) else _report(result)
    header = {
        "kind": type(result).__name__,
        "source": result.source,
        "start": format_time(result.start),
        "end": format_time(result.end),
        "timezone": result.timezone,
        "gpuHourPrice": result.gpu_hour_price,
        "notes": list(result.notes),
    }
    return json.dumps(header | _rounded(facts), indent=2)


def _simulation(result: Simulation) -> Json:
    suggestion = result.suggestion
    runs = [_outcome(result, each) for each in result.outcomes]
    return {
        "nodes": result.nodes,
        "jobs": result.jobs,
        "startTimeSeconds": result.start_time,
        "drainTimeSeconds": result.drain_time,
        **runs[0],
        "runs": runs,
        "suggestion": suggestion
        and {
            "spec": suggestion.spec,
            "reasons": list(suggestion.reasons),
            "confirmed": suggestion.confirmed,
            "verdict": suggestion.verdict,
            "run": _outcome(result, suggestion.outcome),
        },
        **_over_time(result, result.outcomes[0].timeline),
    }


def _report(result: Report) -> Json:
    return {
        **_figures(result, result),
        "models": [_use(result, each) for each in result.models],
        "teams": [_use(result, each) for each in result.teams],
        **_over_time(result, result.timeline),
    }


def _outcome(result: Simulation, outcome: Outcome) -> Json:
    return {
        "name": outcome.name,
        **_figures(result, outcome),
        "starts": outcome.starts,
        "unlentGpuHours": {cause: outcome.unlent.get(cause, 0) for cause in get_args(Unlent)},
        "warnings": list(outcome.warnings),
    }


def _figures(result: Simulation | Report, run: Outcome | Report) -> Json:
    gpu_hours, waits = run.gpu_hours, run.added_wait
    return {
        "gpuHours": attrs.asdict(gpu_hours),
        "worth": _worth(result, gpu_hours.serving),
        "reclaims": run.reclaims,
        "reclaimsPerDay": hours.reclaims_a_day(result, run.reclaims, run.timeline),
        "addedWait": {
            "tenants": waits.tenants,
            "meanSeconds": waits.mean,
            "p99Seconds": waits.p99,
            "maxSeconds": waits.max,
        },
    }


def _use(result: Report, use: Use) -> Json:
    return {
        "name": use.name,
        "servingGpuHours": use.serving_gpu_hours,
        "worth": _worth(result, use.serving_gpu_hours),
        "requests": use.requests,
        "promptTokens": use.prompt_tokens,
        "completionTokens": use.completion_tokens,
    }


def _over_time(result: Simulation | Report, timeline: Sequence[Hour]) -> Json:
    week = dict(zip(DAYS, hours.week(result, timeline), strict=True))
    return {
        "week": {
            state: {day: [cell and getattr(cell, state) for cell in week[day]] for day in DAYS}
            for state in ("idle", "lent")
        },
        "timeline": [hour._asdict() | {"start": format_time(hour.start)} for hour in timeline],
    }


def _worth(result: Simulation | Report, serving: float) -> float | None:
    return None if result.gpu_hour_price is None else serving * result.gpu_hour_price


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    if isinstance(value, float):
        return round(value, 3) + 0.0 if math.isfinite(value) else None  # adding 0 rids it of -0
    return value
