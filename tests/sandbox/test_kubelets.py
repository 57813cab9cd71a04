"""The simulated kubelets, against the real API server and scheduler."""

import time

import aiohttp

from gpupoold.api.names import MODEL
from gpupoold.borrower import scripts
from gpupoold.engines.vllm import VLLM
from gpupoold.sandbox.kubelets import default_engine
from tests.support import eventually, node, pool, tenant, workload
from tests.support.engines import custom


def with_container(pod, **fields):
    pod["spec"]["containers"][0] |= fields
    return pod


def server(name):
    """A pod with an engine and a borrower's own preStop hook."""
    hook = scripts.command("await_idle", "8000", "598", *VLLM.load_gauges)
    return with_container(
        tenant(name, annotations={MODEL: "m"}, terminationGracePeriodSeconds=600),
        ports=[{"name": "http", "containerPort": 8000}],
        env=[{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        lifecycle={"preStop": {"exec": {"command": hook}}},
    )


async def test_a_pod_runs_and_frees_its_gpus_when_deleted_or_finished(cluster):
    first, second, third = (tenant(name, 8) for name in ("first", "second", "third"))
    assert await cluster.running(await cluster.create(node("a"), first)) == "a"
    assert (await cluster.condition(first, "PodScheduled"))["status"] == "True"
    await cluster.unschedulable(await cluster.create(second))
    await cluster.delete(first)
    await cluster.running(second)
    await cluster.gone(first)

    cluster.kubelets["second"].exit(0)
    await cluster.running(await cluster.create(third))
    assert (await cluster.status(second))["phase"] == "Succeeded"


async def test_a_pod_that_names_a_full_node_is_rejected_until_the_holder_has_gone(cluster):
    holder = tenant("holder", 3, nodeName="a", requests={"cpu": "100"}, behaviour="never-exits")
    await cluster.running(await cluster.create(node("a", 4), holder))
    await cluster.delete(holder)

    async def outcome(name, gpus):
        pod = await cluster.create(tenant(name, gpus, nodeName="a", requests={"cpu": "30"}))

        async def decided():
            status = await cluster.status(pod)
            return status["phase"] != "Pending" and status

        status = await eventually(decided)
        return status["phase"], status.get("reason"), status.get("message")

    assert await outcome("short-of-both", 2) == (
        "Failed",
        "UnexpectedAdmissionError",
        "Pod was rejected: Allocate failed due to requested number of devices unavailable for "
        "nvidia.com/gpu. Requested: 2, Available: 1, which is unexpected",
    )
    assert await outcome("short-of-cpu", 1) == (
        "Failed",
        "OutOfcpu",
        "Pod was rejected: Node didn't have enough resource: cpu, requested: 30000, "
        "used: 100000, capacity: 128000",
    )
    await cluster.delete(holder, grace=0)
    assert await outcome("next-try", 4) == ("Running", None, None)


async def test_the_scheduler_preempts_and_its_mark_survives_the_kubelets_reports(cluster):
    low = tenant("low", 8, priorityClassName="gpupoold-low", behaviour="never-exits")
    await cluster.running(await cluster.create(node("a"), low))
    job = await cluster.create(tenant("job"))
    await eventually(lambda: cluster.condition(low, "DisruptionTarget"))
    await cluster.kubelets["low"].set_ready(False)
    assert (await cluster.condition(low))["status"] == "False"
    assert (await cluster.condition(low, "DisruptionTarget"))["reason"] == "PreemptionByScheduler"
    cluster.kubelets["low"].exit()
    await cluster.running(job)


async def test_the_first_grace_period_is_final_even_after_a_force_delete(cluster):
    job = await cluster.create(node("a"), tenant("job", behaviour="ignores-sigterm"))
    await cluster.running(job)
    process, began = cluster.kubelets["job"], time.monotonic()
    for grace in (3, 1, 0):
        await cluster.delete(job, grace)
    assert await cluster.get(job) is None
    await eventually(lambda: not process.alive)
    assert time.monotonic() - began >= 3  # a lower bound, which no load can break


async def test_an_active_deadline_fails_the_pod_and_does_not_delete_it(cluster):
    job = await cluster.create(node("a"), tenant("job", activeDeadlineSeconds=3600))
    await cluster.running(job)
    await cluster.patch(job, spec={"activeDeadlineSeconds": 1})
    await eventually(lambda: not cluster.kubelets["job"].alive)

    async def outcome():
        pod = await cluster.get(job)
        return (
            pod["status"]["phase"],
            pod["status"]["reason"],
            "deletionTimestamp" in pod["metadata"],
        )

    await eventually(outcome, ("Failed", "DeadlineExceeded", False))


async def test_a_pod_can_crash_in_a_loop_or_never_get_ready(cluster):
    crasher = tenant("crasher", behaviour="crashes", restartPolicy="Always")
    slow = await cluster.create(node("a"), crasher, tenant("slow", behaviour="never-ready"))

    async def restarted():
        [container] = (await cluster.status(crasher))["containerStatuses"]
        return container["restartCount"] >= 2 and container

    container = await eventually(restarted)
    assert container["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    assert "out of memory" in container["lastState"]["terminated"]["message"]
    await cluster.running(slow)
    assert (await cluster.condition(slow))["status"] == "False"


async def test_each_engine_has_its_own_address_and_the_real_hook_holds_back_sigterm(cluster):
    cluster.kubelets.engines = default_engine
    busy, idle = server("busy"), server("idle")
    await cluster.create(node("a"), busy, idle)
    await cluster.running(busy)
    await cluster.running(idle)
    ip = (await cluster.status(busy))["podIP"]
    assert ip != (await cluster.status(idle))["podIP"]

    request = {"model": "m", "prompt": "hi", "stream": True, "ignore_eos": True, "max_tokens": 9999}
    async with aiohttp.ClientSession() as session:
        async with session.post(f"http://{ip}:8000/v1/completions", json=request) as stream:
            await stream.content.readline()
            await cluster.delete(busy)
            await cluster.delete(idle)
            await cluster.gone(idle)
            # SIGTERM would have cut the stream, and closed the port.
            async with session.get(f"http://{ip}:8000/health") as health:
                assert health.status == 200
        await cluster.gone(busy)


async def test_the_hook_of_a_pod_without_an_engine_is_not_run_on_this_machine(cluster, tmp_path):
    cluster.kubelets.engines = default_engine
    hook = {"preStop": {"exec": {"command": ["touch", str(tmp_path / "ran")]}}}
    job = await cluster.create(node("a"), with_container(tenant("job"), lifecycle=hook))
    await cluster.running(job)
    await cluster.delete(job)
    await cluster.gone(job)
    assert not (tmp_path / "ran").exists()


async def test_a_custom_engine_is_simulated_on_its_own_port_and_paths(cluster, operator):
    cluster.kubelets.engines = default_engine
    engine = custom(port=9000, healthPath="/up", loadMetrics=["busy"])
    await cluster.create(node("a"), pool(), workload(servedNames=["one"], **engine))
    (pod,) = await cluster.lent(1)
    async with aiohttp.ClientSession(f"http://{pod['status']['podIP']}:9000") as http:
        assert (await http.get("/up")).status == 200
        assert "\nbusy{" in await (await http.get("/metrics")).text()
        assert (await http.post("/v1/completions", json={"model": "one", "prompt": "Hi"})).ok
