"""Nodes whose free GPUs are not free, or are needed by their vendor's operator."""

import pytest

from gpupoold.api.records import Shape, Tenant
from gpupoold.policy.state import sharing
from gpupoold.policy.state.nodes import skip_reason
from tests.support.workloads import node_record, pool_record
from tests.support.world import World

GPU, AMD, INTEL = "nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915"
MIG = "nvidia.com/mig-1g.10gb"
TYPE, COUNT = "node.kubernetes.io/instance-type", "nvidia.com/gpu.count"
KARPENTER = "karpenter.k8s.aws/instance-gpu-count"
MIG_SINGLE = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", COUNT: "56"}
AMD_COUNT = {"amd.com/gpu.vram": "192G", "beta.amd.com/gpu.vram.192G": "8"}


def why(offered=8, resource=GPU, *, beside=(), holds=(), pool=(), **fields):
    """For a node that has only the labels given."""
    allocatable = {name: str(n) for name, n in {resource: offered, **dict(beside)}.items()}
    node = node_record(gpus=0, allocatable=allocatable, **fields)
    tenant = Tenant("uid", "job", Shape({"cpu": 1000, **dict.fromkeys(holds, 1)}), node.name)
    return str(skip_reason(pool_record(resourceName=resource, **dict(pool)), node, [tenant]) or "")


@pytest.mark.parametrize(
    ("annotation", "layer"),
    [
        ("hami.io/node-amd-register", "HAMi"),
        ("hami.io/node-dcu-register", "HAMi"),
        ("hami.io/node-register-Ascend910B", "HAMi"),
        ("hami.io/node-register-xpu", "HAMi"),
        ("4pd.io/node-nvidia-register", "HAMi"),
        ("volcano.sh/node-vgpu-register", "Volcano vGPU"),
    ],
)
def test_a_layer_that_registers_cards_of_any_vendor_is_seen(annotation, layer):
    assert why(10, AMD, annotations={annotation: "[]"}) == f"its GPUs are shared ({layer})"


def test_other_annotations_of_those_projects_are_no_sign():
    keys = "hami.io/node-handshake", "hami.io/mutex.lock", "volcano.sh/oversubscription-cpu"
    assert why(annotations=dict.fromkeys(keys, "1")) == ""


@pytest.mark.parametrize(
    ("resource", "layer"),
    [
        ("nvidia.com/mig-1g.5gb.shared", "time-slicing"),
        ("nvidia.com/gpu-10gb", "nos"),
        ("nvidia.com/gpumem", "HAMi"),
        ("volcano.sh/vgpu-memory", "Volcano vGPU"),
        ("volcano.sh/gpu-memory", "Volcano GPU sharing"),
        ("volcano.sh/gpu-mem.128Mi", "Volcano GPU sharing"),
        ("aliyun.com/gpu-mem", "Alibaba"),
        ("tke.cloud.tencent.com/qgpu-core", "Tencent"),
        ("tencent.com/vcuda-core", "Tencent"),
        ("koordinator.sh/gpu-memory-ratio", "Koordinator"),
        ("baidu.com/v100_cgpu_memory", "Baidu"),
        ("vke.volcengine.com/mgpu-core", "Volcengine"),
    ],
)
def test_a_layers_resource_is_a_sign_when_it_is_offered_or_held(resource, layer):
    assert layer in why(beside={resource: 100})
    assert resource in why(beside={resource: 0}, holds=[resource, GPU])
    assert why(beside={resource: 0}) == ""  # what the kubelet leaves once the layer is removed


def test_a_pool_cannot_lend_a_layers_own_resource():
    assert "Alibaba" in why(16, "aliyun.com/gpu-mem")
    assert "Cambricon" in why(8, "cambricon.com/mlu", beside={"cambricon.com/mlu.smlu.vcore": 800})


def test_a_layer_for_one_vendors_cards_does_not_withhold_anothers():
    shares = {"gpu.intel.com/millicores": 1000}
    assert "Intel" in why(1, INTEL, beside=shares)
    assert why(beside=shares, holds=[INTEL, *shares]) == ""


@pytest.mark.parametrize(
    ("offered", "resource", "labels", "accounts"),
    [
        (16, GPU, {COUNT: "8"}, COUNT),
        (112, GPU, MIG_SINGLE, COUNT),
        (14, MIG, {f"{MIG}.count": "7"}, f"{MIG}.count"),
        (4, GPU, {KARPENTER: "1"}, KARPENTER),
        (4, GPU, {KARPENTER: "1", COUNT: "4"}, KARPENTER),
        (2, GPU, {"eks.amazonaws.com/instance-gpu-count": "1"}, "eks.amazonaws.com"),
        (2, GPU, {"karpenter.azure.com/sku-gpu-count": "1"}, "karpenter.azure.com"),
        (10, GPU, {TYPE: "g5.2xlarge"}, TYPE),
        (8, GPU, {TYPE: "g6e.12xlarge"}, TYPE),
        (2, GPU, {TYPE: "g6f.xlarge"}, TYPE),
        (56, GPU, {TYPE: "p4d.24xlarge"}, TYPE),
        (7, GPU, {TYPE: "Standard_NC24ads_A100_v4"}, TYPE),
        (80, AMD, AMD_COUNT, "beta.amd.com"),
        (10, INTEL, {"gpu.intel.com/device.count": "1"}, "gpu.intel.com"),
    ],
)
def test_more_gpus_than_the_labels_count_are_not_lent(offered, resource, labels, accounts):
    expected = f"it offers {offered} of {resource}, more than {accounts}"
    assert why(offered, resource, labels=labels).startswith(expected)


@pytest.mark.parametrize(
    ("offered", "resource", "labels"),
    [
        pytest.param(7, GPU, {COUNT: "8", KARPENTER: "8"}, id="a card has failed"),
        pytest.param(0, GPU, {COUNT: "8"}, id="the device plugin restarts"),
        pytest.param(56, GPU, {**MIG_SINGLE, KARPENTER: "8"}, id="MIG single"),
        pytest.param(7, MIG, {COUNT: "1", KARPENTER: "1", TYPE: "p5.4xlarge"}, id="MIG mixed"),
        pytest.param(
            7, GPU, {"cloud.google.com/gke-gpu-partition-size": "1g.5gb", COUNT: "1"}, id="GKE MIG"
        ),
        pytest.param(
            64, AMD, {**AMD_COUNT, "amd.com/compute-memory-partition": "cpx_nps4"}, id="CPX"
        ),
        pytest.param(1, GPU, {KARPENTER: "0", TYPE: "g6f.large"}, id="a fraction"),
        pytest.param(8, GPU, {TYPE: "g4dn.metal"}, id="as many as its type has"),
        pytest.param(16, GPU, {TYPE: "p2.16xlarge"}, id="an unknown type"),
        pytest.param(8, GPU, {COUNT: "many"}, id="no number"),
    ],
)
def test_a_count_that_adds_up_is_lent(offered, resource, labels):
    assert why(offered, resource, labels=labels) == ""


@pytest.mark.parametrize(
    ("resource", "held"),
    [
        (GPU, "example.com/gpu-share"),
        (GPU, "aliyun.com/gpu"),
        (GPU, "nvidia.com/GA102GL_A10"),
        (GPU, "nvidia.com/GRID_T4-1Q"),
        (GPU, "nvidia.com/pgpu"),
        (GPU, "nvidia.com/a100"),
        (GPU, "deviceclass.resource.kubernetes.io/gpu.nvidia.com"),
        ("example.com/card", GPU),
        ("aws.amazon.com/neuron", "aws.amazon.com/neuroncore"),
    ],
)
def test_a_tenant_that_holds_cards_through_another_resource_closes_its_node(resource, held):
    expected = f"a tenant holds GPUs on it through {held}, which the pool does not count"
    assert why(8, resource, holds=[held]) == expected


@pytest.mark.parametrize(
    ("resource", "holds"),
    [
        (GPU, [GPU]),
        (GPU, ["hugepages-2Mi", "vpc.amazonaws.com/efa", "rdma/gpu_shared", "nvidia.com/hostdev"]),
        (GPU, ["networking.gke.io.networks/gpu-0", "koordinator.sh/rdma", "openshift.io/gpu_nic"]),
        (GPU, ["devices.kubevirt.io/kvm", "smarter-devices/fuse", "example.com/l4-balancer"]),
        (GPU, [GPU, "openshift.io/gpu0_ib"]),
        (GPU, [MIG]),
        (GPU, [AMD, INTEL]),
        (MIG, [GPU, "nvidia.com/mig-3g.40gb", f"{MIG}.me"]),
        ("amd.com/spx_nps1", ["amd.com/cpx_nps1", "amd.com/vnic"]),
        (INTEL, ["gpu.intel.com/i915_monitoring"]),
    ],
)
def test_other_devices_and_other_cards_leave_the_node_open(resource, holds):
    assert why(8, resource, beside=dict.fromkeys(holds, 8), holds=holds) == ""


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("ack.node.gpu.schedule", "core_mem", "Alibaba"),
        ("nos.nebuly.com/gpu-partitioning", "mps", "nos"),
        ("nvidia.com/mig.config.state", "pending", "reconfigured"),
        ("nvidia.com/mig.config.state", "rebooting", "reconfigured"),
        ("nvidia.com/mig.config.state", "failed", "mig.config.state=failed"),
        ("nvidia.com/vgpu.config.state", "pending", "reconfigured"),
        ("dcm.amd.com/gpu-config-profile-state", "failure", "reconfigured"),
        ("nvidia.com/gpu.deploy.device-plugin", "paused-for-mig-change", "reconfigured"),
        ("nvidia.com/gpu.deploy.device-plugin", "own_paused-for-driver-upgrade", "reconfigured"),
        ("nvidia.com/gpu.workload.config", "vm-passthrough", "virtual machines"),
    ],
)
def test_a_label_says_that_the_cards_are_shared_or_needed(key, value, expected):
    assert expected in why(labels={key: value})


def test_resources_that_a_nodes_tenants_made_up_are_not_judged_again_at_each_count():
    node, pool = node_record(), pool_record()
    shapes = (Shape({f"nvidia.com/x{pod}-{n}": 1 for n in range(60)}) for pod in range(20))
    tenants = [Tenant("uid", "job", shape, node.name) for shape in shapes]
    assert skip_reason(pool, node, tenants) is None
    judged = sharing._layer.cache_info().misses
    assert skip_reason(pool, node, tenants) is None
    assert sharing._layer.cache_info().misses - judged <= len(node.allocatable)


def test_the_labels_of_a_node_at_rest_are_no_sign():
    labels = {
        "ack.node.gpu.schedule": "default",
        "nvidia.com/mig.config": "all-disabled",
        "nvidia.com/mig.config.state": "success",
        "nvidia.com/gpu.deploy.device-plugin": "true",
        "nvidia.com/gpu.deploy.nvsm": "paused-for-mig-change",
        "nvidia.com/gpu.workload.config": "container",
        "nvidia.com/vgpu.present": "true",
    }
    assert why(labels=labels) == ""


@pytest.mark.parametrize("key", ["amd-dcm", "amd-gpu-driver-upgrade", "amd-gpu-unhealthy"])
def test_amds_operator_gets_its_node_from_a_pool_that_tolerates_everything(key):
    taints = [{"key": key, "effect": "NoSchedule"}]
    assert key in why(8, AMD, taints=taints, pool={"tolerations": [{"operator": "Exists"}]})


def test_borrowers_leave_for_a_mig_change_and_return_only_when_it_has_succeeded():
    def state(value):
        return world.change("a", labels={"nvidia.com/mig.config.state": value})

    world = World(a=2).pool().workload("chat", 2).settle()
    assert state("pending").think() == ["NodeUnavailable"] * 2
    assert state("failed").settle(600).lent() == 0
    assert state("success").settle(600).lent() == 2
