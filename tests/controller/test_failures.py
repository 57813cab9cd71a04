"""What status, Events, metrics and the commands say when borrowers do not come to serve."""

import base64
import json
import sys
from contextlib import asynccontextmanager

import pytest

from gpupoold.controller.recorder import RateLimit
from tests.support import NAMESPACE, eventually, namespace, node, pool, workload
from tests.support.proxy import Proxy, refuse
from tests.support.webhooks import admitted, webhook, webhook_that_is_down


async def lending(cluster, reason):
    """Waits for that reason, and returns the condition."""

    async def probe():
        found = await cluster.condition(pool(), "Lending")
        return found["reason"] == reason and found

    return await eventually(probe)


async def told(cluster, reason):
    return await eventually(lambda: cluster.events(reason, "InferenceWorkload"))


@asynccontextmanager
async def full_quota(cluster):
    """No controller runs here, so the test writes the quota's status."""
    none = {"pods": "0"}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}}
    await cluster.create(quota | {"spec": {"hard": none}})
    await cluster.patch(quota, status={"hard": none, "used": none})
    await eventually(lambda: admitted(cluster), None)
    yield
    await cluster.delete(quota)


@asynccontextmanager
async def pod_security(cluster):
    label = "pod-security.kubernetes.io/enforce"
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": {label: "restricted"}})
    await eventually(lambda: admitted(cluster), None)
    yield
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": {label: None}})


@pytest.mark.parametrize(
    ("obstacle", "cause", "remedy"),
    [
        (webhook_that_is_down, 'webhook "rewrite.example.com"', "restore that webhook"),
        (full_quota, "exceeded quota: few", "raise or remove that ResourceQuota"),
        (pod_security, "violates PodSecurity", "lower the Pod Security level"),
    ],
)
async def test_refused_pods_are_not_lent_and_start_once_the_cause_is_mended(
    cluster, obstacle, cause, remedy
):
    chat = workload("chat", 4)
    async with obstacle(cluster):
        await cluster.create(node("a", 4), pool(cache={"enabled": True}), chat)
        operator = await cluster.operator()
        said = await lending(cluster, "FailedCreate")
        assert said["status"] == "False"
        assert cause in said["message"]
        assert remedy in said["message"]
        assert (await cluster.status(pool()))["lent"] == 0
        (event,) = await told(cluster, "FailedCreate")
        assert (event["type"], remedy in event["message"]) == ("Warning", True)
        status = await cluster.status(chat)
        assert cause in status["lastError"]
        assert status["lastErrorTime"] >= (await cluster.get(chat))["metadata"]["creationTimestamp"]
        assert await operator.metric("gpupoold_workload_failure", reason="FailedCreate") == 1
        assert await operator.metric("gpupoold_lent_gpu_seconds_total") == 0
    await cluster.lent(4)
    await told(cluster, "Serving")
    assert not {"lastError", "lastErrorTime"} & (await cluster.status(chat)).keys()


async def test_a_create_with_no_verdict_is_pending_and_still_counts_towards_the_cap(cluster):
    await cluster.create(node("a", 4), pool(capacity={"maxGPUs": 2}), workload("chat", 4))
    async with Proxy(cluster.plane) as proxy:
        proxy.inject(
            refuse(500), lambda call: (call.method, call.path[-5:]) == ("POST", "/pods"), 2
        )
        await cluster.operator(kubeconfig=proxy.kubeconfig())
        assert "request to create the pod" in (await lending(cluster, "FailedCreate"))["message"]
        status = await cluster.status(pool())
        assert (status["lent"], status["pending"], await cluster.borrowers()) == (0, 2, [])


async def test_gated_borrowers_are_pending_and_the_gate_is_named(cluster):
    gates = [{"name": "kueue.x-k8s.io/admission"}]
    async with webhook(cluster, [{"op": "add", "path": "/spec/schedulingGates", "value": gates}]):
        await cluster.create(node("a", 4), pool(), workload("chat", 4))
        operator = await cluster.operator()
        assert "kueue.x-k8s.io/admission" in (await lending(cluster, "SchedulingGated"))["message"]
        await told(cluster, "SchedulingGated")
        shown = [" ".join(row.split()) for row in (await cluster.cli("status")).stdout.splitlines()]
        assert shown[0].startswith("NAME PHASE GPUS IDLE LENT PENDING LIMIT")
        assert shown[1].startswith("pool Active 4 4 0 4 4")
        assert shown[4] == "a pool pppp chat"
        explained = json.loads((await cluster.cli("explain", "workload", "chat", "-ojson")).stdout)
        assert explained["summary"].count("managedJobsNamespaceSelector") == 1
        assert {each["state"] for each in explained["borrowers"]} == {"SchedulingGated"}
        gpus = [await operator.metric("gpupoold_gpus", state=each) for each in ("lent", "pending")]
    assert gpus == [0, 4]


async def test_a_workload_that_never_serves_says_so_and_takes_its_metrics_with_it(cluster):
    slow = workload("slow", behaviour="never-ready", startupTimeout="2s")
    await cluster.create(node("a", 4), pool(), slow)
    leader = await cluster.operator(elect=True)
    standby = await cluster.operator(elect=True)
    await told(cluster, "RolloutHalted")
    assert "workload slow: not ready in 2s" in (await lending(cluster, "Unhealthy"))["message"]
    described = await cluster.kubectl("describe", "-n", NAMESPACE, "inferenceworkload/slow")
    assert "not ready in 2s" in described.stdout.partition("\nEvents:")[2]
    assert await leader.metric("gpupoold_workload_down", workload="slow") == 1

    async def has_series(operator):
        return 'workload="slow"' in (await operator.get("/metrics"))[1]

    assert not await has_series(standby)
    await cluster.delete(slow)
    await eventually(lambda: has_series(leader), False)


HOUR_OF_BACKOFF = """
from gpupoold.cli.main import main
from gpupoold.policy.state import health
health._FIRST_BACKOFF = health._LONGEST_BACKOFF = 3600
main()
"""


async def test_a_new_value_in_the_secret_ends_the_back_off(cluster):
    def token(value):
        return {"token": base64.b64encode(value).decode()}

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hf"}, "data": token(b"a")}
    await cluster.create(
        secret, node("a", 1), pool(hfTokenSecretRef={"name": "hf", "key": "token"})
    )
    await cluster.create(workload("chat", behaviour="crashes"))
    operator = await cluster.operator(program=[sys.executable, "-c", HOUR_OF_BACKOFF])
    await eventually(lambda: operator.metric("gpupoold_drains_total", reason="Unhealthy"), 1)
    await cluster.patch(secret, data=token(b"b"))
    await eventually(lambda: operator.metric("gpupoold_starts_total"), 2)


QUICK_RECHECKS = f"""
from gpupoold.controller import recheck
recheck._INTERVAL = 0.2
from gpupoold.policy.state import health
health._UNBOUND_SECONDS = 0.5
{HOUR_OF_BACKOFF}
"""
GATE = {"op": "add", "path": "/spec/schedulingGates", "value": [{"name": "example.com/gate"}]}
REWRITE = {"op": "add", "path": "/metadata/annotations", "value": {}}


def creates(cluster, *, dry):
    sent = cluster.operator_writes(verb="create", resource="pods")
    return sum(each.name.endswith("-dry-run") == dry for each in sent)


async def rechecked(cluster, times):
    async def enough():
        return creates(cluster, dry=True) >= times

    await eventually(enough)


@pytest.mark.parametrize("harm", [GATE, REWRITE])
async def test_mending_a_webhook_that_harmed_our_pods_is_all_that_it_takes(cluster, harm):
    async with webhook(cluster, [harm]):
        await cluster.create(node("a", 1), pool(), workload("chat"))
        await cluster.operator(program=[sys.executable, "-c", QUICK_RECHECKS])
        await rechecked(cluster, 3)
        assert creates(cluster, dry=False) == 1
    await cluster.lent(1)
    assert creates(cluster, dry=False) == 2


async def test_a_webhook_that_spares_dry_runs_costs_one_more_try(cluster):
    async with webhook(cluster, [GATE], spares="chat-dry-run"):
        await cluster.create(node("a", 1), pool(), workload("chat"))
        await cluster.operator(program=[sys.executable, "-c", QUICK_RECHECKS])
        await rechecked(cluster, 6)
        assert creates(cluster, dry=False) == 2


def test_events_come_in_a_burst_and_then_once_a_minute_for_each_object():
    limit = RateLimit()
    assert sum(limit.allows("chat", 0) for _ in range(100)) == 20
    assert limit.allows("other", 0)
    assert [now for now in range(1, 200) if limit.allows("chat", now)] == [60, 120, 180]
