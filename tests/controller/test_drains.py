"""Every other reason to drain, through the real command."""

from datetime import UTC, datetime, timedelta

from gpupoold.api import names
from tests.support import eventually, node, pool, workload


async def drained(cluster, operator, reason, count):
    async def told():
        metric = await operator.metric("gpupoold_drains_total", reason=reason)
        return metric, len(await cluster.events(reason))

    await eventually(told, (count, count))


async def test_each_limit_drains_with_its_own_reason(cluster):
    a, lending, chat = node("a", 6), pool(), workload("chat", 6)
    await cluster.create(a, lending, chat)
    operator = await cluster.operator()
    await cluster.lent(6)

    async def phase():
        return (await cluster.status(lending))["phase"]

    await cluster.patch(chat, spec={"replicas": 4})
    await drained(cluster, operator, "ScaleDown", 2)

    await cluster.patch(lending, spec={"capacity": {"maxUtilizationPct": 40}})
    await drained(cluster, operator, "OverCapacity", 2)
    before = await cluster.lent(2)

    await cluster.patch(chat, spec={"args": ["--max-model-len=1024"]})
    await drained(cluster, operator, "SpecChanged", 2)
    after = await cluster.lent(2)
    assert not {pod["metadata"]["uid"] for pod in before} & {p["metadata"]["uid"] for p in after}

    def verbs():
        return [write.verb for write in cluster.operator_writes(resource="pods")]

    await eventually(lambda: verbs()[-4:], ["delete", "create", "delete", "create"])

    today = datetime.now(UTC)
    days = [(today + timedelta(days=n)).strftime("%Y-%m-%dT00:00") for n in (-1, 2)]
    blackout = {"start": days[0], "end": days[1]}
    for reason, target, change, undo in [
        (
            "InferenceDisabled",
            lending,
            {"metadata": {"annotations": {names.PAUSED: "true"}}},
            {"metadata": {"annotations": None}},
        ),
        (
            "ScheduleInactive",
            lending,
            {"spec": {"schedule": {"blackouts": [blackout]}}},
            {"spec": {"schedule": None}},
        ),
        (
            "NodeUnavailable",
            a,
            {"spec": {"unschedulable": True}},
            {"spec": {"unschedulable": None}},
        ),
    ]:
        await cluster.patch(target, **change)
        await drained(cluster, operator, reason, 2)
        await cluster.lent(0)
        await eventually(phase, "Active" if target is a else "Inactive")
        await cluster.patch(target, **undo)
        await cluster.lent(2)

    await cluster.delete(lending)
    await drained(cluster, operator, "PoolRemoved", 2)
    await cluster.lent(0)
    await eventually(lambda: len(cluster.drains()), 14)


async def test_unhealthy_borrowers_are_replaced_after_a_back_off(cluster):
    crashing = workload("crashing", behaviour="crashes")
    slow = workload("slow", behaviour="never-ready", startupTimeout="1s")
    await cluster.create(node("a", 2), pool(), crashing, slow)
    await cluster.operator()

    async def causes():
        return {event["message"].partition("-")[0] for event in await cluster.events("Unhealthy")}

    async def error(manifest):
        status = await cluster.status(manifest)
        assert "backing off" in status["unplaced"]
        return status["lastError"]

    await eventually(causes, {"crashing", "slow"})
    assert "exit code" in await eventually(lambda: error(crashing))
    assert "not ready in 1s" in await eventually(lambda: error(slow))
    await cluster.patch(crashing, spec={"env": None})
    await cluster.lent(1, workload="crashing")
