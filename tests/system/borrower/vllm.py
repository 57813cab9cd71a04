#!/usr/bin/env python3
"""The simulated engine behind vLLM's command line. A flag that it does not know is an error."""

import asyncio
import os
import signal
import time

from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.engine_flags import new_parser, options_of


async def serve(flags):
    engine = SimulatedEngine(**options_of(flags, [flags.model]))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, engine.sigterm)
    await engine.start("0.0.0.0", flags.port)
    await engine.exited()


if __name__ == "__main__":
    parser = new_parser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--scheduling-policy", choices=["fcfs", "priority"])
    parser.add_argument("--enable-lora", action="store_true")
    if seconds := os.environ.get("IMPORT_SECONDS"):  # in which vLLM has no handler for SIGTERM
        print("importing", flush=True)
        time.sleep(float(seconds))
    asyncio.run(serve(parser.parse_args()))
