"""A pool that opens in 20 minutes, on the real API server and scheduler."""

from datetime import UTC, datetime, timedelta

from gpupoold.api import names
from gpupoold.sandbox.container import Behaviour
from gpupoold.sandbox.objects import BEHAVIOUR
from tests.support import eventually, node, pool, tenant, workload

# The simulated kubelet ends a prefetch at once, unless it is told to behave otherwise.
SLOW = [{"name": BEHAVIOUR, "value": Behaviour.NEVER_READY.value}]


def closed_pool():
    start, end = (f"{datetime.now(UTC) + timedelta(minutes=n):%Y-%m-%dT%H:%M}" for n in (-5, 20))
    schedule = {"blackouts": [{"start": start, "end": end}]}
    return pool(schedule=schedule, cache={"enabled": True})


async def reason(cluster, manifest):
    return (await cluster.condition(manifest, "Prefetch")).get("reason")


async def test_a_node_is_warmed_once_and_gets_the_replica_after_a_restart(cluster):
    closed = closed_pool()
    await cluster.create(node("z", 1), closed, workload(replicas=1))
    operator = await cluster.operator()
    await eventually(lambda: reason(cluster, closed), "Done")
    await eventually(cluster.borrowers, [])

    async def stored():
        return len((await cluster.status(closed)).get("warm", ()))

    await eventually(stored, 2)
    assert len(await cluster.events("Prefetched")) == 1
    await operator.stop()

    await cluster.create(node("a", 1))
    await cluster.operator()
    await cluster.patch(closed, spec={"schedule": None})
    (replica,) = await cluster.lent(1)
    assert replica["spec"]["nodeName"] == "z"
    assert len(cluster.operator_writes(verb="create", resource="pods")) == 2


async def test_a_tenant_that_needs_its_cpu_has_it_at_once(cluster, operator):
    closed, chat = closed_pool(), workload(replicas=1, env=SLOW)
    await cluster.create(node("a", 1, allocatable={"cpu": "4"}), closed, chat)
    (pod,) = await eventually(cluster.borrowers)
    await cluster.running(pod)
    assert names.PREFETCH in pod["metadata"]["annotations"]
    assert (await cluster.status(chat))["replicas"] == (await cluster.status(closed))["lent"] == 0
    assert "Prefetching" in (await cluster.cli("explain", "node/a")).stdout

    job = tenant("job", gpus=0, requests={"cpu": "4"}, preempts=False)
    await cluster.running(await cluster.create(job))
    assert [each.name for each in cluster.drains()] == [pod["metadata"]["name"]]
    await eventually(lambda: cluster.events("TenantReclaim"))


async def test_a_dry_run_pictures_none(cluster):
    await cluster.create(node("a", 1), closed_pool(), workload(replicas=1))
    done = await cluster.cli("run", "--dry-run", "--once")
    assert done.returncode == 0, done.stderr
    assert "would prefetch" not in done.stdout + done.stderr
    assert await cluster.borrowers() == []
