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

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.sandbox.objects import NEVER_PREEMPTS
from tests.support import NAMESPACE, eventually, namespace, pool, priority_class, tenant, workload
from tests.support.chart import CHART
from tests.support.cluster import Testbed, is_draining, is_ready
from tests.system import images, node

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "a-key-for-the-system-tests"
MODEL = "sandbox/chat"
SMALL = {"cpu": "10m", "memory": "128Mi"}
POD_SECURITY = "pod-security.kubernetes.io/enforce"
LEASE = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "gpupoold"}}
TRAINER = tenant("train")
MODELS = Path("/var/lib/models")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def installed(binaries, image_archive):
    """The chart with its default values, and a node of two GPUs that a workload would fill."""
    async with (
        node.real_cluster(binaries, image_archive) as plane,
        Testbed.on(plane, label_selector="no-such-label") as cluster,  # no simulated kubelet
    ):
        (gpu_node,) = await eventually(lambda: cluster.items("v1", "Node"))
        gpus = {NVIDIA_GPU: "2"}
        await cluster.patch(gpu_node, status={"capacity": gpus, "allocatable": gpus})
        home = await cluster.create(NEVER_PREEMPTS, namespace(NAMESPACE))
        await cluster.patch(home, metadata={"labels": {POD_SECURITY: "restricted"}})
        await cluster.create(secret("gpupoold-gateway-keys", {"keys": f"tests:{KEY}"}))
        await upgrade(cluster, image={"repository": "localhost/gpupoold", "tag": "test"})
        await cluster.create(pool(), workload(replicas=2, image=images.BORROWER, **SMALL))
        yield cluster
        assert not cluster.trespasses()


@pytest_asyncio.fixture(loop_scope="module")
async def cluster(installed):
    """With both GPUs lent."""
    try:
        await installed.lent(2)
        yield installed
    finally:
        for file, lines in node.logs().items():
            print(f"--- {file} ---", *lines, sep="\n")  # shown only after a failure
        print((await installed.kubectl("get", "pods,events", "--all-namespaces")).stdout)
        if await installed.get(TRAINER):
            await installed.delete(TRAINER)
            await installed.gone(TRAINER)


def secret(name, data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


def config_map(name, data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


async def helm(cluster, *arguments, stdin=b""):
    child = await asyncio.create_subprocess_exec(
        cluster.plane.binaries / "helm",
        f"--kubeconfig={cluster.plane.kubeconfig}",
        f"--namespace={NAMESPACE}",
        *arguments,
        stdin=asyncio.subprocess.PIPE,
    )
    await child.communicate(stdin)
    assert child.returncode == 0


async def upgrade(cluster, **values):
    flags = ("--install", "--reset-then-reuse-values", "--values=-", "--wait", "--timeout=4m")
    await helm(cluster, "upgrade", "gpupoold", CHART, *flags, stdin=json.dumps(values).encode())


async def pods_of(cluster, component):
    selector = f"app.kubernetes.io/component={component}"
    pods = await cluster.items("v1", "Pod", NAMESPACE, labelSelector=selector)
    return [pod for pod in pods if not is_draining(pod)]


async def behind(cluster, service):
    """HOST:PORT of a ready pod of the Service, found as kube-proxy would."""

    async def address():
        selector = f"kubernetes.io/service-name={service}"
        slices = await cluster.items(
            "discovery.k8s.io/v1", "EndpointSlice", NAMESPACE, labelSelector=selector
        )
        ready = [each for each in slices[0]["endpoints"] or () if each["conditions"]["ready"]]
        return f"{ready[0]['addresses'][0]}:{slices[0]['ports'][0]['port']}"

    return await eventually(address)


async def metric(url, name, **labels):
    async with aiohttp.request("GET", f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def engine_url(borrower):
    return f"http://{borrower['status']['podIP']}:8000"


async def ask(url, tokens, key=KEY, **more):
    """Starts a stream, and returns a task for its whole text and its last finish reason."""
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=90)
    stream = await client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Tell me about idle GPUs."}],
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True, **more},
    )

    async def read():
        async with client:
            choices = [choice async for chunk in stream for choice in chunk.choices]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    return asyncio.create_task(read())


async def reclaim(cluster, **how):
    """Runs a tenant that needs one GPU, and returns the seconds until its process started.

    Its first act is to look for the borrowers' processes, of which exactly one must be left.
    """
    borrowers = {node.main_process(pod).pid: pod for pod in await cluster.borrowers()}
    look = f"for pid in {' '.join(map(str, borrowers))}; do [ -e /proc/$pid ] && echo $pid; done"
    trainer = tenant("train", hostPID=True, terminationGracePeriodSeconds=1, **how)
    trainer["spec"]["containers"][0] |= {
        "image": images.BASE,
        "command": ["sh", "-c", f"echo $({look}) $(date +%s.%N); exec sleep infinity"],
    }
    asked = time.time()
    uid = (await cluster.create(trainer))["metadata"]["uid"]
    (line,) = await eventually(lambda: next(iter(node.logs(uid).values()), None))
    *alive, started = line.split()
    assert uids(borrowers[int(pid)] for pid in alive) == uids(await cluster.lent(1))
    return float(started) - asked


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


async def observed(cluster, changed):
    async def generation():
        return (await cluster.status(changed))["observedGeneration"]

    await eventually(generation, changed["metadata"]["generation"])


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

    await cluster.delete(pool())
    await cluster.lent(0)
    await helm(cluster, "uninstall", "gpupoold", "--wait")
    assert await cluster.get(workload()), "the CRDs and what they hold must stay"
    await cluster.gone(priority_class("gpupoold-medium", 0))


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
