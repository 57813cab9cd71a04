"""A workload keeps serving through a large job, an edit of its pool, and a rollout."""

import sys
from collections import Counter
from datetime import UTC, datetime, timedelta

from tests.support import eventually, node, pool, tenant, workload
from tests.support.cluster import is_draining, is_ready

QUICK_RETRIES = """
from gpupoold.cli.main import main
from gpupoold.controller import recheck
from gpupoold.policy.state import health, quotas
health._LONGEST_AFTER_REFUSAL = 2  # longer than a slow plan, or every plan is a retry
recheck._INTERVAL = 0.3
main()
"""
GPUS = "requests.nvidia.com/gpu"
QUOTA = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}}


def verbs(cluster):
    sent = cluster.operator_writes(resource="pods")
    return [each.verb for each in sent if each.granted and not each.name.endswith("-dry-run")]


async def updated(cluster, chat):
    """From one reading, or an old condition could pass for the new generation's."""
    stored = await cluster.get(chat)
    reasons = {each["type"]: each["reason"] for each in stored["status"]["conditions"]}
    is_current = stored["status"]["observedGeneration"] == stored["metadata"]["generation"]
    return is_current and reasons["Updated"]


async def test_a_replica_moves_to_a_second_node_and_outlasts_a_job_that_takes_the_first(cluster):
    await cluster.create(node("a", 4), pool(), workload("chat", 3))
    await cluster.operator()
    await cluster.lent(3)
    await cluster.create(node("b", 1))
    await eventually(lambda: verbs(cluster)[3:], ["create", "delete"])
    assert Counter(pod["spec"]["nodeName"] for pod in await cluster.lent(3)) == {"a": 2, "b": 1}
    (event,) = await eventually(lambda: cluster.events("ScaleDown"))
    assert "runs on a second node" in event["message"]

    assert await cluster.running(await cluster.create(tenant("job", 4))) == "a"
    await cluster.lent(1, node="b")


async def test_only_a_near_blackout_replaces_borrowers_and_the_new_one_starts_first(cluster):
    chat = await cluster.create(node("a", 3), pool(), workload("chat", 2))
    await cluster.operator()
    await cluster.lent(2)

    async def book(**ahead):
        start = f"{datetime.now(UTC) + timedelta(**ahead):%Y-%m-%dT%H:%M}"
        blackout = {"start": start, "end": "2999-01-01T00:00"}
        await cluster.patch(pool(), spec={"schedule": {"blackouts": [blackout]}})

        async def noticed():
            return (await cluster.status(pool())).get("nextScheduleChange")

        await eventually(noticed, f"{start}:00Z")

    await book(days=24)
    await cluster.patch(chat, spec={"startupTimeout": "10m"})  # so that a later plan can be seen
    await eventually(lambda: updated(cluster, chat), "Complete")
    assert verbs(cluster)[2:] == []

    await book(hours=2)
    await eventually(lambda: verbs(cluster)[2:], ["create", "delete"] * 2)
    assert all(0 < pod["spec"]["activeDeadlineSeconds"] <= 7200 for pod in await cluster.lent(2))


async def limit(cluster, gpus, used):
    """No controller runs here, so the test writes the quota's status."""
    await cluster.patch(QUOTA, status={"hard": {GPUS: str(gpus)}, "used": {GPUS: str(used)}})


async def roll_out(cluster, chat, change):
    """Plays that controller until the rollout is complete, and returns the fewest that served."""
    # Listed before the change, since on a busy machine the first drain can end before a poll.
    known, serving = {pod["metadata"]["name"] for pod in await cluster.borrowers()}, []
    await change

    async def step():
        reason = await updated(cluster, chat)  # first, so that the pods are no older than it
        pods = await cluster.borrowers()
        serving.append(sum(is_ready(pod) and not is_draining(pod) for pod in pods))
        if known - (names := {pod["metadata"]["name"] for pod in pods}):
            limits = (pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods)
            used = sum(int(each["nvidia.com/gpu"]) for each in limits)
            await cluster.patch(QUOTA, status={"used": {GPUS: str(used)}})
        known.clear()
        known.update(names)
        return reason, serving[-1]

    await eventually(step, ("Complete", 2))
    return min(serving)


async def test_a_rollout_goes_on_under_a_full_quota_unless_that_can_never_admit_it(cluster):
    await cluster.create(QUOTA | {"spec": {"hard": {GPUS: "2"}}})
    await limit(cluster, 2, used=0)
    chat = await cluster.create(node("a", 8), pool(), workload("chat", 4))
    await cluster.operator(program=[sys.executable, "-c", QUICK_RETRIES])
    await cluster.lent(2)
    await eventually(lambda: updated(cluster, chat), "Complete")

    assert await roll_out(cluster, chat, cluster.patch(chat, spec={"args": ["--seed=2"]})) == 1
    await eventually(lambda: verbs(cluster)[2:], ["delete", "create"] * 2)
    assert not await cluster.events("RolloutHalted", "InferenceWorkload")

    await cluster.patch(chat, spec={"gpus": 2, "replicas": 2})
    await eventually(lambda: updated(cluster, chat), "Halted")
    said = (await cluster.condition(chat, "Updated"))["message"]
    assert "has no room in a ResourceQuota" in said
    assert verbs(cluster)[6:] == []

    assert await roll_out(cluster, chat, limit(cluster, 4, used=2)) == 1


async def test_raising_a_quota_resumes_a_rollout_that_has_no_gpu_to_try_with(cluster):
    chat = await cluster.create(node("a", 2), pool(), workload("chat", 2))
    of_class = {"scopeName": "PriorityClass", "operator": "In", "values": ["gpupoold-high"]}
    scope = {"matchExpressions": [of_class]}
    await cluster.create(QUOTA | {"spec": {"hard": {GPUS: "0"}, "scopeSelector": scope}})
    await limit(cluster, 0, used=0)
    program = QUICK_RETRIES.replace("main()", "quotas._KEPT_FOR = 1\nmain()")
    await cluster.operator(program=[sys.executable, "-c", program])
    await cluster.lent(2)
    await eventually(lambda: updated(cluster, chat), "Complete")

    await cluster.patch(chat, spec={"qos": "high"})
    await eventually(lambda: verbs(cluster)[2:], ["delete", "create"])  # the stable spec is back
    await cluster.lent(2)
    await eventually(lambda: updated(cluster, chat), "Halted")

    await limit(cluster, 2, used=0)
    await eventually(lambda: updated(cluster, chat), "Complete")
