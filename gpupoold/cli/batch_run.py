"""`gpupoold batch run`: submits a file, waits for its batch, and writes its results."""

import asyncio
import hashlib
import math
import os
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import click
import msgspec

from gpupoold.api import Json
from gpupoold.api.schema.checks import printable
from gpupoold.batch.client import BatchClient, Unreachable
from gpupoold.batch.input_file import MAX_FILE, InputFile, Line, repeated
from gpupoold.batch.parameters import window_seconds
from gpupoold.batch.records import Problem, Status
from gpupoold.cli import api_options, options
from gpupoold.cli.progress import showing_progress
from gpupoold.net.client import new_session
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import name_of
from gpupoold.settings.units import format_duration

_ENDED = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)
_METADATA = "gpupoold_run"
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
    marker = output.with_name(f"{output.name}.batch")

    async def run() -> Json:
        async with new_session() as session:
            client = BatchClient(session, gateway_url, key)
            batch = await _submit(client, requests, endpoint, completion_window, marker)
            batch = await _follow(client, batch)
            if batch["status"] != Status.FAILED:
                await _write_results(client, batch, order, output)
            marker.unlink()
            with suppress(UserError):  # it would expire anyway
                await client.call("DELETE", f"/files/{batch['input_file_id']}")
            return batch

    try:
        if output.exists() and output.samefile(requests):
            raise UserError("--output is the file of requests: name another")
        endpoint, order = _check(requests)
        batch = asyncio.run(run())
    except KeyboardInterrupt:
        click.echo("\nA batch that was submitted goes on. The same command picks it up.", err=True)
        raise SystemExit(130) from None
    except OSError as error:
        raise UserError(f"{name_of(Path(error.filename or output))}: {error.strerror}") from None
    if problems := (batch.get("errors") or {}).get("data"):
        raise _refusal(requests, [Problem(**each) for each in problems])
    counts = batch["request_counts"]
    summary = f"{counts['completed']:,} of {counts['total']:,} requests succeeded"
    click.echo(f"The batch is {batch['status']}: {summary}. See {name_of(output)}.", err=True)
    raise SystemExit(int(counts["completed"] < counts["total"]))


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


def _refusal(requests: Path, problems: list[Problem]) -> UserError:
    lines = [f"line {p.line}: {p.message}" if p.line else p.message for p in problems]
    lines[_SHOWN_PROBLEMS:] = ["and more"] if len(lines) > _SHOWN_PROBLEMS else []
    return UserError("\nerror: ".join(f"{name_of(requests)}: {printable(line)}" for line in lines))


async def _submit(
    client: BatchClient, requests: Path, endpoint: str, window: str, marker: Path
) -> Json:
    """The marker is written first, so that a batch is found again even if we never saw its id."""
    digest, tag = _read_marker(requests, marker)
    if tag and (batch := await client.find(_METADATA, tag)):
        if not tag.startswith(digest):
            raise UserError(
                f"{name_of(requests)} has changed since it was submitted as {batch['id']}. "
                f"Restore it, or delete {name_of(marker)} to start another batch"
            )
        click.echo(f"Picking up {batch['id']}.", err=True)
        return batch
    tag = _write_marker(marker, digest)
    fields = {"endpoint": endpoint, "completion_window": window, "metadata": {_METADATA: tag}}
    file_id = await client.upload(requests)
    batch = await client.call("POST", "/batches", json={"input_file_id": file_id, **fields})
    click.echo(f"Submitted {batch['id']}.", err=True)
    return batch


def _read_marker(requests: Path, marker: Path) -> tuple[str, str]:
    with requests.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return digest, marker.read_text("ascii", "replace").strip() if marker.exists() else ""


def _write_marker(marker: Path, digest: str) -> str:
    tag = f"{digest}-{secrets.token_hex(8)}"
    marker.write_text(f"{tag}\n")
    return tag


async def _follow(client: BatchClient, batch: Json) -> Json:
    seen = deque[tuple[float, int]](maxlen=_PACE_OVER)
    with showing_progress() as advance:
        while batch["status"] not in _ENDED:
            counts = batch["request_counts"]
            done, total = counts["completed"] + counts["failed"], counts["total"]
            seen.append((time.monotonic(), done))
            label = f"{done:,} of {total:,}, {estimate(seen, total)}" if total else batch["status"]
            advance(label, done / (total or 1))
            await asyncio.sleep(_POLL)
            batch = await _patiently(partial(client.call, "GET", f"/batches/{batch['id']}"))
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
    client: BatchClient, batch: Json, order: dict[str, int], output: Path
) -> None:
    with tempfile.TemporaryFile(dir=output.parent) as unordered:

        async def download() -> None:
            unordered.seek(0)
            for file_id in filter(None, (batch.get("output_file_id"), batch.get("error_file_id"))):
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
