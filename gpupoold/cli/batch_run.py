"""`gpupoold batch run`: submits a file, waits for its batch, and writes its results."""

import asyncio
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import click
import msgspec

from gpupoold.api.schema.checks import printable
from gpupoold.batch.client import BatchClient, Error, RemoteBatch, Unreachable
from gpupoold.batch.input_file import MAX_FILE, InputFile, Line, repeated
from gpupoold.batch.marker import Marker
from gpupoold.batch.parameters import window_seconds
from gpupoold.batch.records import Problem, Status
from gpupoold.cli import api_options, options
from gpupoold.cli.progress import showing_progress
from gpupoold.net.client import new_session
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import name_of
from gpupoold.settings.units import format_duration

_ENDED = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)
_POLL = 1.0
_PACE_OVER = 60  # polls
_SHOWN_PROBLEMS = 20

T = TypeVar("T")


def _window(text: str) -> str:
    window_seconds(text)
    return text


@click.command()
@click.argument("requests", type=options.FILE)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    envvar="GPUPOOLD_RESULTS",  # the usual name is that of other commands' format
    show_envvar=True,
    help="Gets one line for each request, in their order.",
)
@click.option(
    "--gateway-url",
    type=api_options.base_url,
    envvar=["GPUPOOLD_GATEWAY_URL", "OPENAI_BASE_URL"],
    default="http://127.0.0.1:8000/v1",
    show_envvar=True,
    show_default=True,
    metavar="URL",
    help="The gateway or the batch service, with its /v1. The key is $OPENAI_API_KEY.",
)
@options.option(
    "--completion-window", type=_window, default="24h", metavar="DURATION", help="Such as 8h or 7d."
)
def command(requests: Path, output: Path, gateway_url: str, completion_window: str) -> None:
    """Run a JSONL file as a batch. After Ctrl-C, the same command picks it up again."""
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("OPENAI_API_KEY must be one line of ASCII")

    async def run(marker: Marker, endpoint: str, order: dict[str, int]) -> RemoteBatch:
        async with new_session() as session:
            client = BatchClient(session, gateway_url, key)
            if batch := await marker.find(client):
                click.echo(f"Picking up {batch.id}.", err=True)
            else:
                fields = {"endpoint": endpoint, "completion_window": completion_window}
                batch = await marker.submit(client, **fields)
                click.echo(f"Submitted {batch.id}.", err=True)
            if (batch := await _follow(client, batch)).result_files:
                await _write_results(client, batch, order, output)
            return batch

    async def delete_files(batch: RemoteBatch) -> None:
        async with new_session() as session:
            client = BatchClient(session, gateway_url, key)
            for file_id in (batch.input_file_id, *batch.result_files):
                with suppress(UserError):  # it would expire anyway
                    await client.delete(file_id)

    try:
        _check_output(requests, output)
        endpoint, order = _check(requests)
        batch = asyncio.run(run(marker := Marker(requests, output), endpoint, order))
        marker.path.unlink()
    except KeyboardInterrupt:
        click.echo("\nA batch that was submitted goes on. The same command picks it up.", err=True)
        raise SystemExit(130) from None
    except OSError as error:
        raise UserError(f"{name_of(Path(error.filename or output))}: {error.strerror}") from None
    with suppress(KeyboardInterrupt):  # there is nothing left to pick up
        asyncio.run(delete_files(batch))
    if batch.errors and batch.errors.data:
        raise _refusal(requests, batch.errors.data)
    counts = batch.request_counts
    summary = f"{counts.completed:,} of {counts.total:,} requests succeeded"
    click.echo(f"The batch is {batch.status}: {summary}. See {name_of(output)}.", err=True)
    raise SystemExit(int(counts.completed < counts.total))


def _check_output(requests: Path, output: Path) -> None:
    """Now, and not after hours of work."""
    if output.exists() and output.samefile(requests):
        raise UserError("--output is the file of requests: name another")
    is_special = str(output) == "-" or (output.exists() and not output.is_file())
    if is_special or not os.access(output.parent, os.W_OK) or output.is_relative_to("/dev/fd"):
        raise UserError("--output must be a file in a folder that exists and can be written")


def _check(requests: Path) -> tuple[str, dict[str, int]]:
    """Returns the endpoint, and the line of each custom_id."""
    if not requests.is_file():
        raise UserError(f"{name_of(requests)}: must be a file, since it is read more than once")
    if requests.stat().st_size > MAX_FILE:
        raise UserError(f"{name_of(requests)}: is larger than {MAX_FILE >> 20} MiB: split it")
    file, order, problems = InputFile(requests, None, None), dict[str, int](), list[Problem]()
    for each in file.read():
        if not isinstance(each, Line):
            problems.append(each)
        elif (first := order.setdefault(each.custom_id, each.number)) != each.number:
            problems.append(repeated(each, first))
        if len(problems) > _SHOWN_PROBLEMS:
            break
    if problems or not file.endpoint:
        raise _refusal(requests, problems)
    return file.endpoint, order


def _refusal(requests: Path, problems: Sequence[Problem | Error]) -> UserError:
    lines = [f"line {p.line}: {p.message}" if p.line else p.message for p in problems]
    lines[_SHOWN_PROBLEMS:] = ["and more"] if len(lines) > _SHOWN_PROBLEMS else []
    return UserError("\nerror: ".join(f"{name_of(requests)}: {printable(line)}" for line in lines))


async def _follow(client: BatchClient, batch: RemoteBatch) -> RemoteBatch:
    seen = deque[tuple[float, int]](maxlen=_PACE_OVER)
    with showing_progress() as advance:
        while batch.status not in _ENDED:
            counts = batch.request_counts
            done, total = counts.completed + counts.failed, counts.total
            seen.append((time.monotonic(), done))
            label = f"{done:,} of {total:,}, {estimate(seen, total)}" if total else batch.status
            advance(label, done / (total or 1))
            await asyncio.sleep(_POLL)
            batch = await _patiently(partial(client.batch, batch.id))
    return batch


def estimate(seen: deque[tuple[float, int]], total: int) -> str:
    (since, before), (now, done) = seen[0], seen[-1]
    if done == before:
        return "waiting for spare GPUs"
    seconds = (total - done) * (now - since) / (done - before)
    unit = 1 if seconds < 120 else 60
    return f"about {format_duration(unit * math.ceil(seconds / unit))} left"


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    """The batch outlasts a restart of the service or of the network, so we do too."""
    warned = False
    while True:
        try:
            return await call()
        except Unreachable as error:
            if not warned:
                click.echo(f"warning: {error}; trying again", err=True)
            warned = True
        await asyncio.sleep(_POLL)


class _Result(msgspec.Struct):
    custom_id: str


async def _write_results(
    client: BatchClient, batch: RemoteBatch, order: dict[str, int], output: Path
) -> None:
    with tempfile.TemporaryFile(dir=output.parent) as unordered:

        async def download() -> None:
            unordered.seek(0)
            for file_id in batch.result_files:
                await client.download(file_id, unordered)

        await _patiently(download)
        _write_in_order(unordered, order, output)


def _write_in_order(unordered: BinaryIO, order: dict[str, int], output: Path) -> None:
    places, offset = [], unordered.seek(0)
    for line in unordered:
        places.append((order[msgspec.json.decode(line, type=_Result).custom_id], offset))
        offset += len(line)
    with output.open("wb") as file:
        for _, offset in sorted(places):
            unordered.seek(offset)
            file.write(unordered.readline())
        file.flush()
        os.fsync(file.fileno())  # the service's copy is deleted next
