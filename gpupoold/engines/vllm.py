"""What both the decisions and the manifest must know about the engine, vLLM."""

from itertools import pairwise

from gpupoold.api.resources.workload import WorkloadSpec

PORT = 8000
IMAGES = {"nvidia": "vllm/vllm-openai:v0.35.0", "amd": "vllm/vllm-openai-rocm:v0.35.0"}
TENSOR_PARALLEL = "--tensor-parallel-size"

_OTHER_SPLITS = {
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}
_SHORT = {"-tp": TENSOR_PARALLEL, **_OTHER_SPLITS}


def engine_flags(spec: WorkloadSpec) -> dict[str, str]:
    """The flags in `args`, each by its usual spelling, with what follows it."""
    flags = {}
    for word, following in pairwise((*(spec.args or ()), "")):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[_SHORT.get(flag, flag.replace("_", "-"))] = value if equals else following
    return flags


def splits_itself(spec: WorkloadSpec) -> bool:
    """Whether `args` spread the model over the cards otherwise than by tensor parallelism alone."""
    flags = engine_flags(spec)
    return any(flags.get(flag, "1") != "1" for flag in _OTHER_SPLITS.values())
