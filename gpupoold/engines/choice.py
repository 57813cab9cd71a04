"""Which engine a workload runs."""

from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.engines import Engine
from gpupoold.engines.vllm import VLLM


def engine_of(spec: WorkloadSpec) -> Engine:
    return VLLM
