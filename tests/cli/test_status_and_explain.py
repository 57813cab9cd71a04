"""The commands for people, against a real control plane and the real operator."""

import asyncio
import json
import signal
import sys
from subprocess import PIPE

import pytest
from click.testing import CliRunner

from gpupoold.cli.explain_tenant import explain_tenant, tenants
from gpupoold.cli.layout import describe
from gpupoold.cli.main import main
from gpupoold.policy.reclaim.settings import ReclaimSettings
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.chart import GATEWAY
from tests.support.feed import read
from tests.support.scheduler_objects import volcano_group, volcano_pod
from tests.support.world import World

H100 = {"nvidia.com/gpu.product": "H100"}


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


async def explain(cluster, *subject):
    result = await cluster.cli("explain", *subject, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


async def test_an_owner_sees_who_holds_each_gpu_and_why_the_rest_are_not_lent(cluster):
    good = pool("good", nodeSelector=H100, capacity={"maxGPUs": 4}, preemption={"cooldown": "1h"})
    wrong = pool("wrong", nodeSelector={"rack": "2"}, schedule={"timezone": "Mars/Base"})
    big = workload("big", allocations=[{"gpus": 1, "minVRAM": "100Gi"}], qos="low")
    lost = workload("lost", profile="missing")
    await cluster.create(
        node("a", 4),
        node("b", 4),
        node("c", 2, labels={"gpupoold.dev/lend": "false"}),
        node("d", 2, product="NVIDIA-L4", labels={"rack": "2"}),
        tenant("train", 2, nodeName="b"),
        brief := tenant("brief", 1, nodeName="b"),
        *(good, wrong, big, lost, workload("chat", 3)),
    )
    await cluster.operator()
    await cluster.lent(3)
    await cluster.delete(brief, 0)

    async def settled():
        assert (await cluster.status(good))["cooling"] == 1
        assert (await cluster.condition(lost))["reason"] == "Invalid"
        assert "81559Mi" in (await cluster.status(big))["unplaced"]
        return (await cluster.status(wrong))["phase"] == "Invalid"

    await eventually(settled)
    status, of_pool, of_node, of_big, of_lost = await asyncio.gather(
        cluster.cli("status"),
        cluster.cli("explain", "gpupool.gpu.getlilac.com/good"),
        explain(cluster, "node", "d"),
        explain(cluster, "big"),
        explain(cluster, "workloads", "lost"),
    )

    assert (status.returncode, status.stderr) == (0, "")
    header, first, second, _, *nodes = rows(status.stdout)
    assert header == "NAME PHASE GPUS IDLE LENT LIMIT WORKLOADS MESSAGE"
    assert first.startswith("good Active 10 8 3 4 3 ")
    assert second.startswith("wrong Invalid 2 2 0 2 0 spec.schedule.timezone: unknown time zone")
    assert [row.split()[:4] for row in nodes[:5]] == [
        ["NODE", "POOL", "GPUS", "WORKLOADS"],
        ["a", "good", "LL..", "chat"],
        ["b", "good", "TTLc", "chat"],
        ["c", "good", "xx", "-"],
        ["d", "wrong", "..", "-"],
    ]
    assert "gpupoold.dev/lend" in nodes[3]
    assert {"Phase: Active", "Lent: 3", "Nodes not lent from:"} <= set(rows(of_pool.stdout))
    assert "unknown time zone" in of_node["summary"]
    assert of_node["pools"][0]["verdict"] == (
        "spec.nodeSelector asks for nvidia.com/gpu.product=H100, "
        "and it has nvidia.com/gpu.product=NVIDIA-L4"
    )
    assert "81559Mi" in of_big["summary"]
    assert [(each["like"], each["nodes"], each["free"]) for each in of_big["hardware"]] == [
        ("a", 2, 2),
        ("c", 1, 0),
        ("d", 1, 2),
    ]
    assert of_lost["summary"] == "spec.profile: there is no InferenceProfile 'missing'"


async def test_the_limit_leaves_out_a_node_that_the_operator_rests(cluster):
    await cluster.create(node("a", 4), node("b", 4), pool(capacity={"reserveGPUs": 1}))
    note = {"name": "b", "reason": "Resting", "message": "force-deleted", "gpus": 4}
    status = json.dumps({"status": {"nodes": [note]}})
    patch = ("--subresource=status", "--type=merge", "-p", status)
    await cluster.kubectl("patch", "-n", NAMESPACE, "gpupool/pool", *patch)

    shown = json.loads((await cluster.cli("status", "-ojson")).stdout)

    assert (shown["pools"][0]["limit"], shown["nodes"][1]["gpus"]["skipped"]) == (3, 4)


async def test_explain_names_the_borrowers_that_the_operator_then_drains(cluster):
    await cluster.create(node("a", 4), pool(), workload("chat", 4))
    operator = await cluster.operator(elect=True)
    await cluster.lent(4)
    await eventually(lambda: cluster.condition(pool()))  # or that would be the first warning
    await operator.stop()
    job, huge = tenant("job", 2, preempts=False), tenant("huge", 16)
    await cluster.create(job, huge, tenant("gated", schedulingGates=[{"name": "example.com/q"}]))
    await cluster.unschedulable(job)

    of_job, of_huge, of_gated = await asyncio.gather(
        explain(cluster, "tenant", "default/job"),
        explain(cluster, "pod/huge"),
        explain(cluster, "gated"),
    )

    assert (of_job["roomOn"], len(of_job["inItsWay"])) == (["a"], 2)
    assert of_job["schedulerSays"] == "Unschedulable"
    assert "no operator holds the Lease" in of_job["warnings"][0]
    assert of_huge["summary"].startswith("it would not fit with every borrower gone")
    assert of_huge["nodesRuledOut"] == [{"nodes": 1, "because": "too little nvidia.com/gpu"}]
    assert of_gated["summary"].startswith("it has a scheduling gate")
    await cluster.operator()
    await cluster.running(job)
    await eventually(lambda: sorted(drain.name for drain in cluster.drains()), of_job["inItsWay"])


async def test_a_watch_prints_each_change_and_ends_cleanly_on_an_interrupt(cluster):
    await cluster.create(node("a", 2), pool())
    command = ["-m", "gpupoold", "status", "-w", "-ojson", "--kubeconfig", cluster.plane.kubeconfig]
    watch = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE, stderr=PIPE)
    try:
        before = json.loads(await watch.stdout.readline())
        await cluster.create(tenant("job", 1, nodeName="a"))
        after = json.loads(await watch.stdout.readline())
    finally:
        watch.send_signal(signal.SIGINT)
        _, errors = await watch.communicate()

    assert [frame["nodes"][0]["gpus"]["tenant"] for frame in (before, after)] == [0, 1]
    assert before["pools"][0]["phase"] == "Unknown"
    assert before["warnings"] == ["the operator has not reported on the present spec of pool pool"]
    assert (watch.returncode, errors) == (0, b"")


async def test_a_failure_is_one_line_that_says_what_to_do(cluster):
    await cluster.create(node("twin"), pool("twin"))
    failures = {
        "node 'twins' not found (did you mean twin?)": "explain node twins",
        "'twin' is ambiguous: say node twin or pool twin": "explain twin",
        "pool 'twin' not found in namespace default": "status twin -n default",
        "not allowed to list pods": f"status --kubeconfig {await cluster.kubeconfig_of(GATEWAY)}",
    }

    results = await asyncio.gather(*(cluster.cli(*line.split()) for line in failures.values()))

    for cause, result in zip(failures, results, strict=True):
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert result.stderr.startswith(f"error: {cause}")


def test_a_member_of_a_gang_is_explained_as_its_whole_job():
    core = World().core
    pods = [read(volcano_pod("job", index, 8)) for index in range(2)]
    for record in (read(volcano_group("job", 2, 16)), *pods):
        core.observe(None, record, 0)

    found = {name.partition("/")[2]: each for name, each in tenants(core, pods).items()}

    of_job, of_member = (
        explain_tenant(core, name, found[name], ReclaimSettings())
        for name in ("job", "job-worker-1")
    )
    assert of_member["waitsAs"] == of_job["waitsAs"]
    assert [each["pods"] for each in of_member["needs"]] == [2]


@pytest.mark.parametrize("line", ["explain", "explain rack r1", "explain a b c", "status -o xml"])
def test_a_wrong_command_line_is_a_usage_error(line):
    assert CliRunner().invoke(main, line.split()).exit_code == 2


def test_text_from_the_cluster_cannot_drive_the_terminal():
    assert list(describe({"lastError": "out\x1b[2J\nof memory"})) == [
        "Last error:  out [2J of memory"
    ]


@pytest.mark.parametrize("year", ["0000", "0001"])
async def test_a_lease_with_no_usable_time_does_not_stop_status(cluster, year):
    spec = {"renewTime": f"{year}-01-01T00:00:00.000000Z", "leaseDurationSeconds": 15}
    meta = {"name": "gpupoold", "namespace": NAMESPACE}
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": meta,
        "spec": spec,
    }
    await cluster.create(pool(), lease)
    assert len(json.loads((await cluster.cli("status", "-ojson")).stdout)["pools"]) == 1
