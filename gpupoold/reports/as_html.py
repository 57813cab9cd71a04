"""A result as one page, which has no script and makes no request."""

from html import escape

from gpupoold.reports.as_text import as_text
from gpupoold.reports.records import Report, Simulation


def as_html(result: Simulation | Report) -> str:
    return f"<!doctype html><pre>{escape(as_text(result))}</pre>"
