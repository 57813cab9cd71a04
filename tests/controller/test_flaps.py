"""Faults of nodes, as the API server shows them."""

from functools import partial

from gpupoold.api.names import NVIDIA_GPU
from tests.support import eventually, node, pool, tenant, workload

PRODUCT = "nvidia.com/gpu.product"
PATIENT = {"operator": {"nodes": {"patience": "1h", "recovery": "1h"}}}


async def says(cluster, lender, words):
    return any(words in note["message"] for note in (await cluster.status(lender))["nodes"])


def conditions(**states):
    return {"conditions": [{"type": kind, "status": state} for kind, state in states.items()]}


async def test_faults_that_pass_drain_nothing_and_a_tenant_is_served_meanwhile(cluster):
    a, lender = node("a", 2), pool(nodeSelector={PRODUCT: "H100"})
    await cluster.create(a, node("b", 1), lender, workload(replicas=3))
    operator = await cluster.operator(overlay=PATIENT)
    await cluster.lent(3)
    noted = partial(says, cluster, lender)

    await cluster.patch(a, status=conditions(Ready="Unknown"))
    await eventually(lambda: noted("not ready; its borrowers stay"))
    await cluster.patch(a, status=conditions(Ready="True"))
    await eventually(lambda: noted("once it has been well for 1h"))

    await cluster.patch(a, status={"allocatable": {NVIDIA_GPU: "0"}})
    await cluster.patch(a, metadata={"labels": {PRODUCT: None}})
    await eventually(lambda: noted("have vanished"))
    assert "its borrowers stay" in (await cluster.cli("explain", "node", "a")).stdout
    await operator.kill()
    await cluster.operator(overlay=PATIENT)
    assert await cluster.running(await cluster.create(tenant("job", preempts=False))) == "b"

    await cluster.patch(a, metadata={"labels": a["metadata"]["labels"]})
    await cluster.patch(a, status={"allocatable": {NVIDIA_GPU: "2"}})
    await eventually(lambda: noted("after a fault (its device plugin offers no GPU)"))
    await cluster.lent(2, node="a")
    assert len(cluster.drains()) == 1


async def test_a_failed_card_drains_and_a_node_is_lent_again_after_pressure(cluster):
    a = node("a", 2)
    await cluster.create(a, pool(), workload(replicas=2))
    await cluster.operator(overlay={"operator": {"nodes": {"patience": "1s", "recovery": "1s"}}})
    await cluster.lent(2)

    await cluster.patch(a, status={"allocatable": {NVIDIA_GPU: "1"}})
    await cluster.lent(1)
    await cluster.patch(a, status=conditions(Ready="True", DiskPressure="True"))
    await cluster.lent(0)
    await cluster.patch(a, status=conditions(Ready="True"))
    await cluster.lent(1)
    assert len(cluster.drains()) == 2
