"""Profiles, sizing, QoS, rollouts, autoscaling and the cache, through `gpupoold run`."""

import asyncio
import json
from collections import Counter

import aiohttp

from gpupoold.api import names
from gpupoold.sandbox.engine import SimulatedEngine
from gpupoold.sandbox.objects import BEHAVIOUR
from tests.support import NAMESPACE, eventually, namespace, node, pool, tenant, workload
from tests.support.cluster import is_draining, is_ready
from tests.support.workloads import PROFILES, shipped_profile

A100 = "NVIDIA-A100-SXM4-80GB"


def engine_of(pod):
    return pod["spec"]["containers"][0]


def names_of(pods):
    return {pod["metadata"]["name"] for pod in pods}


async def says(cluster, manifest, words):
    """Waits for the words to appear in its status."""

    async def check():
        assert words in json.dumps(await cluster.status(manifest))
        return True

    await eventually(check)


async def reports(cluster, manifest, **fields):
    """Waits for its status to have caught up with its spec, with these values."""

    async def current():
        stored = await cluster.get(manifest)
        assert stored["status"]["observedGeneration"] == stored["metadata"]["generation"]
        return {field: stored["status"].get(field) for field in fields}

    await eventually(current, fields)


async def settles(
    cluster, expected, key=lambda pod: pod["metadata"]["labels"][names.WORKLOAD_LABEL]
):
    """Waits until every borrower is ready, and they count up by `key` as expected."""

    async def tally():
        pods = await cluster.borrowers()
        assert all(is_ready(pod) and not is_draining(pod) for pod in pods)
        return dict(Counter(map(key, pods)))

    await eventually(tally, expected)


def starts(cluster):
    return len([w for w in cluster.operator_writes(verb="create", resource="pods") if w.granted])


async def drained(operator, reason, count):
    await eventually(lambda: operator.metric("gpupoold_drains_total", reason=reason), count)


async def test_one_gemma_workload_takes_two_l4_one_l40s_no_a100_and_one_b200(cluster, operator):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": restricted})
    gemma = await cluster.create(
        node("l4", 2, product="NVIDIA-L4"),
        node("l40s", 1, product="NVIDIA-L40S"),
        node("a100", 8, product=A100),
        node("b200", 1, product="NVIDIA-B200"),
        pool(),
        workload("gemma", 4, profile="gemma"),
    )
    await says(cluster, gemma, "spec.profile: there is no InferenceProfile 'gemma'")
    applied = await cluster.kubectl("apply", "-f", str(PROFILES))
    assert applied.returncode == 0, applied.stderr

    pods = await cluster.lent(3)
    cards = {
        p["spec"]["nodeName"]: int(engine_of(p)["resources"]["limits"][names.NVIDIA_GPU])
        for p in pods
    }
    assert cards == {"l4": 2, "l40s": 1, "b200": 1}
    for pod in pods:
        count, shown = cards[pod["spec"]["nodeName"]], pod["metadata"]["annotations"]
        assert f"--tensor-parallel-size={count}" in engine_of(pod)["args"]
        assert json.loads(shown["gpupoold.dev/allocation"])["gpus"] == count
        assert (shown["gpupoold.dev/profile"], shown["gpupoold.dev/qos"]) == ("gemma", "medium")
    miss = "needs compute capability 8.9; the newest idle card has 8.0"
    await reports(cluster, gemma, readyReplicas=3, unplaced=miss)

    # Neither a contradiction nor the loss of the profile touches what runs.
    await cluster.patch(gemma, spec={"gpus": 1})
    await says(cluster, gemma, "spec.gpus: cannot be set beside the allocations")
    await cluster.patch(gemma, spec={"gpus": None})
    await cluster.delete(shipped_profile("gemma"))
    await says(cluster, gemma, "there is no InferenceProfile 'gemma'")
    await cluster.create(shipped_profile("gemma"))
    await reports(cluster, gemma, updatedReplicas=3, unplaced=miss)
    assert names_of(await cluster.lent(3)) == names_of(pods)


async def test_requests_choose_the_smallest_card_or_slice_that_meets_them(cluster):
    mig = "nvidia.com/mig-3g.40gb"
    await cluster.create(
        node("t4", 1, product="Tesla-T4"),
        node("l4", 1, product="NVIDIA-L4"),
        node("novel", 1, product="NVIDIA-X9"),
        node("h100", 1),
        node("sliced", 1, product=A100, resource=mig, labels={f"{mig}.memory": "40192"}),
        pool(),
        pool("slices", resourceName=mig),
    )
    await cluster.operator(overlay={"operator": {"cards": [{"product": "X9", "tflops": 5000}]}})

    async def placed(name, **spec):
        await cluster.create(workload(name, **spec))
        (pod,) = await cluster.lent(1, workload=name)
        return pod

    pod = await placed("halved", resources={"vram": {"limit": "20096Mi"}, "tflops": {"limit": 130}})
    assert pod["spec"]["nodeName"] == "sliced"
    assert "--gpu-memory-utilization=0.5" in engine_of(pod)["args"]
    for expected, spec in {
        "novel": {"resources": {"tflops": {"request": 4000}}},
        "h100": {"gpuModel": "H100", "vendor": "NVIDIA"},
    }.items():
        assert (await placed(expected, **spec))["spec"]["nodeName"] == expected
    large = await cluster.create(workload("large", allocations=[{"gpus": 1, "minVRAM": "43400Mi"}]))
    await reports(
        cluster, large, unplaced="needs 43400Mi a card; the largest idle card has 23034Mi"
    )


async def test_equals_share_fairly_and_a_higher_qos_displaces_without_flapping(cluster):
    first, second = workload("first", 6, qos="low"), workload("second", 6, qos="low")
    await cluster.create(node("a", 6), pool(), first)
    operator = await cluster.operator()
    await settles(cluster, {"first": 6})
    await cluster.create(second)
    await settles(cluster, {"first": 3, "second": 3})
    await drained(operator, "Displaced", 3)

    # Five GPUs cannot be shared evenly, which must not make the two take turns.
    await cluster.create(workload("urgent", 1, qos="critical"))
    (urgent,) = await cluster.lent(1, workload="urgent")
    assert urgent["spec"]["priorityClassName"] == "gpupoold-critical"
    await drained(operator, "Displaced", 4)
    before = await cluster.lent(6)
    await operator.restart()
    for each in (first, second):
        await cluster.patch(each, spec={"replicas": 7})
        await reports(cluster, each, desiredReplicas=7, unplaced="no GPU is free to lend")
    assert names_of(await cluster.lent(6)) == names_of(before)

    # The newest borrower would be the first victim, were it not for its QoS.
    await cluster.running(await cluster.create(tenant("job", 3, preempts=False)))
    await settles(cluster, {"first": 1, "second": 1, "urgent": 1})
    assert names_of(await cluster.borrowers(workload="urgent")) == names_of([urgent])


def version(pod):
    return engine_of(pod)["args"][-1]


async def test_a_changed_spec_is_held_to_the_enabled_replicas_until_they_are_raised(cluster):
    chat = await cluster.create(node("a", 4), pool(), workload("chat", 4, args=["--seed=1"]))
    operator = await cluster.operator()
    await cluster.lent(4)
    await says(cluster, chat, "--seed=1")
    await cluster.patch(chat, spec={"args": ["--seed=2"], "rollout": {"enabledReplicas": 1}})
    await settles(cluster, {"--seed=1": 3, "--seed=2": 1}, version)

    # A replica that is lost comes back as it was, even under an operator that never saw it start.
    await operator.restart()
    old = next(pod for pod in await cluster.borrowers() if version(pod) == "--seed=1")
    await cluster.delete(old)
    await cluster.gone(old)
    await settles(cluster, {"--seed=1": 3, "--seed=2": 1}, version)
    await reports(cluster, chat, readyReplicas=4, updatedReplicas=1)

    await cluster.patch(chat, spec={"rollout": {"enabledReplicas": 4}})
    await settles(cluster, {"--seed=2": 4}, version)
    await drained(operator, "SpecChanged", 3)

    def verbs():
        return [w.verb for w in cluster.operator_writes(resource="pods") if w.granted]

    await eventually(lambda: verbs()[-6:], ["delete", "create"] * 3)  # one at a time


async def test_a_rollout_halts_at_its_first_failure_and_resumes_with_a_good_spec(cluster, operator):
    chat = await cluster.create(node("a", 3), pool(), workload("chat", 3, args=["--seed=1"]))
    before = await cluster.lent(3)
    await says(cluster, chat, "--seed=1")
    await cluster.patch(chat, spec={"env": [{"name": BEHAVIOUR, "value": "crashes"}]})
    await says(cluster, chat, "CUDA out of memory")
    await eventually(lambda: starts(cluster) >= 5)  # the failure was acted on, and a try followed
    assert len(names_of(before) & names_of(await cluster.borrowers())) == 2
    await drained(operator, "SpecChanged", 1)

    await cluster.patch(chat, spec={"env": None, "args": ["--seed=2"]})
    await settles(cluster, {"--seed=2": 3}, version)


async def test_replicas_follow_the_load_and_the_scale_subresource(cluster, operator):
    cluster.kubelets.engines = lambda pod: SimulatedEngine(
        pod.metadata.annotations[names.MODEL], tokens_per_second=0.01
    )
    scaled = workload("scaled", 5, autoscaling={"targetRequests": 2})
    advised = workload("advised", 2, autoscaling={"mode": "recommend"})
    await cluster.create(node("a"), pool(), scaled, advised)
    (pod,) = await cluster.lent(1, workload="scaled")

    url = f"http://{pod['status']['podIP']}:8000/v1/completions"
    body = {"model": "sandbox/scaled", "prompt": "Hello", "max_tokens": 100, "stream": True}
    async with aiohttp.ClientSession() as session:
        streams = await asyncio.gather(*(session.post(url, json=body) for _ in range(6)))
        await reports(cluster, scaled, recommendedReplicas=3, readyReplicas=3)
        await reports(cluster, advised, recommendedReplicas=1, readyReplicas=2)
        for stream in streams:
            stream.close()

    # What an HPA or KEDA does: read the scale, find the pods by its selector, and write it.
    path = f"/apis/{names.WORKLOAD_API}/namespaces/{NAMESPACE}/inferenceworkloads/advised/scale"
    scale = await cluster.client.get(path)
    selected = await cluster.items("v1", "Pod", labelSelector=scale["status"]["selector"])
    assert len(selected) == scale["status"]["replicas"] == 2
    await cluster.client.patch(path, {"spec": {"replicas": 1}})
    await settles(cluster, {"scaled": 3, "advised": 1})
    await drained(operator, "ScaleDown", 1)


async def test_a_missing_secret_starts_nothing_and_stops_nothing(cluster, operator):
    gated = pool(hfTokenSecretRef={"name": "hf", "key": "token"})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hf"}}
    chat = await cluster.create(node("a"), gated, workload("chat", 1))
    await says(cluster, gated, "there is no Secret 'hf'")
    await says(cluster, chat, "there is no Secret 'hf'")
    await cluster.create({**secret, "stringData": {"other": "hf_hush"}})
    await says(cluster, gated, "has no value for 'token'")
    assert not starts(cluster)
    await cluster.patch(secret, stringData={"token": "hf_hush"})
    before = await cluster.lent(1)

    await cluster.patch(gated, spec={"hfTokenSecretRef": {"name": "gone"}})
    await says(cluster, gated, "there is no Secret 'gone'")
    await cluster.patch(chat, spec={"replicas": 2})
    await reports(cluster, chat, desiredReplicas=2, readyReplicas=1)
    assert names_of(await cluster.borrowers()) == names_of(before)
    assert "hf_hush" not in operator.output + json.dumps(before)


async def test_a_model_returns_to_the_node_that_has_its_weights(cluster, operator):
    chat = await cluster.create(node("m", 1), pool(cache={"enabled": True}), workload("chat"))
    await reports(cluster, chat, readyReplicas=1)
    await cluster.patch(chat, spec={"replicas": 0})
    await cluster.lent(0)
    await cluster.create(node("a", 1), node("z", 1))
    await reports(cluster, pool(), gpus=3, lent=0)
    await cluster.patch(chat, spec={"replicas": 1})
    (pod,) = await cluster.lent(1)
    assert pod["spec"]["nodeName"] == "m"
