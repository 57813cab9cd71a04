"""Which engine a workload runs."""

from gpupoold.api.resources.custom_engine import CustomEngine
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.engines import Engine
from gpupoold.engines.custom import custom_engine
from gpupoold.engines.sglang import SGLANG
from gpupoold.engines.vllm import VLLM


def engine_of(spec: WorkloadSpec) -> Engine:
    if spec.engine == "custom":
        return custom_engine(spec.custom_engine or CustomEngine())
    return SGLANG if spec.engine == "sglang" else VLLM
