"""The flags that say how to read a table of jobs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import attrs
import click

from gpupoold.cli.options import option
from gpupoold.history.layout import Layout


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not (equals and column.strip()):
        raise ValueError("must be COLUMN=VALUE, such as cluster=research")
    return column.strip(), value.strip()


_FLAGS = (
    option("--start-column", metavar="NAME", help="The column that says when a job started."),
    option("--duration-column", metavar="NAME", help="The column that says how long it ran."),
    option("--end-column", metavar="NAME", help="Or the one that says when it ended."),
    option("--gpus-column", metavar="NAME", help="The column that says how many GPUs it held."),
    option(
        "--where",
        type=_condition,
        multiple=True,
        metavar="COLUMN=VALUE",
        help="Read only the rows with this value.",
    ),
    option(
        "--date-order",
        type=click.Choice(["dmy", "mdy"], case_sensitive=False),
        help="Whether 3/4/2027 has its day or its month first.",
    ),
    option(
        "--decimal-mark",
        type=click.Choice(["point", "comma"], case_sensitive=False),
        help="Which of 1.234 and 1,234 is a fraction.",
    ),
)


def flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them all as one parameter, `layout`."""

    @wraps(command)
    def with_layout(*positional: Any, **given: Any) -> None:
        layout = Layout(**{name: given.pop(name) for name in attrs.fields_dict(Layout)})
        command(*positional, layout=layout, **given)

    for flag in reversed(_FLAGS):
        with_layout = flag(with_layout)
    return with_layout
