import pytest

from gpupoold.api.resources.status import Usage
from gpupoold.api.schema.convert import unstructure
from gpupoold.controller.usage import read_sample
from gpupoold.engines.vllm import VLLM
from gpupoold.policy.lending.usage import Sample, recommend
from tests.support.dra import DraWorld

SMALL = {"isolation": "soft", "resources": {"vram": {"limit": "12Gi"}}}  # with a KV cache of 4Gi
IDLE, FULL = Sample(0, 0, 0.1), Sample(9, 1, 0.1)


def advised(spec, busy=50, kv_cache=None, longest=None):
    """On an H100 of 989 TFLOPS. Whatever it says must run there."""
    (start,) = DraWorld(a=1).workload("x", 1, **spec).settle().starts
    usage = Usage("", 1, busy, kv_cache, longest)
    found = unstructure(recommend(start.workload.spec, usage, start.size))
    assert DraWorld(a=1).workload("x", 1, **spec | {"resources": found}).settle().starts
    return found


def whole(limit):
    return {"resources": {"vram": {"limit": limit}}}


@pytest.mark.parametrize(
    ("spec", "peak", "longest", "vram", "kv_cache"),
    [
        (SMALL, 25, 10, "9728Mi", "1536Mi"),
        (SMALL, 0, 50, "10Gi", "2Gi"),  # vLLM does not start with less than the longest request
        (SMALL, 10, 100, "12Gi", "4Gi"),
        (SMALL, 100, 10, "14Gi", "6Gi"),
        (SMALL, None, None, "12Gi", None),
        (SMALL | whole("72Gi"), 100, 10, "76288Mi", "27136Mi"),
        (whole("12Gi"), 10, 10, "12Gi", None),  # of unknown size
        (whole("12Gi"), 100, 10, "18Gi", None),
        (whole("72Gi"), 100, 10, "77312Mi", None),
        ({}, 100, 10, None, None),
    ],
)
def test_memory_follows_the_peak_of_the_kv_cache(spec, peak, longest, vram, kv_cache):
    found = advised(spec, kv_cache=peak, longest=longest)
    assert (found.get("vram", {}).get("limit"), found.get("kvCache")) == (vram, kv_cache)


@pytest.mark.parametrize(
    ("mode", "unit", "given", "expected"),
    [
        (None, "tflops", None, {"request": "494"}),
        ("soft", "tflops", None, {"request": "82"}),  # six go on fitting
        ("soft", "tflops", {"limit": 200}, {"request": "100", "limit": "200"}),
        ("hard", "tflops", None, {"request": "79", "limit": "158"}),
        ("soft", "computePercent", {"request": 40}, {"request": 25}),
        ("soft", "computePercent", {"limit": 40}, {"request": 20, "limit": 40}),
        ("hard", "computePercent", {"request": 40}, {"request": 20, "limit": 40}),
    ],
)
def test_the_compute_request_follows_the_busy_time_and_the_cap_stays(mode, unit, given, expected):
    resources = SMALL["resources"] | ({unit: given} if given else {})
    assert advised({"isolation": mode, "resources": resources})[unit] == expected


def sampled(world, *samples, every=5):
    for each in samples:
        world.core.observe_usage(*world.ledger.live.values(), each, world.now)
        world.think(every)
    return world.statuses["x"]


@pytest.fixture
def world():
    return DraWorld(a=1).workload("x", 1, **SMALL).settle()


def test_advice_needs_a_few_samples_and_rises_at_once(world):
    assert sampled(world, IDLE, IDLE).recommended_resources is None
    assert sampled(world, IDLE).recommended_resources["kvCache"] == "512Mi"
    assert sampled(world, FULL).recommended_resources["kvCache"] == "6Gi"


def test_a_peak_counts_for_24_hours_of_running_however_long_the_pause(world):
    assert sampled(world, FULL, FULL, FULL, every=1200).usage.busy_percent == 100
    world.think(7 * 24 * 3600)
    usage = sampled(world, *[IDLE] * 3 * 23, every=1200).usage
    assert (usage.hours, usage.kv_cache_percent, usage.busy_percent) == (24, 100, 100)
    usage = sampled(world, IDLE).usage
    assert (usage.hours, usage.kv_cache_percent, usage.busy_percent) == (24, 0, 0)


def test_a_new_leader_keeps_the_peak_and_a_new_spec_forgets_it(world):
    before = sampled(world, FULL, FULL, FULL).recommended_resources
    world.store_statuses().core.stand_by()
    world.act(world.core.take_over(world.now))
    assert world.settle().statuses["x"].recommended_resources == before
    assert sampled(world, *[IDLE] * 9).recommended_resources == before
    assert world.statuses["x"].usage.hours == 1
    stored = world.workloads["x"].status
    world.workload("x", 1, **SMALL, args=["--seed=1"]).change("x", status=stored).settle()
    assert world.statuses["x"].usage is None


@pytest.mark.parametrize(
    ("used", "concurrency", "expected"),
    [
        ("0.25", "4.0", (0.25, 0.25)),
        ("0.25", "None", (0.25, 1)),
        ("0.25", "0.0", (0.25, 1)),
        ("NaN", "4", (None, 0.25)),
        ("25", "9" * 400, (None, 1)),
    ],
)
def test_only_sensible_numbers_are_read(used, concurrency, expected):
    page = (
        f'vllm:num_requests_running 2\nvllm:kv_cache_usage_perc{{engine="0"}} {used}\n'
        f'vllm:cache_config_info{{a="b",kv_cache_max_concurrency="{concurrency}"}} 1.0\n'
    )
    assert read_sample(page.encode(), VLLM.load_gauges, VLLM.kv_cache_gauge) == (2, *expected)
