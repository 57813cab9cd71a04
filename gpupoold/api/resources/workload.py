"""The InferenceWorkload and InferenceProfile resources.

An unset field is None, because defaults apply only after a workload is merged with its profile.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import attrs

from gpupoold.api.names import QoS
from gpupoold.api.schema.fields import (
    Bytes,
    Duration,
    Field,
    Millicores,
    ObjectName,
    Rule,
    ShortName,
    Unit,
    exclusive,
    ordered,
)

_Cards = Annotated[int, Field(minimum=1, maximum=64)]
_Replicas = Annotated[int, Field(minimum=0, maximum=100_000)]
_Percent = Annotated[int, Field(minimum=1, maximum=100)]
_Text = Annotated[str, Field(max_size=32_768)]
_Word = Annotated[str, Field(min_size=1, max_size=63)]
_Tflops = Annotated[
    float,
    Field(
        unit=Unit(float, "{:.10g}".format, "double", or_integer=True),
        pattern=r"[0-9]{1,6}(\.[0-9]{1,3})?",
        expects='a number such as 120 or "62.5"',
        minimum=0,
        maximum=999_999,
    ),
]

_REQUEST = Field("What a card must offer. Default: the limit.")


@attrs.frozen
class EnvVar:
    name: Annotated[
        str,
        Field(
            "The variable's name.",
            pattern="[A-Za-z_][A-Za-z0-9_]*",
            expects="a name of letters, digits and _",
            max_size=253,
        ),
    ]
    value: Annotated[_Text, Field("Its literal value.")] = ""


@attrs.frozen
class Allocation:
    gpus: Annotated[_Cards, Field("Cards for each replica, all on one node.")]
    min_vram: Annotated[Bytes | None, Field("The least memory of each card, inclusive.")] = None
    max_vram: Annotated[Bytes | None, Field("The most memory of each card, inclusive.")] = None
    min_compute_capability: Annotated[
        str | None,
        Field(
            'The oldest CUDA architecture that will do, such as "8.9".',
            pattern=r"[0-9]{1,2}(\.[0-9]{1,2})?",
            expects='a compute capability such as "8.9"',
        ),
    ] = None

    RULES: ClassVar = (ordered("minVRAM", "maxVRAM", Bytes),)


@attrs.frozen
class Tflops:
    request: Annotated[_Tflops | None, _REQUEST] = None
    limit: Annotated[_Tflops | None, Field("The expected peak. It is not enforced.")] = None

    RULES: ClassVar = (ordered("request", "limit", _Tflops),)


@attrs.frozen
class ComputePercent:
    request: Annotated[_Percent | None, _REQUEST] = None
    limit: Annotated[_Percent | None, Field("The expected peak. It is not enforced.")] = None

    RULES: ClassVar = (ordered("request", "limit", _Percent),)


@attrs.frozen
class Vram:
    request: Annotated[Bytes | None, _REQUEST] = None
    limit: Annotated[Bytes | None, Field("Sets the engine's share of the memory.")] = None

    RULES: ClassVar = (ordered("request", "limit", Bytes),)


@attrs.frozen
class Resources:
    tflops: Annotated[Tflops | None, Field("Compute, in dense FP16 TFLOPS.")] = None
    compute_percent: Annotated[
        ComputePercent | None, Field("Compute in percent of a whole card, in place of tflops.")
    ] = None
    vram: Annotated[Vram | None, Field("GPU memory.")] = None

    RULES: ClassVar = (exclusive("computePercent", "tflops"),)


@attrs.frozen
class Rollout:
    enabled_replicas: Annotated[
        _Replicas | None, Field("The most replicas that move to a changed spec. Default: all.")
    ] = None


@attrs.frozen
class Autoscaling:
    mode: Annotated[
        Literal["auto", "recommend"] | None,
        Field("With recommend, the count is only shown in status. Default: auto."),
    ] = None
    min_replicas: Annotated[
        _Replicas | None, Field("The fewest replicas to scale down to. Default: 1.", minimum=1)
    ] = None
    target_requests: Annotated[
        int | None,
        Field(
            "Running and waiting requests to aim for on a replica. Default: 16.",
            minimum=1,
            maximum=100_000,
        ),
    ] = None


@attrs.frozen
class WorkloadSpec:
    model: Annotated[
        str | None,
        Field(
            "The model to serve, and the name that clients ask for.",
            pattern="[A-Za-z0-9/][-A-Za-z0-9_./:@+]*",  # the engine must not take it for a flag
            expects="a model's name such as Qwen/Qwen3-32B-FP8",
            max_size=253,
        ),
    ] = None
    replicas: Annotated[
        _Replicas | None, Field("The most replicas over all pools, as idle GPUs allow. Default: 1.")
    ] = None
    pool: Annotated[ShortName | None, Field("The only pool to borrow from. Default: any.")] = None
    profile: Annotated[
        ObjectName | None, Field("An InferenceProfile of shared settings. Fields set here win.")
    ] = None
    qos: Annotated[
        QoS | None,
        Field("Lower levels are reclaimed first, and may be displaced. Default: medium."),
    ] = None
    gpus: Annotated[
        _Cards | None, Field("Cards for each replica, all on one node. Default: 1.")
    ] = None
    allocations: Annotated[
        tuple[Allocation, ...] | None,
        Field(
            "Alternatives, in place of gpus. The one with the fewest cards that a node meets wins.",
            min_size=1,
            max_size=16,
        ),
    ] = None
    resources: Annotated[
        Resources | None, Field("Needs that choose the smallest card or MIG slice that will do.")
    ] = None
    gpu_model: Annotated[_Word | None, Field("Only cards of this model, such as H100.")] = None
    vendor: Annotated[_Word | None, Field("Only cards of this vendor, such as NVIDIA.")] = None
    image: Annotated[
        str | None,
        Field(
            "The engine's image. Default: a pinned vLLM release.",
            pattern="[A-Za-z0-9][-A-Za-z0-9_./:@]*",
            expects="an image such as vllm/vllm-openai:TAG",
            max_size=512,
        ),
    ] = None
    args: Annotated[
        tuple[_Text, ...] | None, Field("Added to the engine's arguments.", max_size=256)
    ] = None
    env: Annotated[
        tuple[EnvVar, ...] | None,
        Field("Added to the engine's environment.", max_size=256, unique="name"),
    ] = None
    cpu: Annotated[Millicores | None, Field("CPU for each replica. Default: 2 a card.")] = None
    memory: Annotated[
        Bytes | None, Field("Host memory for each replica. Default: 12Gi a card.")
    ] = None
    startup_timeout: Annotated[
        Duration | None,
        Field(
            "How long a replica may take to become ready, download included. Default: 20m.",
            minimum="1s",
            maximum="24h",
        ),
    ] = None
    rollout: Annotated[Rollout | None, Field("Holds a changed spec to a few replicas.")] = None
    autoscaling: Annotated[
        Autoscaling | None, Field("Follows the engines' load between minReplicas and replicas.")
    ] = None

    RULES: ClassVar = (
        exclusive("gpus", "allocations"),
        Rule(  # zero is let through, so that `kubectl scale` can always stop a workload
            "must not be below autoscaling.minReplicas, unless it is 0",
            lambda self: (
                not 0
                < self.get("replicas", 0)
                < (self.get("autoscaling", {}).get("minReplicas") or 0)
            ),
            "!has(self.replicas) || self.replicas == 0 || !has(self.autoscaling) || "
            "!has(self.autoscaling.minReplicas) || self.autoscaling.minReplicas <= self.replicas",
            "replicas",
        ),
    )


def _not_in_profile(name: str) -> Rule:
    return Rule(
        "cannot be set in a profile", lambda self: name not in self, f"!has(self.{name})", name
    )


_NAMES_A_MODEL = Rule(
    "is required",
    lambda self: "model" in self or "profile" in self,
    "has(self.model) || has(self.profile)",
    "model",
)

# The one spec, as each kind may write it.
SpecOfWorkload = Annotated[WorkloadSpec, Field(rules=(_NAMES_A_MODEL,))]
SpecOfProfile = Annotated[
    WorkloadSpec, Field(rules=(_not_in_profile("pool"), _not_in_profile("profile")))
]


@attrs.frozen
class _Resource:
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    spec: WorkloadSpec = WorkloadSpec()  # of an invalid one: whatever could be read
    problem: str = ""  # why it is invalid, naming the field
    status: Mapping[str, Any] = attrs.field(factory=dict)  # as last stored


@attrs.frozen
class InferenceWorkload(_Resource):
    pass


@attrs.frozen
class InferenceProfile(_Resource):
    pass
