"""What a node's labels vouch for. Names and sizes are as drivers and clouds report them."""

import pytest

from gpupoold.api.records import Node, Requirement
from gpupoold.policy.cards import CARDS, MIB, Card, hardware, identify, is_model
from gpupoold.policy.lending.sizing import Miss, Sizer
from gpupoold.policy.state.selection import PRODUCT, meets
from tests.support.workloads import pool_record, resolved

GPU, AMD = "nvidia.com/gpu", "amd.com/gpu"
TYPE, GKE = "node.kubernetes.io/instance-type", "cloud.google.com/gke-accelerator"
AWS_NAME, AWS_MEMORY = (f"karpenter.k8s.aws/instance-gpu-{fact}" for fact in ("name", "memory"))
QUARTER_L4 = {AWS_NAME: "l4", AWS_MEMORY: "5722"}
CPX = {"amd.com/compute-memory-partition": "cpx_nps4"}
RTX_PRO = "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition"


def nvidia(product, mib):
    return {PRODUCT: product, "nvidia.com/gpu.memory": str(mib)}


def amd(product="AMD_Instinct_MI300X_OAM", vram="192G"):
    return {"amd.com/gpu.product-name": product, "amd.com/gpu.vram": vram}


def facts(labels, resource=GPU, cards=()):
    """MiB and TFLOPS."""
    device = identify(labels, resource, (*cards, *CARDS))
    return device.vram and device.vram // MIB, device.tflops and int(device.tflops)


def miss(labels, **fields):
    size = Sizer().size(resolved(**fields), pool_record(), Node("n", {GPU: 1}, labels))
    return str(size.cause) if isinstance(size, Miss) else ""


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (QUARTER_L4, (5722, 30)),
        ({**QUARTER_L4, TYPE: "g6f.2xlarge"}, (5722, 30)),
        ({**QUARTER_L4, **nvidia("NVIDIA-L4", 23034)}, (5722, 30)),
        ({AWS_NAME: "l4", TYPE: "g6f.4xlarge"}, (11517, 60)),
        ({TYPE: "g6f.large", "eks.amazonaws.com/instance-gpu-memory": "2861"}, (2861, 15)),
        ({GKE: "nvidia-rtx-pro-6000", TYPE: "g4-standard-12"}, (24471, 125)),
        ({TYPE: "Standard_NV6ads_A10_v5"}, (3838, 20)),
        (nvidia("NVIDIA-L4", 5722), (5722, 30)),
        (nvidia("NVIDIA-A10-4Q", 4096), (4096, 20)),
        (nvidia("GRID-T4-8C", 8192), (8192, 32)),
        (nvidia("NVIDIA-RTX6000-Ada-12Q", 12288), (12288, 91)),
        (nvidia("NVIDIA-GB200-1-24C", 23552), (23552, 312)),
        (nvidia("GRID-A100D-20C", 20480), (20480, None)),
        (nvidia("NVIDIA-H100-20C", 20480), (20480, None)),
        (nvidia(f"{RTX_PRO}-MIG-1g.24gb", 24192), (24192, 125)),
    ],
)
def test_a_part_of_a_card_has_only_its_part(labels, expected):
    assert facts(labels) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({AWS_NAME: "l4", AWS_MEMORY: "22888", TYPE: "g6.xlarge"}, (23034, 121)),
        pytest.param({AWS_NAME: "l4", AWS_MEMORY: "91553"}, (23034, 121), id="four cards' total"),
        ({AWS_NAME: "a100", AWS_MEMORY: "81920", TYPE: "p4de.24xlarge"}, (81920, 312)),
        ({AWS_NAME: "rtx-pro-server-6000", AWS_MEMORY: "98304"}, (97887, 500)),
        ({GKE: "nvidia-rtx-pro-6000", TYPE: "g4-standard-48"}, (97887, 500)),
        ({TYPE: "p6-b300.48xlarge"}, (275040, 2250)),
        ({AWS_NAME: "b200"}, (183359, 2250)),
        ({AWS_NAME: "b200", TYPE: "p6e-gb200.36xlarge"}, (189471, 2500)),
        ({TYPE: "Standard_NC80adis_H100_v5"}, (95830, 835)),
        (nvidia("Tesla-T4", 15109), (15109, 65)),
        (nvidia("Tesla-V100-SXM2-32GB", 32768), (32768, 125)),
        (nvidia("NVIDIA-A10-24Q", 24512), (24512, 125)),
        (nvidia("NVIDIA-GH200-480GB", 97871), (97871, 989)),
        (nvidia("NVIDIA-H20-3e", 143771), (143771, 148)),
        (nvidia("NVIDIA-B300-SXM6-AC", 275040), (275040, 2250)),
        (nvidia("NVIDIA-GeForce-RTX-4090", 24564), (24564, 165)),
        (nvidia("NVIDIA-RTX-6000-Ada-Generation", 46068), (46068, 364)),
        (nvidia("NVIDIA-RTX-PRO-6000-Blackwell-Workstation-Edition", 97887), (97887, 503)),
        (nvidia("NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition", 97887), (97887, 438)),
    ],
)
def test_a_whole_card_is_known(labels, expected):
    assert facts(labels) == expected


@pytest.mark.parametrize(
    ("labels", "resource", "expected"),
    [
        (amd("AMD_Instinct_MI300X_VF"), AMD, (196608, 1307)),
        (amd("AMD_Instinct_MI325_OAM", "256G"), AMD, (262144, 1307)),
        (amd("AMD_Instinct_MI355_OAM", "288G"), AMD, (294912, 2500)),
        (amd(vram="24G") | CPX, AMD, (24576, 163)),
        (amd(vram="24G"), "amd.com/cpx_nps4", (24576, 163)),
        (amd(), "amd.com/spx_nps1", (196608, 1307)),
    ],
)
def test_amds_cards_and_their_partitions_are_known(labels, resource, expected):
    assert facts(labels, resource) == expected


@pytest.mark.parametrize(
    ("labels", "resource"),
    [
        (amd() | CPX, AMD),
        ({TYPE: "Standard_ND96isr_MI300X_v5"} | CPX, AMD),
        (nvidia("NVIDIA-A10-4Q", 23028), GPU),
        (nvidia("NVIDIA-A100-SXM4-80GB-MIG-1g.10gb", 81920), GPU),
        (
            nvidia("A100-SXM4-40GB", 40960) | {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"},
            GPU,
        ),
        pytest.param(nvidia("A100-SXM4-40GB", 42505273344), GPU, id="in bytes"),
        pytest.param({AWS_NAME: "x9", AWS_MEMORY: "91553"}, GPU, id="perhaps a total"),
    ],
)
def test_memory_that_does_not_add_up_is_not_vouched_for(labels, resource):
    assert identify(labels, resource, CARDS).vram is None


@pytest.mark.parametrize(
    ("labels", "resource"),
    [
        ({TYPE: "p5.48xlarge", AWS_NAME: "t4"}, GPU),
        ({TYPE: "g4dn.xlarge"}, AMD),
        (
            nvidia("NVIDIA-L4", 23034) | {f"{GPU}.compute.major": "8", f"{GPU}.compute.minor": "9"},
            AMD,
        ),
    ],
)
def test_labels_that_disagree_or_are_of_another_vendors_card_vouch_for_nothing(labels, resource):
    device = identify(labels, resource, CARDS)
    assert (device.product, device.vram, device.capability, device.tflops) == ("", None, None, None)


def test_a_workload_that_needs_a_whole_l4_is_kept_off_a_quarter():
    assert miss(QUARTER_L4, resources={"vram": {"request": "20Gi"}}).endswith("has 5722Mi")
    assert miss(QUARTER_L4, resources={"tflops": {"request": 100}}).endswith("has 30")
    assert miss(QUARTER_L4, resources={"computePercent": {"request": 50}}).endswith("has 25%")
    assert "is a part of one" in miss(QUARTER_L4, gpuModel="L4")
    assert miss(QUARTER_L4, gpuModel="L4", resources={"vram": {"request": "4Gi"}}) == ""


def test_a_vgpu_is_used_by_a_workload_that_names_its_profile():
    assert "is a part of one" in miss(nvidia("NVIDIA-A10-4Q", 4096), gpuModel="A10")
    assert miss(nvidia("NVIDIA-A10-4Q", 4096), gpuModel="a10 4q") == ""


def test_a_vgpu_of_an_unknown_card_has_no_known_share_but_the_settings_can_give_its_speed():
    labels = nvidia("GRID-A100D-20C", 20480)
    assert "no label" in miss(labels, resources={"computePercent": {"request": 10}})
    assert facts(labels, cards=[Card("A100D-20C", 78)]) == (20480, 78)


def test_a_row_from_the_settings_names_an_instance_types_card_as_it_likes():
    ours = Card("House-Card", 60, 20000 * MIB, aliases=("g5.*",))
    assert facts({TYPE: "g5.xlarge", AWS_NAME: "a10g"}, cards=[ours]) == (20000, 60)


def test_a_quarter_and_a_whole_card_are_sized_apart():
    kinds = QUARTER_L4, {AWS_NAME: "l4", AWS_MEMORY: "22888"}, amd(), amd() | CPX
    assert len({hardware(Node("n", {GPU: 1}, labels), GPU) for labels in kinds}) == 4


@pytest.mark.parametrize(
    ("name", "product", "matches"),
    [
        ("MI300X", "AMD_Instinct_MI300X_OAM", True),
        ("AMD-Instinct-MI300X", "AMD_Instinct_MI300X_VF", True),
        ("mi325x", "AMD_Instinct_MI325_OAM", True),
        ("RTX 4090", "NVIDIA-GeForce-RTX-4090", True),
        ("rtx4090", "NVIDIA-GeForce-RTX-4090", True),
        ("h100_80gb", "NVIDIA-H100-80GB-HBM3", True),
        ("MI300", "AMD_Instinct_MI300X_OAM", False),
        ("MI250", "AMD_Instinct_MI250X", False),
        ("H200", "NVIDIA-GH200-480GB", False),
        ("H20", "NVIDIA-H200", False),
        ("-", "NVIDIA-L4", False),
    ],
)
def test_pools_and_workloads_name_a_card_however_it_is_spelled(name, product, matches):
    node = Node("n", {}, amd(product) if product.startswith("AMD") else {PRODUCT: product})
    assert meets(Requirement(PRODUCT, "In", (name,)), node) is is_model(product, name) is matches
