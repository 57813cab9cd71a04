"""python -m benchmarks.scale.dra [NODES]: from a verdict on a tenant with a claim to the drain."""

import itertools
import sys

import uvloop

from benchmarks.common import Figure, percentile, report
from benchmarks.scale import measures
from benchmarks.scale.rig import memory_mib, rig
from gpupoold.sandbox.devices import request, template
from tests.support.dra import ATTRIBUTES, SAME_ROOT, claimant, first_available

_H100, _B200 = (f"{ATTRIBUTES}.productName.contains('{name}')" for name in ("H100", "B200"))
TEMPLATES = (
    template("one", request(1)),
    template("selected", request(1, _H100)),
    template("either", first_available(request(1, _B200), request(2, _H100))),
    template("neighbours", request(2), constraints=[SAME_ROOT]),
    template("whole-node", request(0, allocationMode="All")),
)


async def measure(nodes: int) -> bool:
    async with rig(nodes, idle_nodes=min(nodes, 100), dra=True) as it:
        await it.cluster.create(*TEMPLATES)
        templates = itertools.cycle(TEMPLATES)
        it.probe = lambda name: claimant(name, next(templates))
        delays, rate = await measures.reclaim_under_churn(it, 204, 200)
        memory = memory_mib(it.operator)
    name = f"{nodes} nodes: verdict to DELETE, {len(delays)} samples"
    figures = [
        Figure(f"{name}, p50", percentile(delays, 50), "ms"),
        Figure(f"{name}, p99", percentile(delays, 99), "ms", at_most=50),
        Figure("pod events seen", rate, "/s", at_least=200),
        Figure("peak memory", memory, "MiB"),
    ]
    return report("scale_dra", figures, {"delays": delays})


sys.exit(not uvloop.run(measure(int(sys.argv[1]) if sys.argv[1:] else 1000)))
