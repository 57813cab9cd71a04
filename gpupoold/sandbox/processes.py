"""Child processes and a scratch folder that cannot outlive their parent, even after kill -9."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpupoold.settings.errors import UserError

# This shell reads a pipe that only we hold, so it wakes to clean up however we die. It ignores HUP,
# which the kernel sends to a group that is orphaned while a member is stopped.
_REAPER = 'trap "" HUP INT TERM; read _; rm -rf -- "$0" || rm -rf -- "$0"; kill -KILL 0'


class ProcessGroup:
    """It is led by a shell that ends it. Ctrl-C does not reach it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpupoold-sandbox-"))
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._children: list[subprocess.Popen[bytes]] = []
        self._sockets: list[socket.socket] = []

    def spawn(
        self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                process_group=self._reaper.pid,
            )
        self._children = [each for each in self._children if each.returncode is None] + [child]
        return child

    def reserve_port(self, host: str) -> int:
        """A port that stays ours while its server restarts: bound here, but not listened on."""
        holder = socket.socket()
        self._sockets.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return int(holder.getsockname()[1])

    def close(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        self._reaper.communicate()
        for holder in self._sockets:
            holder.close()


class Program(ABC):
    """A command that can be started, signalled and started again. Its output goes to `log`."""

    def __init__(
        self, group: ProcessGroup, name: str, command: Sequence[str], env: Mapping[str, str] = {}
    ) -> None:
        self.name = name
        self.command = list(command)
        self.log = group.folder / f"{name}.log"
        self._group = group
        # These programs read flags from the environment, and the user's are not meant for them.
        prefixes = "ETCD_", "GPUPOOLD_", "KUBERNETES_", "OTEL_"
        inherited = {key: text for key, text in os.environ.items() if not key.startswith(prefixes)}
        self._env = {**inherited, "NO_PROXY": "*", "no_proxy": "*", **env}
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> UserError:
        last_line = self.output.strip().rpartition("\n")[2]
        return UserError(f"the sandbox's {self.name} {what}: {last_line}")

    def spawn(self) -> None:
        assert not self.running, f"{self.name} is already running"
        self._child = self._group.spawn(self.command, self.log, self._env)

    @abstractmethod
    async def ready(self) -> None:
        """Returns once it serves."""

    async def start(self) -> None:
        self.spawn()
        await self.ready()

    async def restart(self) -> None:
        await self.kill()
        await self.start()

    def signal(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)

    async def exited(self) -> int:
        assert self._child, f"{self.name} was never started"
        return await exit_code(self._child)

    async def stop(self) -> int:
        self.signal(signal.SIGTERM)
        return await self.exited()

    async def kill(self) -> None:
        if self.running:
            self.signal(signal.SIGKILL)
            await self.exited()


async def exit_code(child: subprocess.Popen[bytes]) -> int:
    # Polled, because these children outlive the event loop that started them.
    while (code := child.poll()) is None:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return code
