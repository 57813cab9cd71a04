"""SGLang's server."""

import re

from gpupoold.engines import CUDA_13, Engine, Needs
from gpupoold.engines.sglang_flags import SGLANG_FLAGS
from gpupoold.engines.vllm_flags import PORT

SGLANG = Engine(
    images={"nvidia": "lmsysorg/sglang:v0.5.23", "amd": "lmsysorg/sglang:v0.5.23-rocm10-mi30x"},
    command=("sglang", "serve"),
    user=2000,
    port=PORT,
    env={
        "USER": "sglang",  # PyTorch fails on a user without a name
        # Or each probe of /health would generate a token, and take a second at least.
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "false",
    },
    flags=SGLANG_FLAGS,
    health_path="/health",
    startup_script="first_token",
    pre_stop_script="await_idle",
    load_gauges=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    kv_cache_gauge="sglang:token_usage",
    sizes_by_free_memory=True,
    # It takes continue_final_message, but drops that message's reasoning. And the gateway counts
    # tokens by the way in which vLLM holds text back for a stop string.
    continues=False,
    needs={"nvidia": CUDA_13, "amd": Needs(models=("MI300A", "MI300X", "MI308X", "MI325X"))},
    # It puts Triton's, Inductor's and FlashInfer's caches under the first.
    compile_caches={"SGLANG_CACHE_DIR": "sglang", "SGLANG_JIT_CACHE_DIR": "sglang/jit"},
)


def data_parallel_rank(labels: bytes) -> bytes:
    """Series of one such rank repeat its requests, by tensor and pipeline rank and by priority."""
    match = re.search(rb'[{,]dp_rank="([0-9]+)"', labels)
    return match[1] if match else b""
