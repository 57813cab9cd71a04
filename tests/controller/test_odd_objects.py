"""What others can write to a real API server, and what admission can do to our own pods."""

import json
import math
import sys

import pytest

from gpupoold.api import names
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.proxy import Proxy, refuse
from tests.support.webhooks import webhook

BRAKE = {"annotations": {names.PAUSED: "true"}}


async def nest(cluster, pod, depth):
    fields = '{"f:a":' * depth + "{}" + "}" * depth
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    patch = json.dumps({"metadata": {"managedFields": [entry | {"fieldsV1": "?"}]}})
    patch = patch.replace('"?"', fields)
    done = await cluster.kubectl("patch", "pod", pod, "-n", "default", "--type=merge", "-p", patch)
    assert done.returncode == 0, done.stderr


async def test_odd_pods_are_named_and_stop_neither_reclaim_nor_the_brake_nor_a_standby(cluster):
    lending = pool()
    await cluster.create(node("a", 4), node("b", 1), lending, workload("chat", 5))
    leader = await cluster.operator(elect=True)
    await cluster.lent(5)
    made_up = {f"example.com/r{n}": "1" for n in range(70)}
    hidden = tenant("hidden", 0, nodeName="b", schedulerName="nobody")
    hidden["spec"]["containers"][0]["resources"] = {"limits": made_up}
    await cluster.create(
        tenant(
            "fusion",
            0,
            schedulerName="tensor-fusion-scheduler",
            annotations={"tensor-fusion.ai/vram-request": "1e70"},
        ),
        tenant("vast", 1, preempts=False, requests={"cpu": "1e400", "memory": "1e70"}),
        tenant(
            "wordy", 9, tolerations=[{"key": f"k{n}", "operator": "Exists"} for n in range(300)]
        ),
        hidden,
    )

    async def set_aside():
        return [each["name"] for each in (await cluster.status(lending))["setAside"]]

    await eventually(set_aside, ["pod default/fusion", "pod default/hidden", "pod default/wordy"])
    await cluster.lent(4, node="a")
    await cluster.lent(0, node="b")
    assert await leader.metric("gpupoold_set_aside_objects") == 3
    await cluster.patch(tenant("fusion"), metadata={"labels": {"changed": "yes"}})
    job = tenant("job", 1, preempts=False, nodeSelector={"kubernetes.io/hostname": "a"})
    await cluster.running(await cluster.create(job))
    assert len(cluster.drains()) == 2
    assert leader.output.count("default/fusion") == 1

    explained = await cluster.cli("explain", "tenant", "default/fusion", "-o", "json")
    facts = json.loads(explained.stdout)
    assert facts["summary"].endswith("tensor-fusion.ai/vram-request is over 1Pi")
    assert "pod default/hidden is set aside: it cannot be read, so nothing" in facts["warnings"][1]

    standby = await cluster.operator(elect=True)
    await leader.stop()
    await cluster.patch(lending, metadata=BRAKE)
    await cluster.lent(0)
    assert await standby.get("/healthz") == (200, "ok\n")


async def test_a_pod_nested_more_deeply_than_python_follows_hides_no_other(cluster):
    await cluster.create(node("a", 2), pool(), workload("chat", 2))
    await cluster.create(tenant("a-listed", 0), tenant("a-watched", 0))
    try:
        await nest(cluster, "a-listed", 1500)
        await cluster.operator()
        await cluster.lent(2)
        await nest(cluster, "a-watched", 1500)
        await cluster.running(await cluster.create(tenant("job", 1, preempts=False)))
    finally:
        await nest(cluster, "a-listed", 1)
        await nest(cluster, "a-watched", 1)


async def test_a_tenant_that_its_scheduler_ignores_costs_nothing_until_it_speaks(cluster):
    job = await cluster.create(tenant("job", 2, schedulerName="down"))
    await cluster.create(node("a", 2), pool(), workload("chat", 2))
    hasty = {"patience": "0.2s", "bindTimeout": "0.5s", "retryAfter": "0.1s"}
    await cluster.operator(overlay={"operator": {"reclaim": hasty}})
    await cluster.lent(2)
    explained = await cluster.cli("explain", "tenant", "job")
    assert "its scheduler says nothing of it" in explained.stdout
    assert cluster.drains() == []
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    path = "/api/v1/namespaces/default/pods/job/status"
    await cluster.client.patch(path, {"status": {"conditions": [refusal]}})
    await eventually(lambda: len(cluster.drains()) >= 2)
    await cluster.delete(job)


@pytest.mark.parametrize(
    ("field", "value", "part"),
    [
        ("annotations", {"team": "x"}, "annotations"),
        ("labels", {"team": "x"}, "labels"),
        ("ownerReferences", [], "owner"),
    ],
)
async def test_borrowers_that_a_webhook_rewrites_are_removed_and_retried_slowly(
    cluster, field, value, part
):
    chat = workload("chat", 2)
    async with webhook(cluster, [{"op": "add", "path": f"/metadata/{field}", "value": value}]):
        await cluster.create(node("a", 2), pool(), chat)
        await cluster.operator()

        async def unplaced():
            return f"changed the pod's {part}" in (await cluster.status(chat))["unplaced"]

        await eventually(unplaced)
        job = await cluster.create(tenant("job", 2, preempts=False))
        await cluster.running(job)
        assert await cluster.items("v1", "Pod", NAMESPACE) == []
        sent = cluster.operator_writes(verb="create", resource="pods")
        assert sum(not each.name.endswith("-dry-run") for each in sent) <= 4


async def test_the_operator_waits_for_a_missing_crd_and_reclaims_meanwhile(cluster):
    await cluster.create(node("a", 2), pool(), workload("chat", 2))
    first = await cluster.operator()
    await cluster.lent(2)
    await first.stop()
    async with Proxy(cluster.plane) as proxy:
        proxy.inject(refuse(404), lambda call: "inferenceprofiles" in call.path, math.inf)
        operator = await cluster.operator(kubeconfig=proxy.kubeconfig(), wait=False)
        job = await cluster.create(tenant("job", 1, preempts=False))
        await cluster.running(job)
        advice = "the CRD inferenceprofiles.gpupoold.dev is not installed; run `gpupoold manifests"
        status, text = await operator.get("/readyz")
        assert (status, advice in text, operator.output.count(advice)) == (503, True, 1)
        await cluster.delete(job)
        proxy.heal()
        await operator.ready()
        await cluster.lent(2)


BROKEN_PLAN = """
from gpupoold.cli.main import main
from gpupoold.controller import operator
from gpupoold.policy.lending.desired import Desired
operator._LONGEST_FAILURE = 1
Desired.refresh = lambda *_: 1 / 0
main()
"""


async def test_a_round_that_keeps_failing_fails_healthz_and_the_brake_still_drains(cluster):
    lending = pool()
    await cluster.create(node("a", 2), lending, workload("chat", 2))
    first = await cluster.operator()
    await cluster.lent(2)
    await first.stop()
    operator = cluster.daemon("run", "--kubeconfig", cluster.plane.kubeconfig, "--no-leader-elect")
    cluster.daemons.remove(operator)  # a traceback would fail the test
    operator.command[: operator.command.index("run")] = sys.executable, "-c", BROKEN_PLAN
    try:
        await operator.start()
        failing = 503, "every round of lending fails; see the log\n"
        await eventually(lambda: operator.get("/healthz"), failing)
        await cluster.patch(lending, metadata=BRAKE)
        await cluster.lent(0)
        assert await operator.metric("gpupoold_queue_retries_total", queue="lending") > 1
        assert len(operator.lines("work failed")) == 1
    finally:
        await operator.stop()
