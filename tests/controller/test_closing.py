"""A pool that is about to close, across a restart of the operator."""

from datetime import UTC, datetime, timedelta

from gpupoold.settings.units import parse_duration
from tests.support import eventually, node, pool, workload


async def test_a_new_operator_does_not_lend_what_was_drained_for_a_close(cluster, operator):
    slow = pool(preemption={"gracePeriod": "1h"})
    await cluster.create(node("a", 2), slow, workload(replicas=2))
    await cluster.lent(2)

    async def phase():
        return (await cluster.status(slow))["phase"]

    # Only the borrowers' own grace period, which goes with them, reaches as far as this close.
    start = datetime.now(UTC) + timedelta(minutes=30)
    blackout = {"start": f"{start:%Y-%m-%dT%H:%M}", "end": "2999-01-01T00:00"}
    spec = {"preemption": {"gracePeriod": "30s"}, "schedule": {"blackouts": [blackout]}}
    await cluster.patch(slow, spec=spec)
    await eventually(phase, "Inactive")
    await operator.stop()

    second = await cluster.operator()

    await eventually(lambda: second.metric("gpupoold_pool_phase", phase="Inactive"), 1)
    assert not await cluster.borrowers()


async def test_a_start_is_measured_and_none_is_made_that_would_outlast_the_window(
    cluster, operator
):
    lending, chat = pool(), workload(replicas=1)
    cluster.kubelets.start_time = 2
    await cluster.create(node("a", 2), lending, chat)

    async def status(field):
        return (await cluster.status(chat)).get(field, "")

    assert parse_duration(await eventually(lambda: status("startupTime"))) >= 2
    await cluster.patch(chat, spec={"replicas": 0})
    await cluster.lent(0)
    serving = await eventually(lambda: operator.metric("gpupoold_serving_gpu_seconds_total"))
    assert serving < await operator.metric("gpupoold_lent_gpu_seconds_total")
    await operator.stop()

    start = datetime.now(UTC) + timedelta(minutes=12)
    blackout = {"start": f"{start:%Y-%m-%dT%H:%M}", "end": "2999-01-01T00:00"}
    await cluster.patch(lending, spec={"schedule": {"blackouts": [blackout]}})
    await cluster.patch(chat, status={"startupTime": "15m"})
    await cluster.patch(chat, spec={"replicas": 1})
    await cluster.operator()

    assert "a replica takes 15m or more" in await eventually(lambda: status("unplaced"))
    assert not await cluster.borrowers()
