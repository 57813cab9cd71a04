"""The preStop hook: returns once the engine has no request. Arguments: PORT SECONDS GAUGE...

The gauges, on /metrics, count the requests that run or wait. But they change only after a step of
the model, so the kernel is asked too: it knows who is connected, and who has had no reply yet.
"""

import os
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Collection, Iterable, Iterator

TICK = 0.05
MOST_TOKENS = 3  # since whatever polls the engine often would look like a new request every time
TOKEN = b'{"prompt":"Hello","max_tokens":1}'
# From linux/netlink.h, sock_diag.h, inet_diag.h and tcp.h.
SOCK_DIAG, BY_FAMILY, DUMP, ESTABLISHED, INFO = 4, 20, 0x301, 1, 2
TCP_INFO = struct.Struct("=44xI4xI72xQ20xI")  # ms since sent, since received; bytes in; packets out

# Its port, the bytes that it has sent, and whether it awaits a reply.
Client = tuple[int, int, bool]
UNKNOWN: Client = (-1, 0, False)


def connections(port: int) -> Iterator[tuple[str, Client]]:
    """Those established to `port`, each with the address that it was made to."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, SOCK_DIAG) as kernel:
        for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
            query = family, socket.IPPROTO_TCP, 1 << INFO - 1, 1 << ESTABLISHED, socket.htons(port)
            kernel.send(struct.pack("=IHH8xBBBxIH46x", 72, BY_FAMILY, DUMP, *query))
            for message in messages(kernel):
                at = 72  # its attributes begin here
                while (header := struct.unpack_from("=HH", message, at))[1] != INFO:
                    at += max(4, header[0] + 3 & ~3)
                sent, received, bytes_in, packets_out = TCP_INFO.unpack_from(message, at + 4)
                waits = bytes_in > 0 and (received < sent or not packets_out)
                peer = int.from_bytes(message[6:8], "big")
                yield socket.inet_ntop(family, message[8 : 8 + size]), (peer, bytes_in, waits)


def messages(kernel: socket.socket) -> Iterator[bytes]:
    while data := kernel.recv(1 << 16):
        while data:
            size, kind, error = struct.unpack_from("=IH10xi", data)
            if kind != BY_FAMILY:
                if error:
                    raise OSError(-error, "sock_diag")
                return
            yield data[16:size]
            data = data[size + 3 & ~3 :]


def shows_load(page: Iterable[bytes], gauges: Collection[bytes]) -> bool | None:
    """None if the gauges are switched off."""
    counts = [
        float(line.rpartition(b"}")[2].split()[0 if b"}" in line else 1])
        for line in page
        if line.partition(b"{")[0].partition(b" ")[0] in gauges
    ]
    return any(count > 0 for count in counts) if counts else None


class Engine:
    def __init__(self, ip: str, port: int, gauges: Collection[bytes]) -> None:
        self.ip, self.port, self.gauges = ip, port, gauges

    def connect(self) -> socket.socket:
        # A bare socket, since importing http.client would take longer than all the rest.
        return socket.create_connection((self.ip, self.port))

    def clients(self) -> set[Client]:
        shared = self.ip.startswith("127.")  # the sandbox's pods differ only in their address
        try:
            return {each for to, each in connections(self.port) if to == self.ip or not shared}
        except (OSError, struct.error):  # as under gVisor
            return {UNKNOWN}

    def shows_load(self) -> bool | None:
        with self.connect() as engine, engine.makefile("rb") as page:
            engine.sendall(b"GET /metrics HTTP/1.0\r\nHost: engine\r\n\r\n")
            return shows_load(page, self.gauges)

    def await_step(self) -> None:
        """Asks for a token. When it comes, the gauges count every request that was there before."""
        with self.connect() as engine:
            head = (
                b"POST /v1/completions HTTP/1.0\r\nHost: engine\r\nContent-Type: application/json"
            )
            engine.sendall(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(TOKEN), TOKEN))
            own = engine.getsockname()[1]
            while not select.select([engine], [], [], TICK)[0]:
                if all(port == own for port, _, _ in self.clients()):
                    return

    def busy(self) -> bool:
        if not (before := self.clients()):
            return False
        if any(waits for _, _, waits in before) or (loaded := self.shows_load()):
            return True
        if loaded is None:  # any connection may be a stream; the engine soon closes the idle ones
            return UNKNOWN not in before
        # Each connection is either kept alive and idle, or a stream that has only had its headers.
        for _ in range(MOST_TOKENS):
            self.await_step()
            if (after := self.clients()) and self.shows_load():
                return True
            if after <= before:  # nothing came too late for that step
                return False
            before = after
        return any(waits for _, _, waits in before)


def end_start_up() -> None:
    """Ends an engine that does not listen yet, for which SIGTERM is too slow.

    Process 1 is deaf to that signal until it handles it, which vLLM does only after its imports.
    From then on it waits 5 s for the child that loads the model.
    """
    if os.getppid():  # only a process that was started into a container has no parent
        return
    # A webhook may have set shareProcessNamespace. Process 1 then holds up the sidecars too.
    if os.stat("/proc/1/ns/mnt").st_ino != os.stat("/proc/self/ns/mnt").st_ino:  # noqa: PTH116
        return
    # Python handles this one from its first moment. It goes first, or keep_cache would see a crash.
    os.kill(1, signal.SIGINT)
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib is slow to import)
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                if stat.read().rpartition(b")")[2].split()[1] == b"1":
                    os.kill(int(name), signal.SIGKILL)
        except OSError:
            continue
    # We cannot send it SIGKILL, but the kernel does to a process past its CPU time. That spares
    # a tenant the seconds in which Python unloads PyTorch.
    resource.prlimit(1, resource.RLIMIT_CPU, (1, 1))


def main(engine: Engine, seconds: float) -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        try:
            engine.connect().close()
        except ConnectionRefusedError:
            end_start_up()
            return
        while engine.busy():
            time.sleep(TICK)
    except (OSError, ValueError, IndexError):
        pass  # an engine that hangs up or answers nonsense is not worth a tenant's wait


if __name__ == "__main__":
    names = [name.encode() for name in sys.argv[3:]]
    main(Engine(os.environ["POD_IP"], int(sys.argv[1]), names), float(sys.argv[2]))
