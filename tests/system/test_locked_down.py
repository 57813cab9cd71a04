"""An install that reaches only a company's registry and proxy, and the pods that it then runs.

The node has no network. It also has no device plugin, and enforces no NetworkPolicy.
"""

import json
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import openai
import pytest
import pytest_asyncio
import trustme

from gpupoold.engines.vllm import VLLM
from tests.support import eventually, pool, tenant, workload
from tests.system import company, images, node
from tests.system.installation import (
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

COPIES = {
    "gpupoold:20260101": images.GPUPOOLD,
    VLLM.images["nvidia"]: images.BORROWER,
    "tools:1": images.BORROWER,
    "server:1": images.BORROWER,
}
STORE, ADAPTER = "store.example.com", "an adapter"
WEIGHTS = Path("/var/lib/weights")
GRACE = 6
TRAINER = tenant("train")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def installed(real_node):
    """Yields the mirror's name, and the requests that reach the proxy."""
    cluster, authority = real_node, trustme.CA()
    async with (
        company.registry(COPIES) as registry,
        company.proxy(authority, STORE, ADAPTER) as (proxy, proxied),
    ):
        login = json.dumps({"auths": {registry: {"auth": company.CREDENTIALS}}})
        await cluster.create(
            secret("mirror", {".dockerconfigjson": login})
            | {"type": "kubernetes.io/dockerconfigjson"},
            secret("proxy", {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}),
            secret("store", {"token": "a-token", "REGION": "here"}),
            config_map("authorities", {"bundle.pem": authority.cert_pem.bytes().decode()}),
            *claim_of_weights(),
        )
        values = {
            "global": {"imageRegistry": f"{registry}/mirror", "imagePullSecrets": ["mirror"]},
            "image": {"tag": 20260101},
            "proxy": {"secret": "proxy"},
            "caBundle": {"configMap": "authorities", "key": "bundle.pem"},
            "operator": {"replicas": 1},
        }
        await upgrade(cluster, **values)
        await cluster.create(pool(preemption={"gracePeriod": f"{GRACE}s"}))
        yield f"{registry}/mirror", proxied
        await cluster.delete(pool())
        await helm(cluster, "uninstall", "gpupoold")


@pytest_asyncio.fixture(loop_scope="session")
async def cluster(real_node, installed):
    try:
        yield real_node
    finally:
        await print_state(real_node)
        for each in (workload(), TRAINER):
            if await real_node.get(each):
                await real_node.delete(each)
        await real_node.gone(TRAINER)
        await real_node.lent(0)


def claim_of_weights():
    (WEIGHTS / "chat").mkdir(parents=True)
    (WEIGHTS / "chat/config.json").write_text("{}")
    size, both = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    specs = {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": str(WEIGHTS)}},
        "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": "weights"},
    }
    for kind, spec in specs.items():
        yield {
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"name": "weights"},
            "spec": spec | both,
        }


def tool(name, script, **more):
    return {"name": name, "image": "tools:1", "command": ["sh", "-c", script], **more}


def sidecar(script, **more):
    return tool("sidecar", script, restartPolicy="Always", **more)


def file_in(process, path):
    return Path(f"/proc/{process.pid}/root{path}").read_text()


async def gateway_of(cluster):
    return f"http://{await behind(cluster, 'gpupoold-gateway')}"


async def serves(cluster, model):
    async def finish_reason():
        try:
            return (await (await ask(await gateway_of(cluster), 3, model=model)))[1]
        except openai.APIStatusError as error:  # the gateway hears of a borrower a little later
            return error

    await eventually(finish_reason, "length")


async def wait_of_a_tenant(cluster, *processes):
    """Seconds until a tenant of the whole node runs, by when those processes must be dead."""
    seconds, alive = await train(cluster, [each.pid for each in processes], gpus=2, preempts=False)
    assert not alive
    return seconds


async def test_a_model_on_a_volume_is_served_with_no_outside_access(
    cluster, installed, record_property
):
    mirror, proxied = installed
    fetch = f"import urllib.request as u; u.urlretrieve('https://{STORE}/a', '/adapters/a')"
    adapters = {"name": "adapters", "mountPath": "/adapters"}
    token = {"secretKeyRef": {"name": "store", "key": "token"}}
    template = {
        "volumes": [
            {"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}},
            {"name": "adapters", "emptyDir": {}},
        ],
        "initContainers": [
            tool(
                "fetch",
                f'echo $NVIDIA_VISIBLE_DEVICES; python3 -c "{fetch}"',
                volumeMounts=[adapters],
            ),
            sidecar("trap exit TERM; sleep infinity & wait"),
        ],
        "containers": [
            {
                "name": "engine",
                "env": [{"name": "TOKEN", "valueFrom": token}],
                "envFrom": [{"secretRef": {"name": "store"}}],
                "volumeMounts": [adapters, {"name": "weights", "mountPath": "/models"}],
            }
        ],
    }
    names = ["chat", "team/chat"]
    await cluster.create(
        workload(model="/models/chat", servedNames=names, podTemplate={"spec": template}, **SMALL)
    )
    (pod,) = await cluster.lent(1)
    for name in names:
        await serves(cluster, name)

    ours = [pod, *await pods_of(cluster, "operator"), *await pods_of(cluster, "gateway")]
    containers = [
        c for p in ours for c in p["spec"]["containers"] + p["spec"].get("initContainers", [])
    ]
    assert all(each["image"].startswith(f"{mirror}/") for each in containers)

    engine, beside = node.main_process(pod), node.main_process(pod, "sidecar")
    env = engine.environ()
    assert "/models/chat" in engine.cmdline()
    assert file_in(engine, "/models/chat/config.json") == "{}"
    assert (env["TOKEN"], env["REGION"]) == ("a-token", "here")
    assert company.PASSWORD in env["HTTPS_PROXY"] and env["https_proxy"] == env["HTTPS_PROXY"]
    assert pod["status"]["podIP"] in env["no_proxy"].split(",")
    assert "BEGIN CERTIFICATE" in file_in(engine, env["AWS_CA_BUNDLE"])

    # Only the init container's download went through the proxy, and it trusted the company's CA.
    assert file_in(engine, "/adapters/a") == ADAPTER
    assert proxied == [f"CONNECT {STORE}:443"]
    assert company.PASSWORD not in json.dumps([*ours, *node.logs().values()])

    printed = {file.parent.name: lines for file, lines in node.logs(pod["metadata"]["uid"]).items()}
    assert printed["fetch"] == [beside.environ()["NVIDIA_VISIBLE_DEVICES"]] == ["void"]
    assert env["NVIDIA_VISIBLE_DEVICES"] != "void"

    seconds = await wait_of_a_tenant(cluster, engine, beside)
    record_property("tenant's wait behind a borrower with a sidecar", seconds)


async def test_a_sidecar_is_not_taken_for_the_engine_and_cannot_outstay_it(
    cluster, record_property
):
    # It is never ready, and ignores SIGTERM, as a process 1 with no handler does.
    stubborn = sidecar(
        "exec sleep infinity",
        ports=[{"name": "http", "containerPort": 9000}],
        readinessProbe={"tcpSocket": {"port": 9000}},
    )
    drains = cluster.drains()
    await cluster.create(workload(podTemplate={"spec": {"initContainers": [stubborn]}}, **SMALL))

    async def after(restarts):
        pods = await cluster.borrowers()
        status = node.container_status(pods[0], "sidecar")
        assert status["restartCount"] == restarts and "running" in status["state"]
        return node.container_status(pods[0])["ready"] and pods[0]

    for restarts in range(2):  # the engine would be replaced after as many
        node.main_process(await eventually(partial(after, restarts)), "sidecar").kill()
    pod = await eventually(partial(after, 2))
    await serves(cluster, "sandbox/chat")
    assert cluster.drains() == drains

    seconds = await wait_of_a_tenant(
        cluster, *(node.main_process(pod, n) for n in (None, "sidecar"))
    )
    record_property(
        f"tenant's wait behind a sidecar that ignores SIGTERM, of {GRACE} s of grace", seconds
    )


async def test_a_custom_engine_is_pulled_while_the_pool_is_closed_and_then_serves(
    cluster, installed, record_property
):
    image = f"{installed[0]}/server:1"
    start, end = (f"{datetime.now(UTC) + timedelta(minutes=n):%Y-%m-%dT%H:%M}" for n in (-5, 20))
    closed = {"schedule": {"blackouts": [{"start": start, "end": end}]}}
    changed = await cluster.patch(pool(), spec=closed | {"prefetch": {"enabled": True}})
    await observed(cluster, changed)
    assert image not in node.image_digests()
    custom = {"command": ["vllm", "serve", "$(MODEL)", "--port=$(PORT)"], "port": 9000}
    await cluster.create(workload(engine="custom", image="server:1", customEngine=custom, **SMALL))
    await eventually(lambda: cluster.events("Prefetched"))
    assert image in node.image_digests()
    await cluster.lent(0)

    await cluster.patch(pool(), spec={"schedule": None, "prefetch": None})
    (pod,) = await cluster.lent(1)
    await serves(cluster, "sandbox/chat")
    seconds = await wait_of_a_tenant(cluster, node.main_process(pod))
    record_property("tenant's wait behind a custom engine", seconds)


async def test_the_budget_lets_one_gateway_go_at_a_time(cluster):
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    (only,) = await cluster.items(*budget.values())  # the operator has one replica here
    assert only["metadata"]["name"] == "gpupoold-gateway"

    async def counts():
        status = await cluster.status(budget | only)
        return status["expectedPods"], status["disruptionsAllowed"]

    await eventually(counts, (2, 1))
