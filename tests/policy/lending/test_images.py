"""Which nodes a default image can run on."""

import pytest

from tests.policy.lending.test_sizing import H100, NO_DISCOVERY, T4, outcome
from tests.support.engines import custom
from tests.support.templates import FROM_SECRET, template
from tests.support.world import World

DRIVER = "nvidia.com/cuda.driver-version.major"
OLD, NEW = {DRIVER: "570"}, {DRIVER: "580"}
V100 = "Tesla-V100-SXM2-32GB"
OLD_DRIVER = "its image needs NVIDIA driver 580 or later, not 570: upgrade the driver, "
OLD_CARD = (
    "its image needs compute capability 7.5 or later, not {}: set spec.image to one built for it"
)


@pytest.mark.parametrize(
    "said",
    [
        {"labels": OLD},
        {"labels": {"nvidia.com/cuda.driver.major": "570"}},
        {"annotations": {"cloud.google.com/cuda.driver-version.major": "570"}},
    ],
)
def test_an_older_driver_is_named_with_what_to_do(said):
    other_image = "or set spec.image to one built for an older CUDA"
    compatibility = "set VLLM_ENABLE_CUDA_COMPATIBILITY=1 in spec.env, "
    assert outcome({}, **said) == OLD_DRIVER + compatibility + other_image
    assert outcome({"engine": "sglang"}, **said) == OLD_DRIVER + other_image


@pytest.mark.parametrize("value", ["580", "1000", None, "", "unknown", "0", "57"])
def test_a_newer_or_unknown_driver_is_no_objection(value):
    assert outcome({}, labels={DRIVER: value}) == 1


@pytest.mark.parametrize(
    ("product", "labels", "expected"),
    [
        (V100, {"nvidia.com/gpu.compute.major": "7", "nvidia.com/gpu.compute.minor": "0"}, "7.0"),
        (V100, OLD, "7.0"),  # a newer driver would not help
        (H100, NO_DISCOVERY | {"node.kubernetes.io/instance-type": "p3.2xlarge"}, "7.0"),
        (H100, NO_DISCOVERY | {"cloud.google.com/gke-accelerator": "nvidia-tesla-p100"}, "6.0"),
    ],
)
def test_so_is_an_older_card(product, labels, expected):
    assert outcome({}, product, labels=labels) == OLD_CARD.format(expected)


def test_the_oldest_card_that_will_do_and_an_unknown_one_are_used():
    assert outcome({}, T4) == outcome({}, "NVIDIA-X9") == outcome({}, labels=NO_DISCOVERY) == 1


@pytest.mark.parametrize(
    ("image", "same"),
    [
        ("vllm/vllm-openai:v0.35.0", True),
        ("registry.example.org:5000/hub/vllm/vllm-openai:v0.35.0", True),
        (f"example.org/vllm/vllm-openai:v0.35.0@sha256:{'0' * 64}", True),
        ("vllm/vllm-openai:v0.35.0-cu129", False),
        ("myvllm/vllm-openai:v0.35.0", False),
    ],
)
def test_a_mirror_has_the_same_needs_and_another_image_has_none(image, same):
    for node in ({"labels": OLD}, {"product": V100}, {"resource": "amd.com/gpu"}):
        assert (outcome({"image": image}, **node) != 1) == same


def test_a_custom_engine_has_none():
    assert outcome(custom(), V100, labels=OLD) == 1


@pytest.mark.parametrize(("value", "runs"), [("1", True), ("True", True), ("0", False)])
def test_forward_compatibility_excuses_the_driver_but_not_the_card(value, runs):
    fields = {"env": [{"name": "VLLM_ENABLE_CUDA_COMPATIBILITY", "value": value}]}
    assert (outcome(fields, labels=OLD) == 1) == runs
    assert outcome(fields, V100, labels=OLD) == OLD_CARD.format("7.0")
    assert outcome({**fields, "engine": "sglang"}, labels=OLD) != 1


@pytest.mark.parametrize(
    ("card", "runs"), [("MI300X_OAM", True), ("MI325_OAM", True), ("MI355X", False), ("", True)]
)
def test_sglangs_image_for_amd_is_built_for_one_generation(card, runs):
    labels = {"amd.com/gpu.product-name": card and f"AMD_Instinct_{card}"}
    node = {"resource": "amd.com/gpu", "labels": labels}
    assert (outcome({"engine": "sglang"}, **node) == 1) == runs
    assert outcome({}, **node) == 1


def placed(world):
    return sorted(each.node for each in world.ledger.live.values())


def test_nodes_that_differ_only_in_their_driver_are_told_apart_until_it_is_upgraded():
    world = World().node("a", 1, labels=OLD).node("b", 1, labels=NEW).node("c", 1, labels=OLD)
    assert placed(world.pool().workload("chat", 3).settle()) == ["b"]
    assert placed(world.change("c", labels=NEW).settle()) == ["b", "c"]


def test_a_borrower_that_runs_is_not_drained_for_it():
    world = World(a=1).pool().workload("chat", 1).settle()
    assert world.change("a", labels=OLD).think(60) == []
    assert world.workload("chat", 1, args=["--enforce-eager"]).think(60) == []


def test_forward_compatibility_is_read_from_templates_too_which_win_over_env():
    def runs(of_pool=None, of_workload=None, **fields):
        pool, own = (each and template({"env": [each]}) for each in (of_pool, of_workload))
        world = World().node("a", 1, labels=OLD).pool(podTemplate=pool)
        return placed(world.workload("chat", 1, podTemplate=own, **fields).settle()) == ["a"]

    name = {"name": "VLLM_ENABLE_CUDA_COMPATIBILITY"}
    on, off = name | {"value": "1"}, name | {"value": "0"}
    assert runs(on)
    assert runs(off, on)
    assert runs(None, name | {"valueFrom": FROM_SECRET})
    assert not runs(off, env=[on])
