"""The start-up probe: passes once the GPU has done real work. Arguments: PORT SECONDS."""

import json
import os
import signal
import sys
from http.client import HTTPConnection
from typing import Any

# An engine refuses the routes that its model cannot serve, so each kind is tried in turn.
TRIALS: tuple[tuple[str, dict[str, Any], str], ...] = (
    ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, "choices"),
    ("/v1/embeddings", {"input": "Hello"}, "data"),
)


def ask(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    engine = HTTPConnection(os.environ["POD_IP"], port)
    try:
        headers = {"Content-Type": "application/json"}
        engine.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        reply = engine.getresponse()
        return json.load(reply) if reply.status == 200 else {"status": reply.status}
    finally:
        engine.close()


def main(port: int, seconds: float) -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("the engine did not answer in time"))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    refusals = []
    try:
        model = ask(port, "/v1/models")["data"][0]["id"]
        for path, body, result in TRIALS:
            reply = ask(port, path, {"model": model, **body})
            if reply.get(result):
                return
            refusals.append(f"{path} gave {reply.get('status', 'nothing')}")
    except Exception as error:  # no connection, or a reply of any other shape
        sys.exit(f"the engine is not serving yet: {error!r:.200}")
    sys.exit(", ".join(refusals))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
