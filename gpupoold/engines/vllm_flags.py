"""The command line of `vllm serve`."""

import json

from gpupoold.engines import flags
from gpupoold.engines.vllm_parser import VLLM_PARSER

PORT = 8000


def _adapter_name(value: str) -> object:
    """It is NAME=PATH only if it has no comma, and JSON otherwise."""
    if "=" in value and "," not in value:
        return value.partition("=")[0]
    return json.loads(value)["name"]


VLLM_FLAGS = flags.Flags(
    parser=VLLM_PARSER,
    served_name_flag="--served-model-name",
    port_flag="--port",
    tensor_parallel_flag="--tensor-parallel-size",
    memory_fraction_flag="--gpu-memory-utilization",
    kv_cache_flag="--kv-cache-memory-bytes",
    for_object_store={"--load-format": "runai_streamer"},
    for_priority={"--scheduling-policy": "priority"},  # equal ones go in the order of arrival
    adapters=flags.Adapters("--lora-modules", "--enable-lora", _adapter_name),
    other_parallel_flags=dict.fromkeys(
        ("--pipeline-parallel-size", "--data-parallel-size", "--prefill-context-parallel-size"), ""
    ),
    local_sizes={"--data-parallel-size-local": "--data-parallel-size"},
    memory_overrides=("--kv-cache-memory-bytes", "--num-gpu-blocks-override"),
    gauge_removers=("--disable-log-stats",),
    scheduler_flags=("--scheduler-cls", "--cache-aware-admission-window", "--config"),
    tokenizer_flags=(
        *("--revision", "--code-revision", "--hf-config-path"),
        *("--tokenizer", "--tokenizer-mode", "--tokenizer-revision"),
    ),
    reserved_flags={
        "--model": "set spec.model",
        "--served-model-name": "set spec.servedNames",
        "--port": flags.FIXED_PORT,
        "--uds": flags.FIXED_PORT,
        "--host": flags.EVERY_ADDRESS,
        "--root-path": flags.HIDES_ROUTES,
        "--api-key": flags.NO_KEY,
        "--ssl-certfile": flags.NO_TLS,
        "--ssl-keyfile": flags.NO_TLS,
        "--help": flags.NO_API,
        "--headless": flags.NO_API,
        "--grpc": flags.NO_API,
        "--api-server-count": flags.NO_API,
        "--mm-encoder-only": "the engine would load no language model",
        "--tokens-only": flags.NO_TEXT,
        "--skip-tokenizer-init": flags.NO_TEXT,
        "--checkpoint-prepare-on-startup": flags.AWAITS_CALL,
        "--nnodes": flags.ONE_NODE,
        "--node-rank": flags.ONE_NODE,
        "--data-parallel-rank": flags.ONE_NODE,
        "--data-parallel-start-rank": flags.ONE_NODE,
        "--data-parallel-external-lb": flags.ONE_NODE,
        "--data-parallel-address": flags.ONE_NODE,
        "--distributed-executor-backend": "nothing launches the other processes",
    },
    reserved_env={"VLLM_API_KEY": flags.NO_KEY, "VLLM_DP_SIZE": "use --data-parallel-size"},
    doubtful_flags={
        "--config": flags.UNREAD_FILE,
        "--data-parallel-multi-port-external-lb": "only the first rank would get requests",
        "--device-ids": flags.OWN_CARDS,
        "--disable-log-stats": "it removes the gauges that show whether the engine is busy",
        "--shutdown-timeout": "it adds seconds to every drain, which waits for requests without it",
    },
    harmless={
        "--host": flags.ANY_ADDRESS,
        "--root-path": flags.OTHER_PATH,
        "--ssl-certfile": "|None",
        "--ssl-keyfile": "|None",
        "--api-server-count": r"\+?0*[1-9]\d*",
        "--shutdown-timeout": "0",
        "--nnodes": "1",
        "--node-rank": "0",
        "--data-parallel-start-rank": "0",
        "--data-parallel-address": r"localhost|127\.0\.0\.1|::1|0\.0\.0\.0",
        "--distributed-executor-backend": "(?!external_launcher$).*",
        "VLLM_DP_SIZE": "1",
    },
)
