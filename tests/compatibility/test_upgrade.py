"""The released commit can be upgraded in place."""

import asyncio
import json
import signal

import pytest
import yaml

from tests.compatibility.installation import (
    HUB_REPLICAS,
    INFRASTRUCTURE,
    REPLICAS,
    TOKEN,
    WORKLOADS,
)
from tests.gateway.rig import CHAT, MODEL, PLAIN, Leashed, Reading, client_of, uncut
from tests.support import eventually, node, pool, tenant, workload
from tests.support.audit import audit_log

STAGED = WORKLOADS["staged"]
USAGE = {"stream_options": {"include_usage": True}}


async def install_crds(cluster, version):
    result = await cluster.kubectl("replace", "-f", "-", stdin=version.run("manifests"))
    assert result.returncode == 0, result.stderr


async def statuses(cluster):
    """What each workload's status says of its replicas, once it describes the present spec."""
    fields = ("replicas", "readyReplicas", "updatedReplicas", "stableSpec")
    return {
        each["metadata"]["name"]: {field: each["status"][field] for field in fields}
        for each in await cluster.items("gpupoold.dev/v1alpha1", "InferenceWorkload")
        if each["status"]["observedGeneration"] == each["metadata"]["generation"]
    }


async def staged_reaches(cluster, *, ready, updated):
    async def counts():
        status = await cluster.status(STAGED)
        assert status["stableSpec"]
        return status["replicas"], status["readyReplicas"], status["updatedReplicas"]

    await eventually(counts, (ready, ready, updated))


async def revisions(cluster, **which):
    return {
        pod["metadata"]["name"]: pod["metadata"]["annotations"]["gpupoold.dev/revision"]
        for pod in await cluster.borrowers(**which)
    }


async def open_stream(gateway, client, request):
    """It stops after a few tokens, until its engine is allowed to go on."""
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model=MODEL), 3)
    stream = Reading(client, {**request, **USAGE})
    await eventually(lambda: stream.text)
    return stream


async def assert_whole(stream, request):
    assert (await stream).summary == (await uncut(request, USAGE)).summary


async def test_an_upgrade_drains_no_borrower_and_loses_no_stream(
    cluster, installation, released, present
):
    # The released operator lends to every workload, and one of them stops halfway in a rollout.
    cluster.kubelets.engines = lambda pod: Leashed(steps=10)
    await install_crds(cluster, released)
    await cluster.create(*INFRASTRUCTURE, *WORKLOADS.values())
    old_operator, old_gateway = await asyncio.gather(
        installation.operator(released), installation.gateway(released)
    )
    await staged_reaches(cluster, ready=3, updated=3)
    (stable_revision,) = set((await revisions(cluster, workload="staged")).values())
    await cluster.patch(STAGED, spec={"args": ["--seed=2"]})
    await staged_reaches(cluster, ready=3, updated=1)
    await cluster.lent(sum(REPLICAS.values()))

    async def all_ready():
        found = await statuses(cluster)
        return {name: each["readyReplicas"] for name, each in found.items()} == REPLICAS and found

    old_statuses = await eventually(all_ready)
    old_borrowers = await revisions(cluster)
    chat = {pod["metadata"]["name"]: pod for pod in await cluster.borrowers(workload="chat")}
    engines = {name: cluster.kubelets[name].engine for name in chat}

    def deleted():
        deletes = audit_log(cluster.plane).writes(verb="delete", resource="pods")
        return {write.name for write in deletes} & old_borrowers.keys()

    async def changed_statuses():
        found = await statuses(cluster)
        return {
            name: found.get(name) for name in WORKLOADS if found.get(name) != old_statuses[name]
        }

    async with client_of(old_gateway.urls["gateway"] + "/v1", TOKEN) as client:
        chat_stream = await open_stream(old_gateway, client, CHAT)
        plain_stream = await open_stream(old_gateway, client, PLAIN)

        # The chart's rolling update stops an old pod once a new one is ready.
        await install_crds(cluster, present)
        new_operator, new_gateway = await asyncio.gather(
            installation.operator(present), installation.gateway(present)
        )
        await eventually(lambda: new_operator.lines("standing by"))
        old_gateway.signal(signal.SIGTERM)
        assert await old_operator.stop() == 0

        # The new operator has planned for every workload once it has mended their statuses.
        for each in WORKLOADS.values():
            await cluster.patch(each, status={"observedGeneration": 0})
        await eventually(changed_statuses, {})

        # It lends too, and takes a replica that the rollout holds back from status.stableSpec.
        await cluster.patch(STAGED, spec={"replicas": 4})
        await staged_reaches(cluster, ready=4, updated=1)
        assert not deleted()
        borrowers = await revisions(cluster)
        (added,) = borrowers.keys() - old_borrowers.keys()
        assert borrowers == {**old_borrowers, added: stable_revision}

        for engine in engines.values():
            engine.allow()
        await assert_whole(chat_stream, CHAT)
        await assert_whole(plain_stream, PLAIN)
    assert await old_gateway.exited() == 0

    # A tenant that cannot preempt takes an old borrower's GPU, and the stream on it moves.
    for engine in engines.values():
        engine.allow(10)
    async with client_of(new_gateway.urls["gateway"] + "/v1", TOKEN) as client:
        stream = await open_stream(new_gateway, client, CHAT)
        (victim,) = (name for name, engine in engines.items() if engine.in_flight)
        selector = {"kubernetes.io/hostname": chat[victim]["spec"]["nodeName"]}
        job = await cluster.create(tenant("job", preempts=False, nodeSelector=selector))
        await cluster.running(job)
        for engine in engines.values():
            engine.allow()
        await assert_whole(stream, CHAT)
    await eventually(deleted, {victim})


async def test_a_new_operator_works_under_the_released_crds_and_roles(cluster, released, present):
    def writes():
        return len(cluster.operator_writes(subresource="status"))

    async def plans():
        """Each edit makes a plan, and is waited for."""
        for timeout in ("21m", "22m", "23m"):
            edited = await cluster.patch(chat, spec={"startupTimeout": timeout})

            async def observed():
                return (await cluster.status(chat))["observedGeneration"]

            await eventually(observed, edited["metadata"]["generation"])

    await install_crds(cluster, released)
    roles = released.render_chart(cluster.plane.binaries, "--show-only=templates/rbac.yaml")
    roles = [each for each in yaml.safe_load_all(roles) if each["kind"].endswith("Role")]
    result = await cluster.kubectl("replace", "-f", "-", stdin=yaml.safe_dump_all(roles))
    assert result.returncode == 0, result.stderr

    # All on one node beside an empty one, with an adapter, which the old status cannot list.
    hours = {key: INFRASTRUCTURE[-2]["spec"][key] for key in ("schedule", "cache")}
    chat = workload("chat", 4, image="example.com/vllm:1", args=["--lora-modules", "sql=/sql"])
    await cluster.create(node("a", 8), node("b", 8), pool(**hours), chat)
    old_operator = await released.start(cluster.operator)
    await cluster.lent(4)
    await old_operator.stop()
    (busy,) = {pod["spec"]["nodeName"] for pod in await cluster.borrowers()}
    old_borrowers = await revisions(cluster)

    await cluster.operator(overlay={"operator": {"borrowers": {"imageRegistry": "a.example.com"}}})
    await plans()
    before = writes()
    await plans()
    assert writes() <= before + 4
    assert await revisions(cluster) == old_borrowers

    await cluster.patch(chat, spec={"replicas": 5})
    await cluster.lent(5)
    assert not cluster.drains()
    selector = {"kubernetes.io/hostname": busy}
    await cluster.running(
        await cluster.create(tenant("job", gpus=8, preempts=False, nodeSelector=selector))
    )


@pytest.mark.parametrize("upgraded", ["hub", "operator"])
async def test_the_hub_and_an_operator_sync_when_only_one_is_upgraded(
    upgraded, cluster, installation, released, present
):
    await cluster.create(*INFRASTRUCTURE)
    hub = await installation.hub(present if upgraded == "hub" else released)
    await installation.operator(present if upgraded == "operator" else released, hub)

    async def ready_at_the_hub():
        _, body = await hub.get("/v1/fleet")
        return {name: each["ready"] for name, each in json.loads(body)["workloads"].items()}

    await eventually(ready_at_the_hub, HUB_REPLICAS)
    assert await hub.metric("gpupoold_hub_syncs_total", outcome="malformed") == 0


async def test_a_released_operator_is_not_given_a_field_that_it_would_ignore(
    cluster, installation, released, present
):
    await cluster.create(*INFRASTRUCTURE)
    plain = {"model": "sandbox/a"}
    installation.hub_wants(plain=plain, named={**plain, "servedNames": ["sandbox/b"]})
    hub = await installation.hub(present)
    await installation.operator(released, hub)

    async def at_the_hub():
        _, body = await hub.get("/v1/fleet")
        found = json.loads(body)["workloads"]
        return found["plain"]["ready"], found["named"]["assigned"], found["named"]["reasons"]

    await eventually(at_the_hub, (1, 0, {"the operator does not know servedNames; upgrade it": 1}))
    assert not await cluster.borrowers(workload="named")
