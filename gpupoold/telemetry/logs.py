"""Structured logs: one JSON object a line on standard error, libraries' lines included."""

import logging
import sys
import traceback
from contextlib import suppress

import structlog


class _StandardError:
    """Takes our own lines. Through `logging`, the gateway's line for a request costs much more."""

    def info(self, line: str) -> None:
        with suppress(OSError, ValueError):  # a log that cannot be written must not fail the work
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = warning = error = critical = info


def configure_logs(level: str) -> None:
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
    ]
    render: list[structlog.typing.Processor] = [
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=[*stamps, *render],
        logger_factory=lambda *_: _StandardError(),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
    handler = logging.StreamHandler()
    handler.addFilter(_without_arguments)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamps, _without_quotes],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    # Libraries stay at warning whatever the level: their debug lines can hold request bodies.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


def _without_arguments(record: logging.LogRecord) -> bool:
    """Keeps only the numbers that a library puts in its message. A text may be a header."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            each if isinstance(each, int | float) else f"<{type(each).__name__}>"
            for each in record.args
        )
    return True


def _without_quotes(
    _: object, __: str, line: structlog.typing.EventDict
) -> structlog.typing.EventDict:
    """Cuts a library's report of an exception down to where it arose and its type.

    The exception's text, and the objects that asyncio lists, can quote a header or a body.
    """
    if exc_info := line.pop("exc_info", None):
        kind, _, stack = exc_info
        frames = "".join(traceback.format_tb(stack))
        line["exception"] = f"Traceback (most recent call last):\n{frames}{kind and kind.__name__}"
        line["event"] = line["event"].partition("\n")[0]
    return line
