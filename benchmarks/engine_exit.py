"""How long real vLLM, on the CPU, takes from its pod's deletion until its process has ended.

It needs what `make test-engine` installs. Each run starts an engine, which takes about a minute.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from statistics import median

from benchmarks.common import Figure, report
from tests.gateway.rig import PLAIN
from tests.real_engine.vllm_pod import VllmPod

GRACE = 30
CASES = {  # how far it has started, whether the hook runs, and its arguments
    "Idle": ("", True, []),
    "Idle, with --shutdown-timeout": ("", True, [f"--shutdown-timeout={GRACE}"]),
    "Importing": ("imports", True, []),
    "Importing, with no hook": ("imports", False, []),
    "Loading": ("loading", True, []),
    "Loading, with no hook": ("loading", False, []),
}


async def exit_time(phase: str, hook: bool, args: list[str]) -> float:
    pod = VllmPod(args=args, cache=False)
    try:
        async with pod.session() as http:
            await (pod.start_until(phase) if phase else pod.start())
            if not phase:  # leaves an idle connection, as the gateway does
                await (await http.post("/v1/completions", json=PLAIN)).read()
            began = time.monotonic()
            if hook:
                await pod.pre_stop()
            pod.sigterm()
            await asyncio.wait([asyncio.create_task(pod.exited())], timeout=GRACE)
            return time.monotonic() - began
    finally:
        await pod.kill()


async def main(runs: int) -> bool:
    times = defaultdict(list)
    for _ in range(runs):
        for name, case in CASES.items():
            times[name].append(round(await exit_time(*case), 2))
            print(name, times[name], flush=True)
    figures = [Figure(name, median(each), "s") for name, each in times.items()]
    return report("engine_exit", figures, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    raise SystemExit(not asyncio.run(main(parser.parse_args().runs)))
