"""The command line of `sglang serve`."""

import json

from gpupoold.engines import flags
from gpupoold.engines.sglang_parser import SGLANG_PARSER


def _adapter_name(value: str) -> object:
    """It is JSON, NAME=PATH, or a path that is also the name."""
    value = value.strip()
    if value.startswith("{") and value.endswith("}"):
        return json.loads(value)["lora_name"]
    return value.partition("=")[0]


SGLANG_FLAGS = flags.Flags(
    parser=SGLANG_PARSER,
    model_flag="--model-path",
    served_name_flag="--served-model-name",
    port_flag="--port",
    tensor_parallel_flag="--tp-size",
    memory_fraction_flag="--mem-fraction-static",
    always={"--host": "0.0.0.0", "--enable-metrics": True},  # or it listens only on loopback
    for_object_store={"--load-format": "runai_streamer"},
    # Asked for an adapter's bare name, it would answer with the base model.
    adapters=flags.Adapters("--lora-paths", "--enable-lora", _adapter_name, "{model}:{adapter}"),
    other_parallel_flags={"--pp-size": "", "--dp-size": "--enable-dp-attention"},
    reserved_flags={
        "--model-path": "set spec.model",
        "--served-model-name": "set spec.servedNames",
        "--port": flags.FIXED_PORT,
        "--host": flags.EVERY_ADDRESS,
        "--fastapi-root-path": flags.HIDES_ROUTES,
        "--api-key": flags.NO_KEY,
        "--ssl-certfile": flags.NO_TLS,
        "--ssl-keyfile": flags.NO_TLS,
        "--help": flags.NO_API,
        "--grpc-mode": flags.NO_API,
        "--smg-grpc-mode": flags.NO_API,
        "--encoder-only": flags.NO_API,
        "--skip-tokenizer-init": flags.NO_TEXT,
        "--disaggregation-mode": "the gateway sends a whole request to one replica",
        "--gated-launch-port": flags.AWAITS_CALL,
        "--checkpoint-engine-wait-weights-before-ready": flags.AWAITS_CALL,
        "--delete-ckpt-after-loading": "other replicas need those weights",
        "--nnodes": flags.ONE_NODE,
        "--node-rank": flags.ONE_NODE,
        "--base-gpu-id": flags.OWN_CARDS,
        "--gpu-id-step": flags.OWN_CARDS,
    },
    doubtful_flags={"--config": flags.UNREAD_FILE},
    harmless={
        "--host": flags.ANY_ADDRESS,
        "--fastapi-root-path": flags.OTHER_PATH,
        "--disaggregation-mode": "null",
        "--nnodes": "1",
        "--node-rank": "0",
        "--base-gpu-id": "0",
        "--gpu-id-step": "1",
    },
)
