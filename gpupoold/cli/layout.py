"""Lays facts out as kubectl does: plain columns that `grep` and `awk` can work on."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from gpupoold.api.schema.checks import printable

_GAP = 3
_MAX_DRAWN = 64
# A letter for each state, so that nothing depends on colour.
_MARKS = {
    "tenant": ("T", "blue"),
    "lent": ("L", "green"),
    "pending": ("p", "bright_yellow"),
    "draining": ("d", "yellow"),
    "kept": ("k", "magenta"),
    "cooling": ("c", "cyan"),
    "free": (".", None),
    "skipped": ("x", "red"),
}

LEGEND = "  ".join(f"{click.style(mark, fg)} {state}" for state, (mark, fg) in _MARKS.items())


def table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A column for each key that any row has a value for."""
    keys = [key for key in rows[0] if any(_cell(row[key]) for row in rows)]
    grid = [
        ["-".join(_words(key)).upper() for key in keys],
        *([_cell(row[key]) or "-" for key in keys] for row in rows),
    ]
    widths = [
        max(len(click.unstyle(cell)) for cell in column) for column in zip(*grid, strict=True)
    ]
    return [
        "".join(
            cell + " " * (width + _GAP - len(click.unstyle(cell)))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in grid
    ]


def describe(facts: Mapping[str, Any]) -> Iterator[str]:
    """A line for each fact that has a value, and a table for each list of rows."""
    shown = {key: value for key, value in facts.items() if value not in (None, "", [], {})}
    labels = {key: " ".join(_words(key)).capitalize().replace("Gpus", "GPUs") for key in shown}
    width = max(map(len, labels.values())) + _GAP
    for key, value in shown.items():
        if isinstance(value, list) and isinstance(value[0], dict):
            yield f"{labels[key]}:"
            yield from (f"  {line}" for line in table(value))
        else:
            yield f"{labels[key] + ':':<{width}}{_cell(value)}"


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        click.echo(f"{click.style('warning:', fg='yellow')} {warning}", err=True)


def _words(key: str) -> list[str]:
    return re.findall("[A-Z]?[^A-Z]+", key)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return _gpu_map(value) if value.keys() == _MARKS.keys() else json.dumps(value)
    if isinstance(value, list):
        return ",".join(map(_cell, value))
    return "" if value is None else printable(str(value))  # an engine's last words may be anything


def _gpu_map(gpus: Mapping[str, int]) -> str:
    drawn = sum(gpus.values()) <= _MAX_DRAWN
    return ("" if drawn else ",").join(
        click.style(mark * gpus[state] if drawn else f"{gpus[state]}{mark}", fg)
        for state, (mark, fg) in _MARKS.items()
        if gpus[state]
    )
