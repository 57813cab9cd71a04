import pytest

from tests.policy.specs.test_engines import faults

VRAM = {"vram": {"limit": "8Gi"}}
SOFT = {"isolation": "soft", "resources": VRAM}
MPS = {"name": "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "value": "100"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"isolation": "strong"}, "isolation"),
        ({"isolation": "soft"}, "resources.vram"),
        (SOFT | {"gpus": 2}, "gpus"),
        ({"isolation": "partitioned", "gpus": 2}, "gpus"),
        (SOFT | {"allocations": [{"gpus": 1}, {"gpus": 2}]}, "allocations[1].gpus"),
        (SOFT | {"vendor": "amd"}, "vendor"),
        (SOFT | {"isolation": "shared", "engine": "sglang"}, "isolation"),
        (SOFT | {"resources": VRAM | {"tflops": {"limit": 0}}}, "resources.tflops.limit"),
        (SOFT | {"resources": VRAM | {"kvCache": "8Gi"}}, "resources.kvCache"),
        ({"resources": {"kvCache": "1Gi"}}, "resources.kvCache"),
        ({"resources": VRAM | {"kvCache": "1Gi"}, "engine": "sglang"}, "resources.kvCache"),
        (SOFT | {"args": ["--gpu-memory-utilization=0.9"]}, "args"),
        (SOFT | {"resources": {"vram": {"request": "8Gi"}}, "args": ["--kv-cache-mem=1G"]}, "args"),
        (SOFT | {"env": [MPS]}, "env"),
        (
            SOFT | {"podTemplate": {"spec": {"containers": [{"name": "engine", "env": [MPS]}]}}},
            "podTemplate",
        ),
    ],
)
def test_a_contradiction_is_refused_with_its_field(fields, expected):
    assert faults(**fields) == [expected]
