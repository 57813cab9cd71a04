"""What the user says about a table of jobs, where its header and values do not say it."""

from typing import Literal

import attrs


@attrs.frozen
class Layout:
    start_column: str | None = None
    duration_column: str | None = None
    end_column: str | None = None
    gpus_column: str | None = None
    where: tuple[tuple[str, str], ...] = ()  # columns and values
    date_order: Literal["dmy", "mdy"] | None = None
    decimal_mark: Literal["point", "comma"] | None = None
