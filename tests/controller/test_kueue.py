"""Kueue's queues, against `gpupoold run` with the chart's rights and a real API server."""

import json

from tests.support import eventually, node, pool, workload
from tests.support import kueue_objects as k
from tests.support.schedulers import crd, drained

KINDS = "Workload", "LocalQueue", "ClusterQueue", "Cohort", "ResourceFlavor", "Topology"


async def test_its_queues_decide_what_is_drained_and_what_is_withheld(cluster):
    nodes = [node(card, 2, labels={"card": card, "rack": card}) for card in ("h100", "a100")]
    team, local = k.queue({"h100": 0}, cohortName="all")
    other, _ = k.queue({"a100": 2}, "other")
    await cluster.create(*(crd("kueue.x-k8s.io", kind, "v1beta2") for kind in KINDS), *nodes)
    await cluster.create(k.topology(), k.kueue_flavor("h100"), k.kueue_flavor("a100"))
    await cluster.create(k.cohort("all", h100=2), team, local, other, pool(), workload("chat", 9))
    await cluster.operator()
    await cluster.lent(4)

    async def explain(name):
        return json.loads((await cluster.cli("explain", "tenant", name, "-o", "json")).stdout)

    await cluster.create(k.job("first", gpus=1), k.job("large", 4, says=k.OVER_MAXIMUM))
    await cluster.create(k.job("second", gpus=1, says=""))
    await cluster.lent(2)
    assert drained(cluster) == {"h100": 2}
    assert "0.18.5" in (await explain("first"))["suspect"]
    assert (await explain("large"))["schedulerSays"] == k.OVER_MAXIMUM

    await cluster.patch(other, spec={"preemption": {"withinClusterQueue": "LowerPriority"}})
    await cluster.lent(0)
    await cluster.patch(pool(), spec={"preemption": {"allowKueueEvictions": True}})
    await cluster.lent(2, node="a100")

    async def safe():
        return (await cluster.condition(pool(), "PreemptionSafe"))["reason"]

    await eventually(safe, "KueuePreemption")
