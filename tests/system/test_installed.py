"""The chart on a real kubelet. Only the GPUs and the engine's model are simulated."""

import asyncio
import ipaddress
import json
import time
from pathlib import Path

import aiohttp
import openai
import pytest
import pytest_asyncio
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.batch.rig import User, requests
from tests.gateway.rig import client_of
from tests.support import NAMESPACE, eventually, namespace, pool, priority_class, tenant, workload
from tests.support.cluster import is_ready
from tests.system import images, node
from tests.system.installation import (
    KEY,
    MODEL,
    POD_SECURITY,
    SMALL,
    ask,
    behind,
    config_map,
    helm,
    observed,
    pods_of,
    print_state,
    secret,
    train,
    upgrade,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")

LEASE = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "gpupoold"}}
TRAINER = tenant("train")
MODELS, BATCHES = Path("/var/lib/models"), Path("/var/lib/batches")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def installed(real_node):
    """The chart with its default values, and a workload that would fill the node."""
    await upgrade(real_node, image={"repository": "localhost/gpupoold", "tag": "test"})
    await real_node.create(pool(), workload(replicas=2, image=images.BORROWER, **SMALL))
    return real_node


@pytest_asyncio.fixture(loop_scope="session")
async def cluster(installed):
    """With both GPUs lent."""
    try:
        await installed.lent(2)
        yield installed
    finally:
        await print_state(installed)
        if await installed.get(TRAINER):
            await installed.delete(TRAINER)
            await installed.gone(TRAINER)


async def metric(url, name, **labels):
    async with aiohttp.request("GET", f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def engine_url(borrower):
    return f"http://{borrower['status']['podIP']}:8000"


async def reclaim(cluster, **how):
    """Runs a tenant that needs one GPU, and returns the seconds until its process started.

    Its first act is to look for the borrowers' processes, of which exactly one must be left.
    """
    borrowers = {node.main_process(pod).pid: pod for pod in await cluster.borrowers()}
    seconds, alive = await train(cluster, borrowers, **how)
    assert uids(borrowers[pid] for pid in alive) == uids(await cluster.lent(1))
    return seconds


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


async def test_an_idle_borrower_is_dead_before_the_tenant_starts(cluster, record_property):
    record_property("tenant's wait behind an idle borrower", await reclaim(cluster))
    await eventually(lambda: cluster.events("TenantReclaim"))


async def test_a_busy_borrower_leaves_and_its_stream_goes_on(cluster, record_property):
    gateway = f"http://{await behind(cluster, 'gpupoold-gateway')}"
    with pytest.raises(openai.AuthenticationError):
        await ask(gateway, 1, key="not-the-key")
    # A body of this size is decoded by a child process, which must start in the locked-down pod.
    _, finish_reason = await (await ask(gateway, 1, user="a" * 200_000))
    assert finish_reason == "length"
    streams = []
    engines = [engine_url(pod) for pod in await cluster.borrowers()]

    async def every_engine_is_busy():
        streams.append(await ask(gateway, 750))
        return all([await metric(url, "vllm:num_requests_running") for url in engines])

    await eventually(every_engine_is_busy)
    record_property("tenant's wait behind a busy borrower", await reclaim(cluster, preempts=False))

    # One of them stayed on the borrower that was spared, and so was never cut.
    ((text, finish_reason),) = set(await asyncio.gather(*streams))
    assert text and finish_reason == "length"
    probes = gateway.replace(":8000", ":8080")
    await eventually(lambda: metric(probes, "gpupoold_gateway_requests_total", outcome="continued"))


async def test_the_prestop_hook_lets_a_request_that_cannot_move_finish(cluster):
    # These go round the gateway. Without the hook, SIGTERM would silence one of them.
    streams = [await ask(engine_url(pod), 250) for pod in await cluster.borrowers()]
    await reclaim(cluster)
    ((text, finish_reason),) = set(await asyncio.gather(*streams))
    assert text and finish_reason == "length"


async def test_an_engine_that_is_still_starting_is_killed_at_once(cluster, record_property):
    never = [{"name": "IMPORT_SECONDS", "value": "3600"}]
    slow = workload("slow", 1, image=images.BORROWER, env=never, **SMALL)

    async def importing():
        pod = (await cluster.borrowers(workload="slow"))[0]
        return any(node.logs(pod["metadata"]["uid"]).values()) and node.main_process(pod)

    await cluster.patch(workload(), spec={"replicas": 1})
    await cluster.create(slow)
    try:
        engine = await eventually(importing)
    finally:
        await cluster.delete(slow)
        deleted = time.monotonic()
        await cluster.patch(workload(), spec={"replicas": 2})
    await eventually(engine.is_running, False, timeout=20)  # of a grace period of 30 s
    record_property("exit of an engine that is still starting", time.monotonic() - deleted)


async def test_killing_the_leader_loses_no_borrower_and_doubles_none(cluster, record_property):
    async def holder():
        return (await cluster.get(LEASE))["spec"]["holderIdentity"]

    async def replaced():
        return await holder() != leader

    borrowers, leader = await cluster.borrowers(), await holder()
    writes = cluster.operator_writes(resource="pods")
    operators = await pods_of(cluster, "operator")
    (victim,) = [pod for pod in operators if leader.startswith(pod["metadata"]["name"])]
    node.main_process(victim).kill()
    killed = time.monotonic()
    await eventually(replaced)
    record_property("hand-over of a 15 s lease", time.monotonic() - killed)

    # A status that is up to date again shows that the new leader has been over everything.
    changed = await cluster.patch(pool(), spec={"capacity": {"maxGPUs": 2}})
    await observed(cluster, changed)
    assert uids(await cluster.lent(2)) == uids(borrowers)
    assert cluster.operator_writes(resource="pods") == writes
    await reclaim(cluster, preempts=False)


async def test_a_batch_outlives_its_pod_on_a_volume_that_root_owns(cluster):
    await asyncio.to_thread(BATCHES.mkdir)
    anywhere = [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]
    spec = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(BATCHES)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "batches"}}
    await cluster.create(volume | {"spec": spec})
    await upgrade(cluster, batch={"enabled": True})
    async with client_of(f"http://{await behind(cluster, 'gpupoold-batch')}/v1", KEY) as client:
        batch = await User(client).submit(requests(20, model=MODEL, max_tokens=5))

    # With no DNS it cannot reach the gateway yet. Telling it the address replaces its pod.
    url = f"http://{await behind(cluster, 'gpupoold-gateway')}/v1"
    await upgrade(cluster, batch={"extraArgs": [f"--gateway-url={url}"]})
    async with client_of(f"http://{await behind(cluster, 'gpupoold-batch')}/v1", KEY) as client:
        assert len((await User(client).results(batch))[1]) == 20


async def test_an_upgrade_keeps_the_borrowers_and_an_uninstall_leaves_none(cluster):
    """Changes the installation for good, so it comes last."""
    borrowers, operators = await cluster.borrowers(), await pods_of(cluster, "operator")
    await add_hub(cluster)
    assert not uids(operators) & uids(await pods_of(cluster, "operator"))

    async def connection():
        status = await cluster.status(pool())
        assert status["lastSyncTime"]  # the old operator, with no hub, said Connected too
        return status["connection"]

    await eventually(connection, "Connected")
    assert uids(await cluster.lent(2)) == uids(borrowers)

    await check_the_cache_on_the_node(cluster)
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": {POD_SECURITY: "restricted"}})

    await cluster.delete(pool())
    await cluster.lent(0)
    await helm(cluster, "uninstall", "gpupoold", "--wait")
    assert await cluster.get(workload()), "the CRDs and what they hold must stay"
    await cluster.gone(priority_class("gpupoold-medium", 0))
    await cluster.delete(workload())


async def add_hub(cluster):
    """Moves the workload, unchanged, to a hub that the same chart installs."""
    authority, token = trustme.CA(), "a-token-for-the-system-tests"
    # With no DNS, the operator calls the hub by whichever address its pod is given.
    certificate = authority.issue_cert(*map(str, ipaddress.ip_network(node.POD_NETWORK)))
    pair = {"tls.crt": certificate.cert_chain_pems[0], "tls.key": certificate.private_key_pem}
    clusters = {"hub": {"clusters": {"here": {"tokens": [token]}}}}
    await cluster.create(
        secret("gpupoold-hub-tls", {name: pem.bytes().decode() for name, pem in pair.items()}),
        secret("gpupoold-hub-clusters", {"clusters.yaml": json.dumps(clusters)}),
        secret("hub-token", {"token": token}),
        config_map("hub-ca", {"ca.crt": authority.cert_pem.bytes().decode()}),
        config_map("trust", {"trust.yaml": "operator: {remote: {allowImages: ['localhost/*']}}"}),
    )
    chat = (await cluster.get(workload()))["spec"]
    settings = {"hub": {"workloads": {"chat": chat}}}
    await upgrade(cluster, hub={"enabled": True}, settings=settings, overlays=["trust"])
    control_plane = {
        "url": f"https://{await behind(cluster, 'gpupoold-hub')}",
        "clusterName": "here",
        "tokenSecret": "hub-token",
        "caConfigMap": "hub-ca",
        "allowModels": ["sandbox/*"],
    }
    await upgrade(cluster, operator={"controlPlane": control_plane})


async def check_the_cache_on_the_node(cluster):
    """The kubelet makes the folder as root's, and the engine's user must be able to write it."""
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": {POD_SECURITY: "privileged"}})
    cache = {"enabled": True, "hostPath": str(MODELS)}
    await observed(cluster, await cluster.patch(pool(), spec={"cache": cache}))
    await cluster.delete((await cluster.borrowers())[0])

    async def one_with_the_cache_is_ready():
        return any(is_ready(p) and p["spec"].get("volumes") for p in await cluster.borrowers())

    await eventually(one_with_the_cache_is_ready)
    await eventually(lambda: list(MODELS.glob("*/sandbox-chat-*")))
