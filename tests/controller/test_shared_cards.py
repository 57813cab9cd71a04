"""Small models on shared cards, with the real scheduler and garbage collector."""

import asyncio
import sys
from collections import Counter

from gpupoold.api import names
from gpupoold.sandbox import devices
from gpupoold.sandbox.devices import with_claims
from tests.controller.test_dra import POOL, explain, our_claims, plane  # noqa: F401
from tests.gateway.rig import CHAT, Leashed, Reading, client_of
from tests.support import NAMESPACE, eventually, node, tenant, workload
from tests.support.dra import cards_by_pod

MODELS = "abcdefghijkl"
QUICK_SAMPLES = """
from gpupoold.cli.main import main
from gpupoold.controller import usage
usage._INTERVAL = 0.1
main()
"""


def small(name, replicas=1, **spec):
    resources = {"vram": {"limit": "9Gi"}}  # seven to a card
    return workload(name, replicas, **{"isolation": "soft", "resources": resources, **spec})


def name_of(made):
    return made["metadata"]["name"]


async def test_twelve_models_on_two_cards_of_which_a_tenant_takes_one(cluster):
    def engine(pod):
        model = pod.metadata.annotations[names.MODEL]
        engines.append(Leashed(model))
        return engines[-1]

    engines, cluster.kubelets.engines = [], engine
    await cluster.create(*devices.installation(), *with_claims(node("a", 2)), POOL)
    # A tenant that waited out this grace period would fail the test.
    await cluster.patch(POOL, spec={"preemption": {"gracePeriod": "10m"}})
    # These go first: a second replica that came last could find room only beside its first.
    await cluster.create(small("k", 2), small("l", 2))
    operator = await cluster.operator(wait=False)
    gateway = await cluster.gateway(overlay={"gateway": {"stallTimeout": "10m"}})
    await cluster.lent(4)
    await cluster.create(*(small(each) for each in MODELS if each not in "kl"))
    await cluster.lent(14)
    cards = await cards_by_pod(cluster, NAMESPACE)
    assert Counter(card for (card,) in cards.values()) == {"a/gpu-0": 7, "a/gpu-1": 7}
    assert len({(pod[0], card) for pod, (card,) in cards.items()}) == 14  # no model twice on a card

    async def lent():
        return (await cluster.status(POOL))["lent"]

    await eventually(lent, 2)
    assert await operator.metric("gpupoold_starts_total") == 14
    for each in "kl":
        replicas = lambda m=f"sandbox/{each}": gateway.metric("gpupoold_gateway_replicas", model=m)  # noqa: E731
        await eventually(replicas, 2)

    async with client_of(gateway.urls["gateway"] + "/v1") as client:

        def ask(models):
            return [Reading(client, CHAT | {"model": f"sandbox/{each}"}) for each in models]

        whole = {m: (await each).summary for m, each in zip(MODELS, ask(MODELS), strict=True)}
        readings = []
        for each in "klklkl":  # one by one, so that they land on both replicas
            for one in engines:
                one.allow(3)
            readings += ask(each)
            await eventually(lambda: sum(one.in_flight for one in engines), len(readings))
        assert sum(bool(each.in_flight) for each in engines) == 4

        job = await cluster.create(*with_claims(tenant("job", 1)))
        await eventually(lambda: len(cluster.drains()), 7)  # while two of them cannot end
        drained = {each.name for each in cluster.drains()}
        for name in cards.keys() - drained:
            cluster.kubelets[name].engine.allow()
        await cluster.running(job)
        (taken,) = (await cards_by_pod(cluster, "default")).values()
        assert drained == {pod for pod, its in cards.items() if its == taken}
        done = await asyncio.gather(*readings)
        assert [each.summary for each in done] == [whole[each] for each in "klklkl"]
    await eventually(lent, 1)


async def test_a_claim_outlives_its_first_pod_and_goes_with_its_last(cluster):
    first = await cluster.create(
        *devices.installation(), *with_claims(node("a", 1)), POOL, small("a")
    )
    await cluster.operator()
    await cluster.lent(1)
    claims = await our_claims(cluster)
    second = await cluster.create(small("b"))
    _, kept = await cluster.lent(2)

    await cluster.patch(first, spec={"args": ["--seed=1"]})
    await eventually(lambda: len(cluster.drains()), 1)
    await cluster.lent(2)
    await cluster.create(crashing := small("c", behaviour="crashes"))
    await eventually(lambda: cluster.events("Unhealthy"))
    await cluster.delete(crashing)
    await cluster.delete(first)
    assert [*map(name_of, await cluster.lent(1))] == [name_of(kept)]
    assert await our_claims(cluster) == claims

    await cluster.delete(second)
    await eventually(lambda: our_claims(cluster), set())


async def test_explain_shows_what_usage_calls_for_and_what_wastes_cards(cluster):
    cluster.kubelets.engines = lambda _: Leashed()
    await cluster.create(*devices.installation(), *with_claims(node("a", 2)), POOL)
    chat = await cluster.create(small("other", isolation="hard"), small("chat"))
    await cluster.operator(program=[sys.executable, "-c", QUICK_SAMPLES])

    async def recommended():
        return (await cluster.status(chat))["recommendedResources"]["vram"]["limit"]

    await eventually(recommended, "6656Mi")
    facts = await explain(cluster, "workload", "chat")
    assert facts["recommendedResources"]["kvCache"] == "512Mi"
    assert [each["field"] for each in facts["advice"]] == ["spec.isolation"]
    assert "mixed modes" in (await explain(cluster, "pool", "pool"))["advice"][0]["message"]
