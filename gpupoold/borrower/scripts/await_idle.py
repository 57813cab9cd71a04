"""The preStop hook: returns once the engine has no request. Arguments: PORT SECONDS."""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterable

GAUGES = (b"vllm:num_requests_running", b"vllm:num_requests_waiting")


def busy(port: int) -> bool:
    # A bare socket, since importing http.client would take longer than all the rest.
    with socket.create_connection((os.environ["POD_IP"], port), timeout=2) as engine:
        engine.sendall(b"GET /metrics HTTP/1.0\r\nHost: engine\r\n\r\n")
        return shows_load(engine.makefile("rb"))


def shows_load(page: Iterable[bytes]) -> bool:
    return any(
        float(line.rpartition(b"}")[2].split()[0 if b"}" in line else 1]) > 0
        for line in page
        if line.partition(b"{")[0].partition(b" ")[0] in GAUGES
    )


def main(port: int, seconds: float) -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        while busy(port):
            time.sleep(0.05)
    except (OSError, ValueError, IndexError):
        pass  # an engine that cannot answer is not worth a tenant's wait


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
