#!/usr/bin/env python3
"""The simulated engine behind vLLM's command line. A flag that it does not know is an error."""

import argparse
import asyncio
import signal

from gpupoold.sandbox.engine import SimulatedEngine


async def serve(flags):
    engine = SimulatedEngine(flags.served_model_name, shutdown_timeout=flags.shutdown_timeout)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, engine.sigterm)
    await engine.start("0.0.0.0", flags.port)
    await engine.exited()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--shutdown-timeout", type=int, default=0)
    asyncio.run(serve(parser.parse_args()))
