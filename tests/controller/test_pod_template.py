"""`spec.podTemplate` through `gpupoold run`, admission and the scheduler."""

import json

from tests.support import NAMESPACE, eventually, node, pool, tenant, workload
from tests.support.storage import ZONE, bound_pair
from tests.support.templates import (
    OF_POOL,
    OF_WORKLOAD,
    RDMA,
    affinity,
    claim_volume,
    limits,
    sidecar,
    template,
)


def namespaced(kind, name, **fields):
    metadata = {"name": name, "namespace": NAMESPACE}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


async def says(cluster, manifest, words):
    async def check():
        assert words in json.dumps(await cluster.status(manifest))
        return True

    await eventually(check)


async def test_a_borrower_gets_both_templates_and_gives_its_device_to_a_tenant(cluster, operator):
    chat = workload(podTemplate=OF_WORKLOAD)
    nodes = node("a", 2), node("b", 2, allocatable={RDMA: "1"})
    await cluster.create(*nodes, pool(podTemplate=OF_POOL), chat)
    await cluster.lent(1, node="b")
    (pod,) = await cluster.borrowers()
    assert [each["name"] for each in pod["spec"]["initContainers"]] == ["agent", "fetch", "logs"]
    assert [each["name"] for each in pod["spec"]["imagePullSecrets"]] == ["registry", "team"]
    await says(cluster, chat, '"stableSpec"')

    job = tenant("job", 0, preempts=False)
    job["spec"]["containers"][0]["resources"] = {"limits": {RDMA: "1"}}
    await cluster.running(await cluster.create(job))
    await says(cluster, chat, f"needs a node with 1 of {RDMA}")
    assert len(cluster.drains()) == 1


async def test_a_cpu_limit_lets_a_pool_lend_under_a_limit_range(cluster, operator):
    rule = {
        "type": "Container",
        "default": {"cpu": "500m"},
        "max": {"cpu": "4"},
        "min": {"memory": "128Mi"},
    }
    ours, chat = pool(cache={"enabled": True}), workload(gpus=4)
    await cluster.create(namespaced("LimitRange", "usual", spec={"limits": [rule]}))
    await cluster.create(node("a", 4), ours, chat)
    await says(cluster, chat, "must be less than or equal to cpu limit")
    await says(cluster, chat, "in spec.podTemplate, set resources")

    await cluster.patch(ours, spec={"podTemplate": template(limits(cpu=4))})
    await cluster.lent(1)


async def test_a_runtime_class_and_a_claim_narrow_the_choice_of_node(cluster, operator):
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "boxed"},
        "handler": "boxed",
        "overhead": {"podFixed": {"cpu": "1"}},
        "scheduling": {"nodeSelector": {"boxed": "yes"}},
    }
    await cluster.create(
        runtime,
        node("a", 2, labels={ZONE: "west"}),
        node("b", 2, labels={ZONE: "east", "boxed": "yes"}),
        node("c", 2, labels={ZONE: "west", "boxed": "yes"}, allocatable={"cpu": "5"}),
        pool(
            podTemplate=template(runtimeClassName="boxed", affinity=affinity(ZONE, "west", "east"))
        ),
    )
    chat = await cluster.create(
        workload(replicas=2, podTemplate=template(volumes=[claim_volume("models")]))
    )
    await says(cluster, chat, "needs PersistentVolumeClaim models; one is missing")

    await cluster.create(*bound_pair("models", (ZONE, "west"), NAMESPACE))
    await cluster.lent(1, node="c")
    await says(cluster, chat, "lack the CPU")
    assert len(cluster.operator_writes(verb="create", resource="pods")) == 1


async def test_env_from_cannot_hand_a_container_other_gpus(cluster, operator):
    settings = namespaced("ConfigMap", "settings", data={"VISIBLE_DEVICES": "all"})
    source = {"configMapRef": {"name": "settings"}, "prefix": "NVIDIA_"}
    chat = workload(podTemplate=template({"envFrom": [source]}))
    await cluster.create(node("a", 2), settings, pool(), chat)
    await says(cluster, chat, "gpupoold refused the pod: envFrom of container engine")
    await says(cluster, chat, "ConfigMap 'settings' would set NVIDIA_VISIBLE_DEVICES")

    logs = sidecar("logs", envFrom=[source | {"prefix": "AMD_"}])
    await cluster.patch(chat, spec={"podTemplate": template(containers=[], initContainers=[logs])})
    await says(cluster, chat, "logs: ConfigMap 'settings' would set AMD_VISIBLE_DEVICES")
    assert await cluster.borrowers() == []

    source = {"configMapRef": {"name": "settings"}}
    await cluster.patch(
        chat, spec={"podTemplate": template({"envFrom": [source]}, initContainers=[])}
    )
    await cluster.lent(1)


async def test_a_misspelt_field_is_refused_in_status_and_drains_nothing(cluster, operator):
    ours, chat = pool(), workload()
    await cluster.create(node("a", 2), ours, chat)
    await cluster.lent(1)
    refusal = "spec.podTemplate.spec.nodeSelecter: unknown field (did you mean nodeSelector?)"
    for each in (ours, chat):
        await cluster.patch(each, spec={"podTemplate": template(nodeSelecter={"a": "b"})})
        await says(cluster, each, refusal)
    assert cluster.drains() == []
