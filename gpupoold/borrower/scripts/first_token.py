"""The start-up probe: passes once the GPU has done real work. Arguments: PORT SECONDS."""

import io
import json
import os
import signal
import sys
import wave
from http.client import HTTPConnection
from typing import Any

TRANSCRIBE = "/v1/audio/transcriptions"
# An engine refuses the routes that its model cannot serve, so each kind is tried in turn. The last
# of each row is the field of the reply that holds the model's output.
TRIALS: tuple[tuple[str, dict[str, Any], str], ...] = (
    ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, "choices"),
    ("/v1/embeddings", {"input": "Hello"}, "data"),
    ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}, "results"),
    ("/classify", {"input": "Hello"}, "data"),
    ("/pooling", {"input": "Hello"}, "data"),  # reward models, and those that label each token
    (TRANSCRIBE, {"max_completion_tokens": 1}, "text"),
)
BOUNDARY = "gpupoold-start-up-probe"


def form(fields: dict[str, Any]) -> bytes:
    """With half a second of silence, at the rate that speech models take without resampling."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    parts = {f'"{name}"': str(value).encode() for name, value in fields.items()}
    parts['"file"; filename="silence.wav"\r\nContent-Type: audio/wav'] = sound.getvalue()
    head = f"--{BOUNDARY}\r\nContent-Disposition: form-data; name="
    body = b"".join(f"{head}{name}\r\n\r\n".encode() + v + b"\r\n" for name, v in parts.items())
    return body + f"--{BOUNDARY}--\r\n".encode()


def ask(port: int, path: str, fields: dict[str, Any] | None = None) -> tuple[int, Any]:
    kind, body = "application/json", json.dumps(fields).encode() if fields else None
    if fields and path == TRANSCRIBE:
        kind, body = f"multipart/form-data; boundary={BOUNDARY}", form(fields)
    engine = HTTPConnection(os.environ["POD_IP"], port)
    try:
        engine.request("POST" if body else "GET", path, body, {"Content-Type": kind})
        reply = engine.getresponse()
        return reply.status, json.load(reply) if reply.status == 200 else {}
    finally:
        engine.close()


def main(port: int, seconds: float) -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("the engine did not answer in time"))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    refusals = []
    try:
        model = ask(port, "/v1/models")[1]["data"][0]["id"]
        for path, fields, result in TRIALS:
            status, reply = ask(port, path, {"model": model, **fields})
            output = reply if isinstance(reply, list) else reply.get(result)  # as SGLang reranks
            if output or output == "":  # the transcript of silence
                return
            if status != 404:
                refusals.append(f"{path} gave {'nothing' if status == 200 else status}")
    except Exception as error:  # no connection, or a reply of any other shape
        sys.exit(f"the engine is not serving yet: {error!r:.200}")
    sys.exit(", ".join(refusals) or "the engine has no route that runs its model")


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
