"""A result for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from gpupoold.api.schema.checks import printable
from gpupoold.reports import tables, wording
from gpupoold.reports.numbers import count
from gpupoold.reports.records import Report, Simulation, Suggestion
from gpupoold.settings.units import format_duration

_WIDTH, _GAP = 80, 2


def as_text(result: Simulation | Report) -> str:
    blocks = [_wrap(wording.answer(result)), _wrap(_method(result)), _figures(result)]
    if isinstance(result, Report):
        blocks += [[*_uses(result, "Model")], [*_uses(result, "Team")]]
    elif result.suggestion:
        blocks += _suggestion(result.suggestion, result.outcomes[0].name)
    remarks = [("note: ", result.notes), ("warning: ", wording.warnings(result))]
    blocks.append([line for kind, texts in remarks for t in texts for line in _wrap(t, kind)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _method(result: Simulation | Report) -> str:
    if isinstance(result, Report):
        return f"Measured over {wording.period(result)}. Source: {result.source}."
    return (
        f"Simulated over {wording.period(result)}: {count(result.jobs, 'job')} on "
        f"{count(result.nodes, 'node')}, with {format_duration(result.start_time)} for a borrower "
        f"to start and {format_duration(result.drain_time)} to drain. Source: {result.source}."
    )


def _figures(result: Simulation | Report) -> list[str]:
    rows: list[tables.Row] = []
    for title, group in tables.figures(result).items():
        rows += [[f"{title}:"], *([f"  {label}", *cells] for label, *cells in group)]
    if not (names := tables.names(result)):
        return [*_align(rows)]
    lines = [*_align([["", *map(printable, names)], *rows])]
    if max(map(cell_len, lines)) <= _WIDTH:
        return lines
    numbers = [f"({n})" for n in range(1, len(names) + 1)]
    key = [line for n, name in zip(numbers, names, strict=True) for line in _wrap(name, f"{n} ")]
    return [*key, *_align([["", *numbers], *rows])]


def _uses(result: Report, kind: str) -> Iterator[str]:
    if not (uses := result.models if kind == "Model" else result.teams):
        return
    head, *body = tables.uses(result, kind, uses)
    _, *figures = zip(head, *body, strict=True)
    room = _WIDTH - sum(max(map(len, column)) + _GAP for column in figures)
    names = [kind.upper(), *(printable(row[0]) for row in body)]
    cells = [[cell.upper().replace(" ", "-") for cell in head[1:]], *(row[1:] for row in body)]
    rows = [[n if cell_len(n) <= room else "", *c] for n, c in zip(names, cells, strict=True)]
    for name, line in zip(names, _align(rows), strict=True):
        if cell_len(name) > room:  # it stays whole on a line of its own, as in `df`
            yield from chop_cells(name, _WIDTH)
        yield line


def _suggestion(suggestion: Suggestion, name: str) -> list[list[str]]:
    settings = wording.as_yaml(suggestion)
    return [
        _wrap(f"{wording.heading(suggestion)}, in place of those in {name}:") if settings else [],
        settings,
        [line for reason in suggestion.reasons for line in _wrap(reason, "- ")],
        _wrap(suggestion.verdict),
    ]


def _align(rows: Sequence[tables.Row]) -> Iterator[str]:
    """Labels to the left, and figures to the right."""
    widths = [max(map(cell_len, column)) for column in zip_longest(*rows, fillvalue="")]
    for label, *cells in rows:
        line = label + " " * (widths[0] - cell_len(label))
        for cell, width in zip(cells, widths[1:], strict=False):
            line += " " * (width + _GAP - cell_len(cell)) + cell
        yield line.rstrip()


def _wrap(text: str, prefix: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=prefix,
        subsequent_indent="  " if prefix else "",
        break_on_hyphens=False,
    )
