"""Whether memory and the count of tasks stay flat while tenants come and go for a long time."""

import argparse
import asyncio
import statistics
import sys
import time
from collections import deque

import uvloop

from benchmarks.common import Figure, plot, report
from benchmarks.scale.rig import memory_mib, rig


async def soak(minutes, nodes, rate):
    samples, tenants = [], deque()
    async with rig(nodes, idle_nodes=20) as it, it.churn(rate):
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < minutes * 60:
            # Four at once and then four gone, so that GPUs are both reclaimed and lent again.
            for _ in range(4):
                tenants.append(await it.reclaim())
            await asyncio.sleep(3)
            while len(tenants) > 8:
                await it.cluster.delete(tenants.popleft())
            await asyncio.sleep(3)
            tasks = await it.operator.metric("gpupoold_tasks")
            samples.append((elapsed / 60, memory_mib(it.operator, "VmRSS"), tasks))
        events = await it.operator.metric("gpupoold_watch_events_total")
        return samples, events, await it.operator.metric("gpupoold_drains_total")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--nodes", type=int, default=500, help="with 30 pods each")
    parser.add_argument("--rate", type=int, default=200, help="other pod events a second")
    arguments = parser.parse_args()
    samples, events, drains = uvloop.run(soak(arguments.minutes, arguments.nodes, arguments.rate))
    minutes, memory, tasks = zip(*samples, strict=True)
    quarter = len(samples) // 4

    def growth(series):
        """From the second quarter of the run to the last; the first is for warming up."""
        return statistics.median(series[-quarter:]) - statistics.median(
            series[quarter : 2 * quarter]
        )

    with plot("soak", columns=2) as panels:
        for axes, series, title in zip(
            panels, (memory, tasks), ("Memory (MiB)", "Tasks"), strict=True
        ):
            axes.plot(minutes, series)
            axes.set(title=title, xlabel="minutes", ylim=(0, max(series) * 1.2))
    figures = [
        Figure("watch events", events),
        Figure("drains", drains),
        Figure("memory at the end", memory[-1], "MiB"),
        Figure("growth of memory", growth(memory), "MiB", at_most=memory[quarter] / 100),
        Figure("growth of tasks", growth(tasks), at_most=0),
    ]
    sys.exit(not report("soak", figures, {"samples": samples}))


if __name__ == "__main__":
    main()
