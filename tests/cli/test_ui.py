"""What `gpupoold ui` tells a browser about a real cluster. tests/system has the browser."""

import asyncio
import math

import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.proxy import Proxy, hang_up, refuse
from tests.support.ui import Ui


def gpus(cluster):
    return {state: count for state, count in cluster["nodes"]["rows"][0]["gpus"].items() if count}


async def test_explaining_a_tenant_changes_nothing_and_its_real_drain_is_then_shown(cluster):
    await cluster.create(node("a", 4), pool(), workload("chat", 4))
    operator, ui = await asyncio.gather(cluster.operator(), Ui.start_on(cluster))
    await ui.shows(lambda shown: [each["ready"] for each in shown["workloads"]], [4])
    await operator.stop()
    await cluster.unschedulable(await cluster.create(tenant("job", 2, preempts=False)))
    await ui.shows(lambda shown: [t["name"] for t in shown["tenants"]["rows"]], ["default/job"])

    first, again = [await ui.ask("explain", kind="tenant", name="default/job") for _ in range(2)]

    assert [len(each["inItsWay"]) for each in (first, again)] == [2, 2]
    of_node = await ui.ask("explain", kind="node", name="a")
    assert [each["state"] for each in of_node["borrowers"]] == ["Ready"] * 4
    await cluster.create(node("b", 1, labels={"gpupoold.dev/lend": "false"}))
    await ui.shows(lambda shown: shown["nodes"]["total"], 2)
    assert gpus((await ui.ask())["cluster"]) == {"lent": 4}

    await cluster.operator()

    def drained(shown):
        rows = shown["drains"]["rows"]
        about = {(row["reason"], row["pool"], row["node"], row["tenant"]) for row in rows}
        return about, sorted(name for row in rows for name in row["borrowers"])

    await eventually(lambda: len(cluster.drains()), 2)
    victims = sorted(each.name for each in cluster.drains())
    await ui.shows(drained, ({("TenantReclaim", "pool", "a", "default/job")}, victims))
    await ui.shows(gpus, {"tenant": 2, "lent": 2})
    assert "not found" in (await ui.ask("explain", kind="node", name="c"))["error"]
    assert await ui.stop() == 0
    assert ui.output == f"Open {ui.url} in a browser. Ctrl-C ends it.\n"


async def test_a_preemption_leads_to_the_tenant_that_waited_for_it(cluster):
    await cluster.create(node("a", 1), pool(preemption={"forceDelete": False}))
    await cluster.create(workload(behaviour="never-exits"))
    patient = {"operator": {"reclaim": {"patience": "2m"}}}
    operator, ui = await asyncio.gather(cluster.operator(overlay=patient), Ui.start_on(cluster))
    await cluster.lent(1)
    await cluster.create(tenant("job"))

    def causes(shown):
        return [(row["cause"], row["tenant"]) for row in shown["drains"]["rows"]]

    await ui.shows(causes, [("preempted by the scheduler", None)])
    await eventually(lambda: operator.metric("gpupoold_tenant_waiting_seconds"))
    await cluster.delete(*await cluster.borrowers(), 0)
    cause = "preempted by the scheduler; pod default/job waited for it"
    await ui.shows(causes, [(cause, "default/job")])


async def test_it_says_why_it_cannot_read_and_keeps_trying(cluster):
    await cluster.create(node("a", 4), pool())
    async with Proxy(cluster.plane) as proxy:

        def forbid(*resources):
            proxy.heal()
            proxy.inject(refuse(403), lambda call: call.path.endswith(resources), math.inf)

        async def says(problem):
            async def state():
                return problem in (state := await ui.ask())["problem"] and state

            return await eventually(state)

        proxy.inject(hang_up, times=math.inf)
        ui = await Ui.start_on(cluster, proxy.kubeconfig())
        assert "cluster" not in await says(f"cannot reach the cluster at {proxy.url}")

        forbid("/pods", "/nodes", "/events", "/persistentvolumes")
        await says("not allowed to list pods, nodes; grant list and watch")

        forbid("/events", "/persistentvolumes")
        problem = f"not allowed to list events in {NAMESPACE}; grant list and watch"
        await ui.shows(lambda shown: shown["drains"]["problem"], problem)
        await ui.shows(lambda shown: "to list persistentvolumes" in shown["warnings"][-1])

        proxy.inject(hang_up, times=math.inf)
        proxy.cut()
        state = await says("cannot reach")
        assert (state["live"], gpus(state["cluster"])) == (False, {"free": 4})

        await cluster.create(tenant("job", 1, nodeName="a"))
        proxy.heal()
        await ui.shows(gpus, {"tenant": 1, "free": 3})
        assert {call.method for call in proxy.calls} == {"GET"}


@pytest.mark.parametrize("address", [":8090", "0.0.0.0:8090", "[::]:8090", "site.example:8090"])
def test_it_listens_only_on_loopback(address, tmp_path):
    (empty := tmp_path / "kubeconfig").touch()

    result = CliRunner().invoke(main, ["ui", "--listen", address, "--kubeconfig", empty])

    assert result.exit_code == 1
    assert result.stderr.startswith(f"error: --listen {address} would show the cluster to anyone")
