"""Tenants that may not preempt, beside a free node that they cannot use."""

from functools import partial

from gpupoold.api.names import HOSTNAME
from tests.support import eventually, namespace, node, pool, tenant, workload
from tests.support import storage as s
from tests.support.chart import OPERATOR
from tests.support.random_cluster import REQUIRED
from tests.support.schedulers import drained
from tests.support.storage import ZONE

# Other room is tried after the lesser of 15 s and `bindTimeout`.
HASTY = {"operator": {"reclaim": {"bindTimeout": "2s"}}}
never = partial(tenant, preempts=False)


async def lent_and_free(cluster, overlay=None):
    """Node `lent` has four borrowers, and `free` has none. Each is a zone."""
    await cluster.create(node("lent", 4, labels={ZONE: "lent"}), pool(), workload("chat", 4))
    operator = await cluster.operator(overlay=overlay)
    await cluster.lent(4)
    await cluster.patch(pool(), spec={"nodeSelector": {ZONE: "lent"}})
    await cluster.create(node("free", 8, labels={ZONE: "free"}))
    return operator


async def test_it_gets_room_where_its_volume_its_spread_or_its_anti_affinity_allows(cluster):
    operator = await lent_and_free(cluster)
    of = partial(dict, labels={"app": "x"})
    gold = namespace("gold")
    gold["metadata"]["labels"] = {"tier": "gold"}
    if not await cluster.get(gold):
        await cluster.create(gold)
    shunned = tenant("shunned", 0, namespace="gold", nodeName="free", labels={"app": "y"})
    harmless = tenant("harmless", 0, nodeName="lent", labels={"app": "y"})
    first = tenant("first", 0, nodeName="free", **of())
    await cluster.create(shunned, harmless, first, *s.bound_pair("data", (ZONE, "lent")))
    rule = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    term = {"topologyKey": HOSTNAME, "namespaceSelector": {"matchLabels": {"tier": "gold"}}}
    term["labelSelector"] = {"matchLabels": {"app": "y"}}
    rule["labelSelector"] = {"matchLabels": {"app": "x"}}

    for pod in (
        never("volume", **s.mounting("data")),
        never("spread", topologySpreadConstraints=[rule], **of()),
        never("apart", affinity={"podAntiAffinity": {REQUIRED: [term]}}),
    ):
        assert await cluster.running(await cluster.create(pod)) == "lent"

    await eventually(lambda: drained(cluster), {"lent": 3})
    # Not by trying other room after the free node was left unused.
    assert not [line for line in operator.lines("drain") if "unused" in str(line)]


async def test_without_the_right_to_read_volumes_it_gets_other_room_tried(cluster):
    roles = await cluster.items("rbac.authorization.k8s.io/v1", "ClusterRole")
    [role] = [each for each in roles if each["metadata"]["name"].startswith(OPERATOR)]
    rules = [rule for rule in role["rules"] if "persistentvolumes" not in rule["resources"]]
    await cluster.patch(role, rules=rules)
    operator = await lent_and_free(cluster, HASTY)

    await cluster.create(*s.bound_pair("data", (ZONE, "lent")))
    assert await cluster.running(await cluster.create(never("job", **s.mounting("data")))) == "lent"

    await eventually(lambda: drained(cluster), {"lent": 1})
    assert "unused" in str(operator.lines("drain"))
    visible = await cluster.condition(pool(), "TenantsVisible")
    assert "persistentvolumeclaims" in visible["message"]


async def test_a_pod_that_the_kubelet_refuses_has_room_at_its_next_try(cluster):
    await cluster.create(
        node("a", 4, allocatable={"cpu": "10"}), pool(), workload("chat", 4, cpu="2")
    )
    await cluster.operator()
    await cluster.lent(4)
    pinned = partial(tenant, gpus=0, nodeName="a", requests={"cpu": "5"})

    first = await cluster.create(pinned("first"))

    async def reason():
        return (await cluster.status(first))["reason"]

    await eventually(reason, "OutOfcpu")
    await cluster.lent(2)

    async def explained():
        return "next try" in (await cluster.cli("explain", "tenant", "default/first")).stdout

    await eventually(explained)
    await cluster.running(await cluster.create(pinned("second")))
    assert drained(cluster) == {"a": 2}
