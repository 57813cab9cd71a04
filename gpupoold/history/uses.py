"""Reads what each model gave, and what each team got of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import attrs

from gpupoold.history.counters import read_growth
from gpupoold.history.coverage import Coverage
from gpupoold.history.runs import by
from gpupoold.reports.hours import HOUR
from gpupoold.reports.records import Use

_ANSWERED = 'outcome=~"completed|retried|continued"'


@attrs.define
class _Sums:
    seconds: float = 0  # of GPUs that served
    requests: float = 0
    prompt: float = 0
    completion: float = 0

    def add_tokens(self, kind: str, count: float) -> None:
        if kind == "prompt":
            self.prompt += count
        else:
            self.completion += count


async def read_uses(
    coverage: Coverage, serving_hours: Collection[float], notes: list[str]
) -> tuple[list[Use], list[Use]]:
    """The models and the teams, each with the largest first. It adds to `notes`."""
    serving = await read_growth(
        coverage, "gpupoold_workload_serving_gpu_seconds_total", ["workload", "model"]
    )
    requests = await read_growth(
        coverage, "gpupoold_gateway_requests_total", ["model", "outcome"], _ANSWERED
    )
    tokens = await read_growth(coverage, "gpupoold_gateway_tokens_total", ["key", "model", "kind"])
    team_requests = await read_growth(
        coverage, "gpupoold_gateway_team_requests_total", ["team", "outcome"], _ANSWERED
    )
    charged = await read_growth(
        coverage, "gpupoold_gateway_team_tokens_total", ["team", "model", "kind"]
    )
    first_names = await _read_first_names(coverage)

    models, teams = defaultdict[str, _Sums](_Sums), defaultdict[str, _Sums](_Sums)
    for (_, model), seconds in serving.by_labels.items():
        models[model].seconds += seconds
    for (model, _), count in requests.by_labels.items():
        models[first_names.get(model, model)].requests += count
    for (_, model, kind), count in tokens.by_labels.items():
        models[first_names.get(model, model)].add_tokens(kind, count)

    shares = [
        (team, first_names.get(model, model), kind, count)
        for (team, model, kind), count in (charged.by_labels or tokens.by_labels).items()
        if count
    ]
    of_model = defaultdict[str, float](float)
    for _, model, _, count in shares:
        of_model[model] += count
    for team, model, kind, count in shares:
        teams[team].add_tokens(kind, count)
        teams[team].seconds += models[model].seconds * count / of_model[model]
    for (team, _), count in team_requests.by_labels.items():
        teams[team].requests += count

    if lacking := len(set(serving_hours) - serving.by_hour.keys()):
        notes.append(
            f"In {lacking} of the hours, the operator's version did not count serving time by "
            "model. The GPU-hours of models and teams leave those out."
        )
    if not requests.by_labels:
        notes.append("Prometheus has none of the gateway's series, so no requests or tokens.")
    elif teams and not charged.by_labels:
        notes.append(
            "The gateway had no teams, so API keys stand in for them. "
            "Requests are not counted by key."
        )
    return _uses(models), _uses(teams)


async def _read_first_names(coverage: Coverage) -> dict[str, str]:
    """The gateway counts by the name that was asked for, which may be an alias or an adapter."""

    async def names(metric: str) -> Iterable[tuple[str, ...]]:
        series = coverage.reader.prometheus.select(metric)
        return await coverage.reader.peaks(
            lambda time: f"group by (workload, model) (max_over_time({series}{time}))",
            by("workload", "model"),
        )

    of_workload = defaultdict[str, set[str]](set)
    for workload, model in await names("gpupoold_workload_down"):
        of_workload[workload].add(model)
    of_name = defaultdict[str, set[str]](set)
    for workload, name in await names("gpupoold_workload_other_names"):
        of_name[name] |= of_workload[workload]
    firsts = {model for models in of_workload.values() for model in models}
    return {
        name: min(models)
        for name, models in of_name.items()
        if len(models) == 1 and name not in firsts
    }


def _uses(sums: Mapping[str, _Sums]) -> list[Use]:
    uses = [
        Use(name, of.seconds / HOUR, round(of.requests), round(of.prompt), round(of.completion))
        for name, of in sorted(sums.items())
        if of != _Sums()
    ]
    uses.sort(key=lambda use: (-use.serving_gpu_hours, -use.prompt_tokens - use.completion_tokens))
    return uses
