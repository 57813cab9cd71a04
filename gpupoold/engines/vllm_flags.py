"""The command line of `vllm serve`."""

from gpupoold.engines.flags import Flags

PORT = 8000
_FIXED_PORT = f"the engine must listen on {PORT}"
_NO_KEY = "the gateway and the probe send no key; give the gateway the keys"
_OTHER_PARALLEL = {
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}

VLLM_FLAGS = Flags(
    served_name_flag="--served-model-name",
    port_flag="--port",
    tensor_parallel_flag="--tensor-parallel-size",
    memory_fraction_flag="--gpu-memory-utilization",
    other_parallel_flags=tuple(_OTHER_PARALLEL.values()),
    short_flags={"-tp": "--tensor-parallel-size", **_OTHER_PARALLEL},
    reserved_flags={
        "--model": "set spec.model",
        "--served-model-name": "clients ask for spec.model",
        "--port": _FIXED_PORT,
        "--uds": _FIXED_PORT,
        "--api-key": _NO_KEY,
    },
    reserved_env={"VLLM_API_KEY": _NO_KEY},
)
