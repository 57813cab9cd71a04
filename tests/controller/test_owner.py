"""An owner's no, typed into kubectl, against the real operator."""

import json
from datetime import UTC, datetime, timedelta

from gpupoold.api.names import LEND_LABEL, PAUSED
from tests.support import NAMESPACE, eventually, node, pool, workload

METRIC = "gpupoold_pool_paused_seconds"


async def test_a_pool_that_loses_nodes_says_so_in_its_rows_and_in_one_event(cluster, operator):
    everything = pool("all")
    nodes = node("a", 1), node("b", 1), node("v", 1, labels={"team": "vision"})
    await cluster.create(*nodes, everything, workload(replicas=3))
    await cluster.lent(3)
    team = [{"key": "team", "operator": "In", "values": ["vision"]}]
    vision = pool("vision", nodeExpressions=team, workloads={"inference": False})

    async def told():
        events = await cluster.events("Overlap")
        return sorted((each["involvedObject"]["name"], each["type"]) for each in events)

    await cluster.create(vision)
    await eventually(told, [("vision", "Warning")])
    await cluster.patch(vision, spec={"precedence": 1})
    await cluster.lent(0, node="v")
    await eventually(told, both := [("all", "Normal"), ("vision", "Warning")])

    async def owned():
        return [(await cluster.condition(p, "NodesOwned"))["status"] for p in (everything, vision)]

    await eventually(owned, ["False", "True"])
    for rows in (await cluster.kubectl("get", "gpupools"), await cluster.cli("status")):
        header, loser, winner = rows.stdout.splitlines()[:3]
        assert header.endswith("OVERLAP")
        assert loser.endswith("1 of the selected nodes belong to pool vision, of higher precedence")
        assert "belong" not in winner

    await operator.stop()
    await cluster.operator()
    await cluster.kubectl("annotate", "node", "a", f"{LEND_LABEL}=no")
    await cluster.lent(1)

    async def note():
        return (await cluster.status(everything))["nodes"][0]["message"]

    await eventually(note, f"annotated {LEND_LABEL}=no")
    assert await told() == both


async def test_a_pause_keeps_its_age_through_a_restart_and_ends_by_itself(cluster, operator):
    await cluster.create(node("a", 1), lending := pool(), workload())
    await cluster.lent(1)

    async def brake(value):
        await cluster.kubectl("annotate", "gpupools", "--all", "--overwrite", f"{PAUSED}={value}")

    async def reason():
        return (await cluster.condition(lending, "Paused")).get("reason")

    await brake("until monday")
    await eventually(reason, "EndUnreadable")
    await cluster.lent(0)
    await operator.stop()
    conditions = (await cluster.status(lending))["conditions"]
    began = f"{datetime.now(UTC) - timedelta(days=4):%Y-%m-%dT%H:%M:%SZ}"
    aged = {"status": {"conditions": [c | {"lastTransitionTime": began} for c in conditions]}}
    patch = "--subresource=status", "--type=merge", "-p", json.dumps(aged)
    await cluster.kubectl("patch", "-n", NAMESPACE, "gpupool/pool", *patch)

    second = await cluster.operator()
    await brake("until 2999-01-01T01:00+01:00")
    await eventually(reason, "Paused")
    assert "is set until 2999-01-01T00:00:00Z" in (await cluster.cli("status")).stdout
    assert await second.metric(METRIC, pool="pool") >= 4 * 86400

    await brake(f"until {datetime.now(UTC) + timedelta(seconds=2)}")
    await cluster.lent(1)
    await eventually(reason, "Ended")
    await eventually(lambda: second.metric(METRIC, pool="pool"), 0)
