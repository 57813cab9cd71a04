"""vLLM's OpenAI-compatible server."""

from gpupoold.engines import Engine

_PORT = 8000
_FIXED_PORT = f"the engine must listen on {_PORT}"
_NO_KEY = "the gateway and the probe send no key; give the gateway the keys"
_OTHER_PARALLEL = {
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}

VLLM = Engine(
    images={"nvidia": "vllm/vllm-openai:v0.35.0", "amd": "vllm/vllm-openai-rocm:v0.35.0"},
    command=("vllm", "serve"),
    user=2000,
    port=_PORT,
    env={"USER": "vllm", "VLLM_NO_USAGE_STATS": "1"},  # PyTorch fails on a user without a name
    served_name_flag="--served-model-name",
    port_flag="--port",
    tensor_parallel_flag="--tensor-parallel-size",
    memory_fraction_flag="--gpu-memory-utilization",
    shutdown_timeout_flag="--shutdown-timeout",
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
    health_path="/health",
    startup_script="first_token",
    pre_stop_script="await_idle",
    load_gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
)
