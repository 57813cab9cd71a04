"""A result as one page, which has no script and makes no request."""

from typing import NamedTuple

import jinja2

from gpupoold.api.schema.checks import printable
from gpupoold.reports import hours, numbers, tables, timeline, wording
from gpupoold.reports.records import Outcome, Report, Simulation


class _Part(NamedTuple):
    """Of the idle time."""

    layer: str  # of the timeline, whose fill it shares
    label: str
    meaning: str
    gpu_hours: float


def as_html(result: Simulation | Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpupoold.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # What a macro returns is a subclass of str, and has been through this already.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals |= {
        "result": result,
        "hours": hours,
        "numbers": numbers,
        "tables": tables,
        "timeline": timeline,
        "wording": wording,
    }
    run = tables.runs(result)[0]
    page = "simulation.html" if isinstance(result, Simulation) else "report.html"
    return environment.get_template(page).render(run=run, parts=_parts(run))


def _parts(run: Outcome | Report) -> list[_Part]:
    idle, lent, serving = run.gpu_hours.idle, run.gpu_hours.lent, run.gpu_hours.serving
    parts = [
        _Part("serving", "Serving", "A model was ready to answer requests.", serving),
        _Part(
            "changing",
            "Starting or draining",
            "Lent, but the model was still loading, or was leaving.",
            lent - serving,
        ),
    ]
    if isinstance(run, Outcome):
        parts += [_Part("unlent", *tables.CAUSES[c], run.unlent[c]) for c in tables.causes([run])]
    else:
        parts.append(_Part("unlent", "Not lent", "Left idle.", idle - lent))
    return [part for part in parts if numbers.amount(part.gpu_hours) != "0"]
