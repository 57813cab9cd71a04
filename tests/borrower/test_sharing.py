"""The pod and the claim of a replica on a shared H100."""

import attrs
import pytest

from gpupoold.api import names
from gpupoold.borrower.claim import claim_manifest
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.record import as_borrower
from gpupoold.objects.shares import read_share
from tests.support.dra import DraWorld
from tests.support.engines import custom, read_back

MEMORY, THREADS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
TORCH = "PYTORCH_CUDA_ALLOC_CONF"


def start_of(isolation, spec=None, **resources):
    resources["vram"] = {"limit": "12Gi"}
    world = DraWorld(a=1).workload("x", 1, isolation=isolation, resources=resources, **spec or {})
    start = world.settle().starts[0]
    return attrs.evolve(start, pool=attrs.evolve(start.pool, namespace=names.DEFAULT_NAMESPACE))


def engine(start):
    return borrower_manifest(start, 0)["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("isolation", "resources", "expected"),
    [
        ("shared", {}, {TORCH: "per_process_memory_fraction:0.1506"}),
        ("soft", {}, {MEMORY: "0=13312M"}),
        ("soft", {"computePercent": {"request": 10}}, {MEMORY: "0=13312M"}),
        ("soft", {"tflops": {"request": 10, "limit": 300}}, {MEMORY: "0=13312M", THREADS: "31"}),
        ("hard", {"computePercent": {"request": 10}}, {MEMORY: "0=13312M", THREADS: "10"}),
        ("hard", {}, {MEMORY: "0=13312M", THREADS: "16"}),
    ],
)
def test_the_limits_of_each_mode(isolation, resources, expected):
    start = start_of(isolation, **resources)
    variables = {each["name"]: each.get("value") for each in engine(start)["env"]}
    assert {k: v for k, v in variables.items() if k in (MEMORY, THREADS, TORCH)} == expected
    config = claim_manifest(start, "uid")["spec"]["devices"].get("config", ())
    strategies = [each["opaque"]["parameters"]["sharing"]["strategy"] for each in config]
    assert strategies == ["MPS"] * (MEMORY in expected)


@pytest.mark.parametrize(("resources", "size"), [({}, 4 << 30), ({"kvCache": "1Gi"}, 1 << 30)])
def test_vllm_is_told_the_size_of_its_kv_cache(resources, size):
    flags = {f"--kv-cache-memory-bytes={size}", "--gpu-memory-utilization=0.1506"}
    assert flags <= set(engine(start_of("soft", **resources))["args"])


@pytest.mark.parametrize("spec", [{}, {"engine": "sglang"}, custom()])
def test_the_pod_reads_back_as_it_was_planned(spec):
    start = start_of("hard", spec)
    read, planned = read_back(borrower_manifest(start, 0)), as_borrower(start, 0)
    assert (read.share, read.claim, read.gpus) == (planned.share, start.claim, 1)


@pytest.mark.parametrize("text", ["", "[]", "[" * 9999, '{"isolation": "soft", "vramMiB": -1}'])
def test_a_pod_whose_share_cannot_be_read_fills_its_card(text):
    assert read_share("card", {names.SHARE: text}).fraction == 1
