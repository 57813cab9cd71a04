import pytest

from gpupoold.api.records import Node, Shape, Taint, Tenant
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.policy.state.nodes import skip_reason
from gpupoold.policy.state.selection import PRODUCT, unmet

GPU = "nvidia.com/gpu"
UPGRADE = "nvidia.com/gpu-driver-upgrade-state"


def node(labels=(), allocatable=(), **more):
    return Node("n", {GPU: 8, **dict(allocatable)}, dict(labels), **more)


@pytest.mark.parametrize(
    ("selector", "labels", "expected"),
    [
        ({}, {}, True),
        ({"zone": "a"}, {"zone": "a", "rack": "1"}, True),
        ({"zone": "a", "rack": "2"}, {"zone": "a", "rack": "1"}, False),
        ({"zone": "a"}, {"zone": "eu-a"}, False),
        ({"gpu": ""}, {"gpu": ""}, True),
        ({"gpu": ""}, {}, False),
        ({PRODUCT: "B200"}, {PRODUCT: "NVIDIA-B200"}, True),
        ({PRODUCT: "B200"}, {PRODUCT: "NVIDIA-GB200"}, False),
        ({PRODUCT: "A10"}, {PRODUCT: "NVIDIA-A100-SXM4-80GB"}, False),
        ({PRODUCT: "H100-80GB"}, {PRODUCT: "NVIDIA-H100-80GB-HBM3"}, True),
        ({PRODUCT: "Tesla-T4"}, {PRODUCT: "Tesla-T4"}, True),
        ({PRODUCT: "H100"}, {}, False),
        ({PRODUCT: "L4"}, {"cloud.google.com/gke-accelerator": "nvidia-l4"}, True),
        ({PRODUCT: "L4"}, {"karpenter.k8s.aws/instance-gpu-name": "l40s"}, False),
    ],
)
def test_a_selector_is_equality_but_for_whole_tokens_of_the_product(selector, labels, expected):
    assert (unmet(PoolSpec(selector), node(labels)) is None) is expected


@pytest.mark.parametrize(
    ("skipped", "why"),
    [
        (node({"gpupoold.dev/lend": "false"}), "gpupoold.dev/lend=false"),
        (node({"gpupoold.dev/lend": "False"}), "labelled gpupoold.dev/lend=False"),
        (node({"gpupoold.dev/lend": "no"}), "labelled gpupoold.dev/lend=no"),
        (node({"gpupoold.dev/lend": "True"}), "labelled gpupoold.dev/lend=True"),
        (node({"gpupoold.dev/lend": ""}), "labelled gpupoold.dev/lend="),
        (node({"gpupoold.dev/paused": "true"}), "labelled gpupoold.dev/paused=true"),
        (
            node({"gpupoold.dev/lend": "true"}, annotations={"gpupoold.dev/lend": "\x1bno" * 999}),
            f"annotated gpupoold.dev/lend={' no' * 26} n...",
        ),
        (node({PRODUCT: "Tesla-T4-SHARED"}), "time-slicing"),
        (node({"nvidia.com/gpu.replicas": "4"}), "time-slicing"),
        (node({"nvidia.com/mig-1g.5gb.replicas": "2"}), "time-slicing"),
        (node(allocatable={"nvidia.com/gpu.shared": 32}), "time-slicing"),
        (node({"nvidia.com/gpu.sharing-strategy": "time-slicing"}), "time-slicing"),
        (node({"nvidia.com/gpu.sharing-strategy": "mps", "nvidia.com/gpu.replicas": "4"}), "MPS"),
        (node({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}), "time-slicing"),
        (node({"cloud.google.com/gke-gpu-sharing-strategy": "mps"}), "MPS"),
        (node(annotations={"hami.io/node-nvidia-register": ""}), "HAMi"),
        (node(allocatable={"volcano.sh/vgpu-number": 80}), "vGPU"),
        (node(cordoned=True), "cordoned"),
        (node(ready=False), "not ready"),
        (node(pressure="DiskPressure"), "DiskPressure"),
        (node(deleting=True), "deleted"),
        (node({UPGRADE: "cordon-required"}), "driver"),
        (node({UPGRADE: "upgrade-failed"}), "driver"),
        (node(taints=(Taint("ToBeDeletedByClusterAutoscaler", "NoSchedule"),)), "autoscaler"),
        (node(taints=(Taint("karpenter.sh/disrupted", "NoSchedule"),)), "Karpenter"),
    ],
)
def test_a_node_is_skipped_with_its_reason(skipped, why):
    assert why in str(skip_reason(GPUPool("p"), skipped, []))


@pytest.mark.parametrize(
    "fine",
    [
        node(),
        node({"gpupoold.dev/lend": "true", "gpupoold.dev/paused": "false"}),
        node({"nvidia.com/gpu.sharing-strategy": "none", "nvidia.com/gpu.replicas": "1"}),
        node({PRODUCT: "A100-SXM4-40GB-MIG-1g.5gb", "nvidia.com/mig.strategy": "single"}),
        node({"nvidia.com/mps.capable": "false"}),
        node({UPGRADE: "upgrade-required"}),
        node({UPGRADE: "upgrade-done"}),
        node(taints=(Taint("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule"),)),
    ],
)
def test_a_node_that_only_looks_doubtful_is_lent(fine):
    assert skip_reason(GPUPool("p"), fine, []) is None


@pytest.mark.parametrize(
    ("component", "why"), [("worker", "a TensorFusion worker holds GPUs on it"), ("hypervisor", "")]
)
def test_a_tenant_that_holds_cards_unseen_closes_its_node(component, why):
    shape = Shape({}, labels={"tensor-fusion.ai/component": component})
    tenant = Tenant("uid", "secret-project", shape, "n")
    assert str(skip_reason(GPUPool("p"), node(), [tenant]) or "") == why
