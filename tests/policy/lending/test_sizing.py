import pytest

from gpupoold.api.schema.convert import structure
from gpupoold.policy.cards import Card, hardware, product_of
from gpupoold.policy.lending.sizing import Miss, Sizer
from tests.support.workloads import node_record, pool_record, resolved, shipped_profile

GEMMA, LLAMA = (shipped_profile(name)["spec"] for name in ("gemma", "llama"))
T4, L4, L40S, B200 = "Tesla-T4", "NVIDIA-L4", "NVIDIA-L40S", "NVIDIA-B200"
A100, H100 = "NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-80GB-HBM3"
NO_DISCOVERY = dict.fromkeys(
    f"nvidia.com/gpu.{fact}" for fact in ("product", "memory", "compute.major", "compute.minor")
)
MI300X = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"}


def size(fields, product=H100, gpus=8, *, resource="nvidia.com/gpu", cards=(), **options):
    node = node_record(product, gpus, resource=resource, **options)
    return Sizer(cards).size(resolved(**fields), pool_record(resourceName=resource), node)


def outcome(*arguments, **options):
    result = size(*arguments, **options)
    return str(result.cause) if isinstance(result, Miss) else result.gpus


def on_slice(fields, profile, mib):
    resource = f"nvidia.com/mig-{profile}"
    labels = {f"{resource}.memory": str(mib), f"{resource}.product": f"{A100}-MIG-{profile}"}
    return size(fields, A100, resource=resource, labels=labels)


@pytest.mark.parametrize(
    ("profile", "product", "expected"),
    [
        (GEMMA, L4, 2),
        (GEMMA, L40S, 1),
        (GEMMA, A100, "needs compute capability 8.9; the newest idle card has 8.0"),
        (GEMMA, B200, 1),  # 10.0 is above 8.9
        (LLAMA, T4, 4),
        (LLAMA, L4, 4),
        (LLAMA, L40S, 2),
        (LLAMA, H100, 1),
    ],
)
def test_the_shipped_profiles_take_the_fewest_cards_that_a_node_allows(profile, product, expected):
    assert outcome(profile, product) == expected
    assert outcome({"allocations": profile["allocations"][::-1]}, product) == expected


@pytest.mark.parametrize(
    ("mib", "expected"),
    [
        (21999, "needs 22000Mi a card; the largest idle card has 21999Mi"),
        (22000, 2),
        (43399, 2),
        (43400, 1),
    ],
)
def test_bounds_are_inclusive_and_held_against_what_the_driver_reports(mib, expected):
    assert outcome(GEMMA, L40S, labels={"nvidia.com/gpu.memory": str(mib)}) == expected


def test_a_ceiling_keeps_two_cards_off_a_node_where_one_would_do():
    dual = {"allocations": GEMMA["allocations"][1:]}
    assert outcome(dual, L40S) == "needs at most 43399Mi a card; an idle card has 46068Mi"


@pytest.mark.parametrize("label", ["memory", "compute.major", "compute.minor"])
@pytest.mark.parametrize("value", [None, "lots"])
def test_a_node_without_the_needed_label_does_not_match(label, value):
    labels = {f"nvidia.com/gpu.{label}": value}
    assert "no label of the idle nodes" in outcome(GEMMA, L40S, labels=labels)
    assert outcome({"gpus": 2}, L40S, labels=labels) == 2


def test_the_nearest_miss_is_the_largest_card_that_passes_the_other_tests():
    single = {"allocations": GEMMA["allocations"][:1]}
    small = {"nvidia.com/gpu.memory": "16000"}
    misses = [
        size(single, T4),
        size(single, A100),
        size(single, L4, labels=small),
        size(single, L4),
    ]
    assert sorted(misses, key=lambda miss: miss.distance) == misses[::-1]
    assert str(misses[-1].cause) == "needs 43400Mi a card; the largest idle card has 23034Mi"


def test_all_cards_of_a_replica_are_on_one_node():
    assert outcome(GEMMA, L4, 1) == "needs 2 cards on one node; the node with the most has 1"


def test_requests_rank_the_smallest_card_or_slice_that_meets_them_first():
    fields = {"resources": {"tflops": {"request": 100}, "vram": {"limit": "16Gi"}}}
    sizes = [size(fields, L4), on_slice(fields, "3g.40gb", 40192), size(fields, L40S), size(fields)]
    assert [each.rank for each in sizes] == sorted({each.rank for each in sizes})
    assert outcome(fields, T4) == "needs 100 TFLOPS a card; the fastest idle card has 65"
    assert str(on_slice(fields, "2g.20gb", 19968).cause).endswith("the fastest idle card has 89")


def test_a_workload_that_states_no_size_is_not_steered_to_small_cards():
    assert size({}, T4).rank == size({}, B200).rank


def test_a_percentage_is_met_by_any_whole_card_and_by_a_large_enough_slice():
    fields = {"resources": {"computePercent": {"limit": 30}}}
    assert outcome(fields, T4) == on_slice(fields, "3g.40gb", 40192).gpus == 1
    assert "30% of a card" in str(on_slice(fields, "1g.10gb", 9728).cause)


def test_a_replica_never_spans_slices():
    assert "only one MIG slice" in str(on_slice({"gpus": 2}, "3g.40gb", 40192).cause)
    assert "only one MIG slice" in outcome({"gpus": 2}, f"{A100}-MIG-3g.40gb")


def test_a_slice_is_never_given_its_whole_cards_memory():
    fields = {"resources": {"vram": {"request": "16Gi"}}}
    assert "no label" in outcome(fields, A100, resource="nvidia.com/mig-1g.10gb")
    gke = {"cloud.google.com/gke-accelerator": "nvidia-a100-80gb", **NO_DISCOVERY}
    gke["cloud.google.com/gke-gpu-partition-size"] = "1g.10gb"
    assert "no label" in outcome(fields, labels=gke)


@pytest.mark.parametrize(
    ("vram", "fraction"),
    [
        ({"limit": "11517Mi"}, 0.5),
        ({"request": "1Gi", "limit": "80Gi"}, 0.95),
        ({"request": "1Gi"}, None),
    ],
)
def test_a_vram_limit_becomes_the_engines_share_of_the_card(vram, fraction):
    assert size({"resources": {"vram": vram}}, L4).memory_fraction == fraction


@pytest.mark.parametrize(
    ("model", "product", "matches"),
    [
        ("B200", B200, True),
        ("B200", "NVIDIA-GB200", False),
        ("L4", L40S, False),
        ("nvidia l4", L4, True),
    ],
)
def test_gpu_model_matches_whole_words(model, product, matches):
    assert (outcome({"gpuModel": model}, product) == 1) == matches


def test_the_vendor_comes_from_the_pools_resource():
    fields = {
        "vendor": "AMD",
        "resources": {"vram": {"request": "150Gi"}, "tflops": {"limit": 999}},
    }
    assert outcome(fields, resource="amd.com/gpu", labels=MI300X) == 1
    assert outcome(fields) == "needs vendor AMD; the idle cards are nvidia"
    assert outcome({}, resource="gpu.intel.com/xe") == "needs spec.image to run on intel cards"
    assert outcome({"image": "example.org/xpu"}, resource="gpu.intel.com/xe") == 1


@pytest.mark.parametrize(
    ("label", "value", "product", "cards"),
    [
        ("cloud.google.com/gke-accelerator", "nvidia-l4", L4, 4),
        ("cloud.google.com/gke-accelerator", "nvidia-h100-mega-80gb", H100, 1),
        ("karpenter.k8s.aws/instance-gpu-name", "l40s", L40S, 2),
        ("node.kubernetes.io/instance-type", "g6e.48xlarge", L40S, 2),
        ("node.kubernetes.io/instance-type", "p4de.24xlarge", A100, 1),
        ("node.kubernetes.io/instance-type", "Standard_NC64as_T4_v3", T4, 4),
    ],
)
def test_a_clouds_labels_stand_in_for_feature_discovery(label, value, product, cards):
    assert product_of({label: value}) == product
    assert outcome(LLAMA, labels={**NO_DISCOVERY, label: value}) == cards


def test_settings_extend_and_correct_the_table():
    fields = {"resources": {"tflops": {"request": 400}}}
    assert "add it to operator.cards" in outcome(fields, "NVIDIA-X9-OAM")
    rows = [{"product": "X9", "tflops": 500}, {"product": "L40S", "tflops": 420}]
    cards = [structure(row, Card) for row in rows]
    assert outcome(fields, "NVIDIA-X9-OAM", cards=cards) == outcome(fields, L40S, cards=cards) == 1


def test_the_most_exact_row_of_the_table_counts():
    assert [size({}, card).device.tflops for card in (H100, "NVIDIA-H100-PCIe")] == [989, 756]


def test_hardware_tells_nodes_apart_by_what_sizing_reads_and_by_nothing_else():
    def key(*arguments, **options):
        return hardware(node_record(*arguments, **options), "nvidia.com/gpu")

    assert key(labels={"zone": "a"}) == key(labels={"zone": "b"})
    assert len({key(), key(gpus=4), key(L4), key(labels={"nvidia.com/gpu.memory": "1"})}) == 4


def test_a_request_of_zero_is_not_replaced_by_the_limit():
    assert outcome({"resources": {"tflops": {"request": 0, "limit": 500}}}, T4) == 1
    assert isinstance(size({"resources": {"tflops": {"limit": 500}}}, T4), Miss)
