"""How quick `gpupoold ui` is in Chromium on a large cluster, while its pods keep changing.

python -m benchmarks.ui [--nodes 5000]

No operator or scheduler runs, which leaves the cores to the API server, the page and the browser.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from contextlib import contextmanager

from benchmarks.common import RESULTS, Figure, percentile, report
from benchmarks.scale import population
from benchmarks.scale.rig import Rig, cpu_seconds, memory_mib
from gpupoold.sandbox import objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.cluster import Cluster
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.telemetry.logs import configure_logs
from tests.support.browser import chromium
from tests.support.ui import Ui

ROUNDS = 20
CHURN = 100  # pod events a second


async def use(page, url, cluster, nodes):
    """Seconds from each act until the page shows its result."""
    samples = defaultdict(list)

    @contextmanager
    def timed(act):
        began = time.monotonic()
        yield
        samples[act].append(time.monotonic() - began)

    async def shown(selector, text):
        script = "([where, text]) => document.querySelector(where)?.textContent.includes(text)"
        await page.wait_for_function(script, arg=[selector, text])

    for index in range(nodes - ROUNDS, nodes):
        name = population.node_name(index)
        with timed("Load the page"):
            await page.goto(url)
            await shown(".node", population.node_name(0))
        with timed("Turn to the next page"):
            await page.click("#pager button:last-child")
            await shown("#pager", "61")
        with timed("Find a node"):
            await page.fill("#search", name)
            await shown(".node", name)
        await cluster.patch(objects.node(name), spec={"unschedulable": True})
        with timed("See it cordoned"):
            await shown(".node", "cordoned")
        with timed("Explain it"):
            await page.click(".node")
            await shown("#explanation", "cordoned")
        with timed("Explain its tenant"):
            await page.click("dialog [data-key=tenants] a")
            await shown("#explanation", "it has its room")
        await page.keyboard.press("Escape")
    await page.goto(url)
    await shown(".node", population.node_name(0))
    return samples


async def measure(nodes):
    configure_logs("error")
    idle_nodes = nodes // 200
    async with ControlPlane(await find_binaries()) as plane, chromium() as browser:
        await population.populate(plane, nodes, idle_nodes)
        async with Cluster.on(plane, label_selector="no-such-label") as cluster:
            await cluster.install()
            rig = Rig(cluster, None, nodes, idle_nodes, await cluster.create(objects.pool()), {})
            page, began = await browser.new_page(), time.monotonic()
            ui = await Ui.start_on(cluster)
            await page.goto(ui.url)
            await page.wait_for_selector(".node", timeout=900_000)
            figures = [Figure("From the command to the first nodes", time.monotonic() - began, "s")]
            async with rig.churn(CHURN):
                began, cpu = time.monotonic(), cpu_seconds(ui)
                await asyncio.sleep(15)
                share = 100 * (cpu_seconds(ui) - cpu) / (time.monotonic() - began)
                samples = await use(page, ui.url, cluster, nodes)
            await page.screenshot(path=RESULTS / "ui.png")
            for act, seconds in samples.items():
                figures += [
                    Figure(f"{act}, {name}", 1000 * percentile(seconds, percent), "ms")
                    for name, percent in (("median", 50), ("worst", 100))
                ]
            busy = Figure("Of a core, with the page open", share, "%")
            return [*figures, busy, Figure("Peak memory", memory_mib(ui), "MiB")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="each with 30 pods")
    report("ui", asyncio.run(measure(parser.parse_args().nodes)))
