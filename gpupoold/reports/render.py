"""Turns a result into one of its three forms."""

from typing import Literal

from gpupoold.reports.as_html import as_html
from gpupoold.reports.as_json import as_json
from gpupoold.reports.as_text import as_text
from gpupoold.reports.records import Report, Simulation

Form = Literal["text", "json", "html"]


def render(result: Simulation | Report, form: Form) -> str:
    """With no newline at the end."""
    return {"text": as_text, "json": as_json, "html": as_html}[form](result)
