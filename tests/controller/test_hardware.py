"""Nodes and GPUs of every kind, against `gpupoold run` and a real API server."""

from collections import Counter

from gpupoold.sandbox import devices
from gpupoold.sandbox.objects import priority_class
from tests.support import dra, eventually, node, pool, tenant, workload
from tests.support import scheduler_objects as o
from tests.support.schedulers import drained

MIG = "nvidia.com/mig-3g.40gb"
AMD = "amd.com/gpu"


async def reasons(cluster):
    notes = (await cluster.status(pool())).get("nodes", [])
    return {each["name"]: each["message"] for each in notes if each["reason"] == "Skipped"}


async def test_borrowers_leave_a_node_that_becomes_shared_or_doomed_and_status_says_why(cluster):
    def labelled(key, value):
        return {"metadata": {"labels": {key: value}}}

    def tainted(key):
        return {"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}

    changes = {
        "time-slicing": labelled("nvidia.com/gpu.replicas", "4"),
        "mps": labelled("nvidia.com/gpu.sharing-strategy", "mps"),
        "hami": {"metadata": {"annotations": {"hami.io/node-nvidia-register": "GPU-0,10,81559"}}},
        "cluster-autoscaler": tainted("ToBeDeletedByClusterAutoscaler"),
        "karpenter": tainted("karpenter.sh/disrupted"),
    }
    arrivals = {
        "dra": devices.claim("gpu", devices.request()),
        "tensorfusion": o.fusion_pod("worker", nodeName="tensorfusion"),
    }
    doomed = [*changes, *arrivals]
    await cluster.create(*(node(name, 1) for name in (*doomed, "plain")))
    await cluster.create(pool(), workload("chat", 20))
    operator = await cluster.operator()
    await cluster.lent(len(doomed) + 1)

    for name, change in changes.items():
        await cluster.patch(node(name), **change)
    await cluster.create(*arrivals.values())
    await cluster.patch(arrivals["dra"], status=dra.allocated("dra"))
    [left] = await cluster.lent(1)
    assert left["spec"]["nodeName"] == "plain"
    await eventually(lambda: operator.metric("gpupoold_drains_total", reason="NodeUnavailable"), 7)

    async def explained():
        return [name for name, why in (await reasons(cluster)).items() if name in why.lower()]

    await eventually(explained, sorted(doomed))
    await cluster.delete(arrivals["tensorfusion"])
    await cluster.lent(1, node="tensorfusion")


async def test_only_cards_that_are_known_to_be_whole_and_free_are_lent(cluster):
    aws = "karpenter.k8s.aws/instance-gpu"

    def l4(name, offered, mib):
        labels = {f"{aws}-name": "l4", f"{aws}-count": "1", f"{aws}-memory": mib}
        return node(name, 0, allocatable={o.GPU: offered}, labels=labels)

    mi300x = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"}
    hami = {"hami.io/node-amd-register": "[]"}
    await cluster.create(
        node("amd", 1, resource=AMD, labels=mi300x),
        node("hami", 10, resource=AMD, labels=mi300x, annotations=hami),
        l4("whole", "1", "22888"),
        l4("quarter", "1", "5722"),
        l4("replicated", "4", "22888"),
        node("mig", 1, labels={"nvidia.com/mig.config.state": "pending"}),
        node("held", 1, allocatable={"example.com/gpu-share": "10"}),
        tenant("sharer", 1, resource="example.com/gpu-share", nodeName="held"),
        pool(),
        pool("instinct", resourceName=AMD, nodeSelector={"nvidia.com/gpu.product": "MI300X"}),
        workload("chat", 20, allocations=[{"gpus": 1, "minVRAM": "20Gi"}]),
    )
    await cluster.operator()
    assert {each["spec"]["nodeName"] for each in await cluster.lent(2)} == {"amd", "whole"}
    assert set(await eventually(lambda: reasons(cluster))) == {"hami", "held", "mig", "replicated"}

    await cluster.patch(
        node("mig"), metadata={"labels": {"nvidia.com/mig.config.state": "success"}}
    )
    assert {each["spec"]["nodeName"] for each in await cluster.lent(3)} == {"amd", "whole", "mig"}


async def test_amd_cards_mig_slices_and_cloud_nodes_are_lent_and_given_back(cluster):
    def cloud(name, labels):
        bare = node(name, 0, allocatable={o.GPU: "2"}, labels=labels)
        return bare | {"spec": {"taints": [{"key": o.GPU, "value": name, "effect": "NoSchedule"}]}}

    instance = "node.kubernetes.io/instance-type"
    resources = {"amd": AMD, "mig": MIG, "gke": o.GPU, "eks": o.GPU, "aks": o.GPU}
    await cluster.create(
        node("amd", 2, resource=AMD, labels={"amd.com/gpu.vram": "192G"}),
        node("mig", 2, resource=MIG, labels={f"{MIG}.memory": "40192"}),
        cloud("gke", {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}),
        cloud("eks", {instance: "p5.48xlarge"}),
        cloud("aks", {instance: "Standard_ND96isr_H100_v5"}),
        cloud("small", {"cloud.google.com/gke-accelerator": "nvidia-l4"}),
        *(pool(f"pool-{n}", resourceName=name) for n, name in enumerate((AMD, MIG, o.GPU))),
        workload("chat", 20, allocations=[{"gpus": 1, "minVRAM": "30Gi"}]),
    )
    await cluster.operator()
    lent = await cluster.lent(10)
    assert Counter(each["spec"]["nodeName"] for each in lent) == dict.fromkeys(resources, 2)

    for name, resource in resources.items():
        here = {"kubernetes.io/hostname": name}
        job = tenant(name, 1, preempts=False, resource=resource, nodeSelector=here)
        await cluster.create(job)
    for name in resources:
        await cluster.running(tenant(name))
    await eventually(lambda: drained(cluster), dict.fromkeys(resources, 1))


async def test_a_large_cluster_with_tenants_of_mixed_priority_is_warned_of_sampling(cluster):
    await cluster.create(*(node(f"n{index}", 1) for index in range(100)))
    await cluster.create(pool(), priority_class("urgent", 1000), tenant("low", nodeName="n0"))
    high = await cluster.create(tenant("high", nodeName="n1", priorityClassName="urgent"))
    await cluster.operator()

    async def safe(field="status"):
        return (await cluster.condition(pool(), "PreemptionSafe"))[field]

    assert await eventually(safe) == "True"
    await cluster.create(node("one-more", 1))
    await eventually(safe, "False")
    assert "minCandidateNodesPercentage: 100" in await safe("message")
    await cluster.delete(high)
    await eventually(safe, "True")
