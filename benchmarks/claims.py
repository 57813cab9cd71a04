"""Compares the borrowers that are drained for random claims with what kube-scheduler allocates.

    python -m benchmarks.claims [CLAIMS]

Every idle device is lent to a borrower of its own. So a tenant that runs must have been given
exactly the devices that were drained for it. One for which nothing was drained must still not run
once the pool is paused and every borrower has gone.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable
from random import Random

from benchmarks.common import Figure, report
from gpupoold.api import names
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.sandbox.devices import claim, gpu, request, resource_slice, template
from gpupoold.telemetry.logs import configure_logs
from tests.policy.devices.test_cel import SELECTORS
from tests.support import NAMESPACE, dra, eventually
from tests.support.dra import ATTRIBUTES, SAME_ROOT, claimant, first_available, uuid_in
from tests.support.lifecycle import new_plane, testbed

AGREED, NOWHERE, WRONG = "ran on just the drained devices", "fitted nowhere", "disagreed"
_PRODUCTS = {"a": objects.H100, "b": "NVIDIA-A100-SXM4-80GB"}
_GPUS = 6
_HELD = {"a": 4, "b": 1}  # the card that a tenant has all along
_LENT = 2 * (_GPUS - 1)
_NUMA = f"{devices.DRIVER}/numa"
_POOL = objects.pool(deviceClassName=devices.CLASS)


def _gpu(node: str, index: int) -> dict:
    device = gpu(node, index, _PRODUCTS[node])
    device["attributes"]["numa"] = {"int": index // 3}
    if (node, index) == ("b", 5):
        del device["attributes"][devices.PCIE_ROOT]
    return device


def _any_request(chance: Random, name: str) -> dict:
    some = uuid_in(chance.choice("ab"), *chance.sample(range(_GPUS), chance.randint(1, 4)))
    numa = f"{ATTRIBUTES}.numa == {chance.randrange(2)}"
    selector = chance.choice([(), (), (some,), (numa,), (chance.choice([*SELECTORS]),)])
    if chance.random() < 0.15:
        return request(0, *selector, name=name, allocationMode="All")
    return request(chance.choice([1, 1, 1, 2, 2, 3, 5]), *selector, name=name)


def any_template(chance: Random, name: str) -> dict:
    requests = [_any_request(chance, f"r{n}") for n in range(chance.choice([1, 1, 2, 3]))]
    if chance.random() < 0.3:
        requests[0] = first_available(requests[0], _any_request(chance, ""))
    if chance.random() < 0.2:
        requests.append(request(name="nic", deviceClassName=dra.NIC))
    listed = [each["name"] for each in chance.sample(requests, chance.randint(1, len(requests)))]
    constraint = chance.choice([SAME_ROOT, {"matchAttribute": _NUMA}]) | {"requests": listed}
    return template(name, *requests, constraints=[constraint] if chance.random() < 0.5 else [])


async def _set_the_scene(cluster) -> None:
    await cluster.create(devices.device_class(), dra.nic_class())
    for node, index in _HELD.items():
        held = claim(f"held-{node}", request(1, uuid_in(node, index)))
        cards = resource_slice(node, (_gpu(node, each) for each in range(_GPUS)))
        await cluster.create(objects.node(node, 0), cards, dra.nics(node, 1, 2), held)
        await cluster.running(await cluster.create(claimant(f"held-{node}", held)))
    await cluster.create(_POOL, objects.workload("chat", _LENT))
    await cluster.operator()


async def _try(cluster, pod: dict) -> str:
    name = pod["metadata"]["name"]
    await cluster.lent(_LENT)
    held, earlier = await dra.cards_by_pod(cluster, NAMESPACE), len(cluster.drains())
    await cluster.create(pod)

    async def outcome() -> str:
        if (await cluster.get(pod))["spec"].get("nodeName"):
            return AGREED
        if len(cluster.drains()) > earlier:
            return ""
        said = await cluster.cli("explain", "tenant", f"default/{name}")
        return NOWHERE if "would not fit" in said.stdout else ""

    if await eventually(outcome) == NOWHERE:
        return NOWHERE
    drained = {card for each in cluster.drains()[earlier:] for card in held.get(each.name, [""])}
    given = (await dra.cards_by_pod(cluster, "default"))[name]
    await cluster.delete(pod, 0)
    return AGREED if drained == given else WRONG


async def compare(cluster, seeds: Iterable[int]) -> dict[int, str]:
    await _set_the_scene(cluster)
    outcomes, pods = {}, {}
    for seed in seeds:
        asked = await cluster.create(any_template(Random(seed), f"seed-{seed}"))
        pods[seed] = claimant(f"seed-{seed}", asked)
        outcomes[seed] = await _try(cluster, pods[seed])
        if outcomes[seed] == NOWHERE:
            await cluster.delete(pods[seed], 0)
    await cluster.patch(_POOL, metadata={"annotations": {names.PAUSED: "true"}})
    await eventually(lambda: dra.cards_by_pod(cluster, NAMESPACE), {})
    for seed in [seed for seed, each in outcomes.items() if each == NOWHERE]:
        await cluster.create(pod := pods[seed])
        verdict = await eventually(lambda pod=pod: cluster.condition(pod, "PodScheduled"))
        # kube-scheduler calls it an error if the devices of `All` break a constraint.
        broken = "constraint would not be satisfied" in verdict.get("message", "")
        if verdict.get("reason") != "Unschedulable" and not broken:
            outcomes[seed] = WRONG
        await cluster.delete(pod, 0)
    return outcomes


async def main(count: int) -> bool:
    plane = await new_plane(await find_binaries(), dra=True)
    try:
        async with testbed(plane) as cluster:
            outcomes = await compare(cluster, range(count))
    finally:
        plane.close()
    totals = Counter(outcomes.values())
    figures = [Figure(f"Tenants that {each}", totals[each]) for each in (AGREED, NOWHERE)]
    return report("claims", [*figures, Figure("Disagreements", totals[WRONG], at_most=0)], outcomes)


if __name__ == "__main__":
    configure_logs("error")
    sys.exit(not asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 200)))
