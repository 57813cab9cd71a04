import asyncio
import signal
import socket
import subprocess

import pytest

from gpupoold.sandbox.binaries import fetched
from tests.support import eventually

PASSWORD = "s3cret/word"


class Valkey:
    """The real server, on a port that stays ours while it is down."""

    def __init__(self, program, folder, holder):
        self._program, self._folder = program, folder
        self.port = holder.getsockname()[1]
        self.url = f"redis://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}"

    async def start(self, *flags):
        flags = flags or ("--port", str(self.port))
        command = [self._program, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
        with (log := self._folder / "valkey.log").open("w") as output:
            self._process = await asyncio.to_thread(
                subprocess.Popen, [*command, *flags], cwd=self._folder, stdout=output
            )
        await eventually(lambda: "Ready to accept connections" in log.read_text())

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text("".join(f"{name}:{name}\n" for name in "abcd"))
    return path


@pytest.fixture
async def valkey(tmp_path):
    folder = await fetched("valkey-9", ["valkey-server 9.*"])
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        server = Valkey(folder / "valkey-server", tmp_path, holder)
        await server.start()
        yield server
        server.kill()
