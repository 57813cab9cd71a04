"""Runs a kubeconfig's exec plugin, and leaves none of its processes behind if it fails."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import suppress
from datetime import datetime
from typing import IO, Annotated

import msgspec

from gpupoold.kube.wire import Wire
from gpupoold.settings.errors import UserError

_MAX_OUTPUT = 1 << 20


class _Variable(Wire):
    name: str
    value: str


class ExecPlugin(Wire):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None


class Issued(Wire):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(Wire):
    api_version: str
    status: Issued


async def run_plugin(plugin: ExecPlugin, *, interactive: bool) -> Issued:
    """An `interactive` plugin shares our terminal, so that it can ask for a password.

    Any other gets a process group that can be killed. Its standard error is dropped, since it may
    hold a secret and ours is a log.
    """
    request = {
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": interactive},
    }
    env = os.environ | {each.name: each.value for each in plugin.env or ()}
    try:
        # asyncio's own would wait for a pipe that a stray child holds open.
        process = subprocess.Popen(  # noqa: ASYNC220
            [plugin.command, *(plugin.args or ())],
            env=env | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if interactive else subprocess.DEVNULL,
            start_new_session=not interactive,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"the exec plugin cannot be run: {error}") from None
    try:
        assert process.stdout
        output = await _read(process.stdout)
        if status := await asyncio.to_thread(process.wait):
            raise UserError(
                f"the exec plugin {plugin.command!r} exited with status {status} "
                "(run it in a terminal to see why)"
            )
    except BaseException:
        process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        asyncio.get_running_loop().run_in_executor(None, _reap, process)
        raise
    return read_issued(output, plugin.api_version)


def read_issued(output: bytes, api_version: str) -> Issued:
    try:
        credential = msgspec.json.decode(output, type=_ExecCredential)
    except (ValueError, RecursionError) as error:
        cause = f": {error}" if isinstance(error, msgspec.ValidationError) else ""
        raise UserError(f"the exec plugin printed no ExecCredential{cause}") from None
    if credential.api_version != api_version:
        raise UserError(f"the exec plugin did not print the apiVersion {api_version!r:.64}")
    issued = credential.status
    if not issued.token and not (issued.client_certificate_data and issued.client_key_data):
        raise UserError("the exec plugin printed neither a token nor a certificate and its key")
    return issued


async def _read(pipe: IO[bytes]) -> bytes:
    loop, readable, output = asyncio.get_running_loop(), asyncio.Event(), b""
    os.set_blocking(pipe.fileno(), False)
    loop.add_reader(pipe.fileno(), readable.set)
    try:
        while len(output) <= _MAX_OUTPUT:
            await readable.wait()
            readable.clear()
            with suppress(BlockingIOError):
                if not (part := os.read(pipe.fileno(), _MAX_OUTPUT)):
                    return output
                output += part
    finally:
        loop.remove_reader(pipe.fileno())
        pipe.close()
    raise UserError(f"the exec plugin printed more than {_MAX_OUTPUT >> 20} MiB")


def _reap(process: subprocess.Popen[bytes]) -> None:
    process.wait()
    with suppress(ChildProcessError):
        while True:  # in a container we are process 1, and inherit its children
            os.waitpid(-process.pid, 0)
