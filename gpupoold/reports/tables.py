"""The tables that the text and the page share. A row is a label and its cells."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpupoold.reports.hours import reclaims_a_day
from gpupoold.reports.numbers import NONE, amount, compact, length, money, share
from gpupoold.reports.records import Outcome, Report, Simulation, Unlent, Use

Row = Sequence[str]

MOST_USES = 25  # the rows of a table of models or teams


class Cause(NamedTuple):
    label: str
    meaning: str  # for a reader who does not know gpupoold


CAUSES: dict[Unlent, Cause] = {
    "outsidePools": Cause("On nodes outside every pool", "Machines that the settings leave out."),
    "closed": Cause(
        "The pool was closed or closing", "Hours in which the settings allow no lending."
    ),
    "skipped": Cause(
        "On nodes that could not be used", "Such as machines that were down for maintenance."
    ),
    "kept": Cause("Kept for a waiting tenant", "A job was about to take these GPUs."),
    "cooldown": Cause(
        "In the cooldown after a tenant", "Left alone for a while, in case another job follows."
    ),
    "reserve": Cause("Held in reserve", "Always left free, so that small jobs start at once."),
    "cap": Cause("Over the pool's cap", "The settings limit how much is lent at once."),
    "noReplica": Cause("No model wanted it or fitted it", "Free to lend, with nothing to run."),
}


def runs(result: Simulation | Report) -> Sequence[Outcome | Report]:
    """The columns of a comparison."""
    if isinstance(result, Report):
        return [result]
    return [*result.outcomes, *([result.suggestion.outcome] if result.suggestion else [])]


def names(result: Simulation | Report) -> list[str]:
    """The heads of those columns. One that stands alone needs none."""
    found = [run.name for run in runs(result) if isinstance(run, Outcome)]
    return found if len(found) > 1 else []


def figures(result: Simulation | Report) -> dict[str, list[Row]]:
    """Groups of rows, by title."""
    columns, price = runs(result), result.gpu_hour_price

    def row(label: str, cell: Callable[[Outcome | Report], str]) -> Row:
        return [label, *map(cell, columns)]

    def wait(run: Outcome | Report, seconds: float | None) -> str:
        return length(seconds) if run.added_wait.tenants and seconds is not None else NONE

    groups = {
        "GPU-hours": [
            row("Total", lambda run: amount(run.gpu_hours.total)),
            row("Used by tenants", lambda run: amount(run.gpu_hours.tenant)),
            row("Idle", lambda run: amount(run.gpu_hours.idle)),
            row("Lent", lambda run: amount(run.gpu_hours.lent)),
            row("Serving", lambda run: amount(run.gpu_hours.serving)),
        ],
        "Yield": [
            row("Idle time lent", lambda run: share(run.gpu_hours.lent, run.gpu_hours.idle)),
            row("Idle time serving", lambda run: share(run.gpu_hours.serving, run.gpu_hours.idle)),
            row("Worth", lambda r: NONE if price is None else money(r.gpu_hours.serving * price)),
        ],
        "Effect on tenants": [
            row("Reclaims a day", lambda r: amount(reclaims_a_day(result, r.reclaims, r.timeline))),
            row("Tenants delayed", lambda run: amount(run.added_wait.tenants)),
            row("Their added wait, on average", lambda run: wait(run, run.added_wait.mean)),
            row("For 99 in 100, at most", lambda run: wait(run, run.added_wait.p99)),
            row("The longest", lambda run: wait(run, run.added_wait.max)),
        ],
    }
    if isinstance(result, Simulation):
        outcomes = [run for run in columns if isinstance(run, Outcome)]
        groups["GPU-hours idle but not lent"] = [
            [CAUSES[cause].label, *(amount(run.unlent.get(cause, 0)) for run in outcomes)]
            for cause in causes(outcomes)
        ]
    shown = {title: [r for r in rows if {*r[1:]} != {NONE}] for title, rows in groups.items()}
    return {title: rows for title, rows in shown.items() if rows}


def causes(outcomes: Sequence[Outcome]) -> list[Unlent]:
    """Those that any of the runs met, with the first run's largest first."""
    met = [c for c in CAUSES if any(amount(run.unlent.get(c, 0)) != "0" for run in outcomes)]
    return sorted(met, key=lambda cause: [-run.unlent.get(cause, 0) for run in outcomes])


def uses(result: Report, kind: str, all_uses: Sequence[Use], most: int = MOST_USES) -> list[Row]:
    """A head, and the largest first. Past `most` rows, the last adds up the rest."""
    ranked = sorted(all_uses, key=lambda use: (-use.serving_gpu_hours, -use.requests, use.name))
    if len(ranked) > most:
        rest = ranked[most - 1 :]
        ranked[most - 1 :] = [
            Use(
                f"and {len(rest):,} more",
                sum(use.serving_gpu_hours for use in rest),
                sum(use.requests for use in rest),
                sum(use.prompt_tokens for use in rest),
                sum(use.completion_tokens for use in rest),
            )
        ]
    price = result.gpu_hour_price
    worth = [] if price is None else ["Worth"]
    return [
        [kind, "GPU-hours", *worth, "Requests", "Tokens in", "Tokens out"],
        *(
            [
                use.name,
                amount(use.serving_gpu_hours),
                *([] if price is None else [money(use.serving_gpu_hours * price)]),
                *map(compact, (use.requests, use.prompt_tokens, use.completion_tokens)),
            ]
            for use in ranked
        ),
    ]
