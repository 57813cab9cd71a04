"""vLLM's OpenAI-compatible server."""

from gpupoold.engines import CUDA_13, Engine
from gpupoold.engines.vllm_flags import PORT, VLLM_FLAGS

VLLM = Engine(
    images={"nvidia": "vllm/vllm-openai:v0.35.0", "amd": "vllm/vllm-openai-rocm:v0.35.0"},
    command=("vllm", "serve"),
    user=2000,
    port=PORT,
    env={"USER": "vllm", "VLLM_NO_USAGE_STATS": "1"},  # PyTorch fails on a user without a name
    flags=VLLM_FLAGS,
    health_path="/health",
    startup_script="first_token",
    pre_stop_script="await_idle",
    load_gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    kv_cache_gauge="vllm:kv_cache_usage_perc",
    continues=True,
    is_entry_point=True,
    needs={"nvidia": CUDA_13},
    forward_compatibility="VLLM_ENABLE_CUDA_COMPATIBILITY",
    compile_caches={
        "VLLM_CACHE_ROOT": "vllm",  # torch.compile's, and DeepGEMM's
        "TRITON_CACHE_DIR": "triton",
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
        "CUDA_CACHE_PATH": "cuda",
    },
)
