"""`gpupoold run` with the chart's rights, where the real scheduler allocates devices."""

import json
from collections import Counter

import pytest

from benchmarks import claims
from gpupoold.api import names
from gpupoold.sandbox import devices
from gpupoold.sandbox.devices import CLASS, claim, request, template, with_claims
from tests.conftest import run_alone
from tests.support import NAMESPACE, dra, eventually, lifecycle, node, pool, proxy, tenant, workload
from tests.support.chart import OPERATOR
from tests.support.dra import cards_by_pod, claimant

POOL = pool(deviceClassName=CLASS)


@pytest.fixture(scope="module")
def plane(binaries):
    plane = run_alone(lifecycle.new_plane(binaries, dra=True))
    yield plane
    plane.close()


async def lend(cluster, *more, gpus=4, lent=4, **options):
    await cluster.create(*devices.installation(), *with_claims(node("a", gpus)), *more)
    await cluster.create(POOL, workload("chat", 9))
    operator = await cluster.operator(**options)
    await cluster.lent(lent)
    return operator


async def our_claims(cluster):
    found = await cluster.items(names.DRA_API, "ResourceClaim", NAMESPACE)
    return {each["metadata"]["name"] for each in found}


async def explain(cluster, *words):
    return json.loads((await cluster.cli("explain", *words, "-o", "json")).stdout)


async def test_devices_are_lent_reclaimed_explained_and_left_with_no_claim(cluster):
    await lend(cluster)
    borrowers = await cluster.borrowers()
    assert await our_claims(cluster) == {each["metadata"]["name"] for each in borrowers}
    assert borrowers[0]["metadata"]["annotations"]["gpupoold.dev/card"] == "NVIDIA-H100-80GB-HBM3"

    job = await cluster.create(*with_claims(tenant("job", 3)))
    await cluster.running(job)
    assert len(cluster.drains()) == 3

    async def counts():
        return [(await cluster.status(POOL))[field] for field in ("gpus", "idle", "lent")]

    await eventually(counts, [4, 1, 1])
    assert (await explain(cluster, "node", "a"))["tenants"] == [{"name": "default/job", "gpus": 3}]
    await cluster.create(*with_claims(tenant("large", 2)))
    (ruled_out,) = (await explain(cluster, "tenant", "large"))["nodesRuledOut"]
    assert "too few devices match" in ruled_out["because"]

    await cluster.delete(POOL)
    await eventually(lambda: our_claims(cluster), set())


async def test_victims_agree_with_the_scheduler_on_random_claims(cluster):
    outcomes = Counter((await claims.compare(cluster, range(12))).values())
    assert outcomes.keys() == {claims.AGREED, claims.NOWHERE}


async def test_pods_that_share_a_claim_and_one_whose_claim_cannot_be_judged(cluster):
    shared, odd = claim("shared", request(1)), template("odd", request(1, "!isURL(device.driver)"))
    await lend(cluster, shared, odd)
    await cluster.create(*(pods := [claimant(name, shared) for name in "xy"]))
    for each in pods:
        await cluster.running(each)
    assert len(cluster.drains()) == 1

    await cluster.running(await cluster.create(claimant("odd", odd)))
    assert len(cluster.drains()) == 4

    async def said():
        events = await cluster.events("TenantReclaim")
        return any("a part of CEL that gpupoold lacks" in each["message"] for each in events)

    await eventually(said)
    await cluster.lent(2)


async def test_a_partition_a_taint_and_an_extended_resource(cluster):
    classes = (
        devices.device_class(extendedResourceName=names.NVIDIA_GPU),
        devices.device_class("mig", "mig"),
    )
    half = template("half", request(deviceClassName="mig"))
    await cluster.create(*classes, half, node("a", 0), dra.partitioned("a", 4))
    await cluster.create(POOL, workload("chat", 9))
    await cluster.operator()
    await cluster.lent(4)

    for name in ("first", "second"):  # which takes the other half of the card
        await cluster.running(await cluster.create(claimant(name, half)))
    assert len(cluster.drains()) == 1
    await cluster.running(await cluster.create(tenant("by-name", 1, preempts=False)))
    assert len(cluster.drains()) == 2

    (victim, (card,)), (spared, _) = (await cards_by_pod(cluster, NAMESPACE)).items()
    await cluster.create(dra.taint_rule("repair", device=card.partition("/")[2]))
    assert [each["metadata"]["name"] for each in await cluster.lent(1)] == [spared]
    assert [each.name for each in cluster.drains()[2:]] == [victim]


async def test_a_crash_between_a_pod_and_its_claim_leaves_nothing_behind(cluster):
    async with proxy.Proxy(cluster.plane) as between:
        kubeconfig = between.kubeconfig(await cluster.token(OPERATOR))
        operator = await lend(cluster, gpus=2, lent=2, kubeconfig=kubeconfig)

        async def crash(exchange):
            await operator.kill()
            return await proxy.hang_up(exchange)

        between.inject(crash, lambda call: call.method == "POST" and "claims" in call.path)
        await cluster.delete((await cluster.borrowers())[0])
        await eventually(lambda: operator.running, False)
    await cluster.operator()
    ready = {each["metadata"]["name"] for each in await cluster.lent(2)}
    await eventually(lambda: our_claims(cluster), ready)


async def test_a_claim_that_is_refused_is_reported_and_its_pod_removed(cluster):
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}
    role = await cluster.get(role | {"metadata": {"name": OPERATOR}})
    await cluster.patch(
        role, rules=[r for r in role["rules"] if r["resources"] != ["resourceclaims"]]
    )
    await cluster.create(*devices.installation(), *with_claims(node("a", 1)), POOL, workload())
    await cluster.operator()

    async def error():
        return "ResourceClaim could not be" in (await cluster.status(workload()))["lastError"]

    await eventually(error)
    assert await eventually(cluster.drains)
