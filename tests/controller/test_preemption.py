"""What the real scheduler's preemption takes, among borrowers and tenants."""

from tests.support import eventually, node, pool, priority_class, tenant, workload
from tests.support.cluster import is_draining


async def test_a_small_tenant_lands_beside_another_and_leaves_a_whole_node_whole(cluster, operator):
    await cluster.create(node("used", 2), tenant("first", nodeName="used"))
    await cluster.create(pool(), workload(replicas=3))
    [oldest] = await cluster.lent(1)
    # Among equals the scheduler would take the borrower that started last.
    await cluster.patch(oldest, status={"startTime": "2020-01-01T00:00:00Z"})
    await cluster.create(node("whole", 2))
    await cluster.lent(3)
    assert await cluster.running(await cluster.create(tenant("small"))) == "used"


async def test_a_tenant_below_the_borrowers_is_not_evicted_in_their_place(cluster):
    await cluster.create(node("a", 1), node("b", 1), priority_class("scavenger", -2_000_000_000))
    low = await cluster.create(tenant("low", nodeName="a", priorityClassName="scavenger"))
    await cluster.create(pool(), workload())
    await cluster.operator()
    await cluster.lent(1)
    assert await cluster.running(await cluster.create(tenant("job"))) == "b"
    assert not is_draining(await cluster.get(low))


async def test_the_last_idle_node_of_a_large_cluster_waits_for_the_schedulers_setting(cluster):
    await cluster.create(*(node(f"n{index}", 1) for index in range(102)))
    await cluster.create(*(tenant(f"low-{index}", nodeName=f"n{index}") for index in range(101)))
    await cluster.create(pool(), workload())
    await cluster.operator()
    await cluster.lent(1)

    async def safe():
        return (await cluster.condition(pool(), "PreemptionSafe"))["reason"]

    await cluster.create(priority_class("urgent", 1000))
    await cluster.lent(0)
    await eventually(safe, "SchedulerSampling")
    await cluster.patch(pool(), spec={"preemption": {"minCandidateNodesPercentage": 100}})
    await cluster.lent(1)
    await eventually(safe, "NoSamplingRisk")
