"""Installs the chart on the real node, and calls what it runs."""

import asyncio
import json
import time

import openai

from tests.support import NAMESPACE, eventually, tenant
from tests.support.chart import CHART
from tests.support.cluster import is_draining
from tests.system import images, node

KEY = "a-key-for-the-system-tests"
MODEL = "sandbox/chat"
SMALL = {"cpu": "10m", "memory": "128Mi"}
POD_SECURITY = "pod-security.kubernetes.io/enforce"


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


async def observed(cluster, changed):
    async def generation():
        return (await cluster.status(changed))["observedGeneration"]

    await eventually(generation, changed["metadata"]["generation"])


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


async def ask(url, tokens, key=KEY, model=MODEL, **more):
    """Starts a stream, and returns a task for its whole text and its last finish reason."""
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=90)
    stream = await client.chat.completions.create(
        model=model,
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


async def print_state(cluster):
    """pytest shows it only after a failure."""
    for file, lines in node.logs().items():
        print(f"--- {file} ---", *lines, sep="\n")
    print((await cluster.kubectl("get", "pods,events", "--all-namespaces")).stdout)


async def train(cluster, pids, **how):
    """Runs a tenant. Returns the seconds until its process started, and the `pids` alive then."""
    look = f"for pid in {' '.join(map(str, pids))}; do [ -e /proc/$pid ] && echo $pid; done"
    trainer = tenant("train", hostPID=True, terminationGracePeriodSeconds=1, **how)
    trainer["spec"]["containers"][0] |= {
        "image": images.BASE,
        "command": ["sh", "-c", f"echo $({look}) $(date +%s.%N); exec sleep infinity"],
    }
    asked = time.time()
    uid = (await cluster.create(trainer))["metadata"]["uid"]
    (line,) = await eventually(lambda: next(iter(node.logs(uid).values()), None))
    *alive, started = line.split()
    return float(started) - asked, [int(pid) for pid in alive]
