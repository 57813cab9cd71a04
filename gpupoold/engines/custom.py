"""Any server with OpenAI's API, as its workload describes it."""

from gpupoold.api.resources.custom_engine import DEFAULT_HEALTH_PATH, DEFAULT_PORT, CustomEngine
from gpupoold.engines import Engine
from gpupoold.engines.flags import Flags

# What its command can use. borrower/custom.py gives their values.
VARIABLES = ("MODEL", "SERVED_NAME", "PORT", "GPUS", "MEMORY_FRACTION")
_FLAGS = Flags(reserved_env={"PORT": "it follows spec.customEngine.port"})


def custom_engine(described: CustomEngine) -> Engine:
    return Engine(
        images={},
        command=described.command or (),
        user=2000,
        port=described.port or DEFAULT_PORT,
        env={"USER": "engine"},  # PyTorch fails on a user without a name
        flags=_FLAGS,
        health_path=described.health_path or DEFAULT_HEALTH_PATH,
        startup_script="",
        pre_stop_script="",
        load_gauges=described.load_metrics or (),
        continues=bool(described.continues),
        has_python=False,
    )
