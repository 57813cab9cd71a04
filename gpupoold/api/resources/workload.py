"""The InferenceWorkload and InferenceProfile resources.

An unset field is None, because defaults apply only after a workload is merged with its profile.
"""

import re
from enum import Enum, auto
from typing import Annotated, ClassVar, Literal

import attrs

from gpupoold.api.names import Isolation, QoS
from gpupoold.api.resources import Resource
from gpupoold.api.resources.custom_engine import CustomEngine
from gpupoold.api.resources.pod_template import PodTemplate
from gpupoold.api.schema import fields
from gpupoold.api.schema.fields import Bytes, Duration, Field, Millicores, Rule, ShortName

_Cards = Annotated[int, Field(minimum=1, maximum=64)]
_Replicas = Annotated[int, Field(minimum=0, maximum=100_000)]
_Percent = Annotated[int, Field(minimum=1, maximum=100)]
_Text = Annotated[str, Field(max_size=32_768)]
_Word = Annotated[str, Field(min_size=1, max_size=63)]
_Tflops = Annotated[
    float,
    Field(
        unit=fields.Unit(float, "{:.10g}".format, "double", or_integer=True),
        pattern=r"[0-9]{1,6}(\.[0-9]{1,3})?",
        expects='a number such as 120 or "62.5"',
        minimum=0,
        maximum=999_999,
    ),
]

# A URL's user and password. A password can hold a slash.
CREDENTIALS = "://([^/]*|[^/]*:.*)@"
_Model = Annotated[
    str,
    Field(
        pattern="[A-Za-z0-9/][-A-Za-z0-9_./:@+]*",  # the engine must not take it for a flag
        expects="a model's name such as Qwen/Qwen3-32B-FP8",
        max_size=253,
        secret=True,  # a signed URL fails the pattern
        rules=(
            Rule(
                "must not hold credentials: give them to the engine as variables from a Secret",
                lambda self: not re.search(CREDENTIALS, self),
                f"!self.matches(r'{CREDENTIALS}')",
            ),
        ),
    ),
]

_REQUEST = "What a card must offer. Default: the limit."
_PEAK = "The peak. It is enforced only with isolation soft or hard."


@attrs.frozen
class EnvVar:
    name: Annotated[
        str,
        "The variable's name.",
        Field(
            pattern="[A-Za-z_][A-Za-z0-9_]*",
            expects="a name of letters, digits and _",
            max_size=253,
        ),
    ]
    value: Annotated[_Text, "Its literal value."] = ""


@attrs.frozen
class Allocation:
    gpus: Annotated[_Cards, "Cards for each replica, all on one node."]
    min_vram: Annotated[Bytes | None, "The least memory of each card, inclusive."] = None
    max_vram: Annotated[Bytes | None, "The most memory of each card, inclusive."] = None
    min_compute_capability: Annotated[
        str | None,
        'The oldest CUDA architecture that will do, such as "8.9".',
        Field(pattern=r"[0-9]{1,2}(\.[0-9]{1,2})?", expects='a compute capability such as "8.9"'),
    ] = None

    RULES: ClassVar = (fields.ordered("minVRAM", "maxVRAM", Bytes),)


@attrs.frozen
class Tflops:
    request: Annotated[_Tflops | None, _REQUEST] = None
    limit: Annotated[_Tflops | None, _PEAK] = None

    RULES: ClassVar = (fields.ordered("request", "limit", _Tflops),)


@attrs.frozen
class ComputePercent:
    request: Annotated[_Percent | None, _REQUEST] = None
    limit: Annotated[_Percent | None, _PEAK] = None

    RULES: ClassVar = (fields.ordered("request", "limit", _Percent),)


@attrs.frozen
class Vram:
    request: Annotated[Bytes | None, _REQUEST] = None
    limit: Annotated[Bytes | None, "Sets the engine's share of the memory."] = None

    RULES: ClassVar = (fields.ordered("request", "limit", Bytes),)


Bounds = Tflops | ComputePercent | Vram


@attrs.frozen
class Resources:
    tflops: Annotated[Tflops | None, "Compute, in dense FP16 TFLOPS."] = None
    compute_percent: Annotated[
        ComputePercent | None, "Compute in percent of a whole card, in place of tflops."
    ] = None
    vram: Annotated[Vram | None, "GPU memory."] = None
    kv_cache: Annotated[
        Bytes | None,
        "The part of vram.limit for vLLM's KV cache. Default: a third on a shared card.",
        Field(minimum="1Mi"),
    ] = None

    RULES: ClassVar = (fields.exclusive("computePercent", "tflops"),)


@attrs.frozen
class Rollout:
    enabled_replicas: Annotated[
        _Replicas | None, "The most replicas that move to a changed spec. Default: all."
    ] = None


@attrs.frozen
class Autoscaling:
    mode: Annotated[
        Literal["auto", "recommend"] | None,
        "With recommend, the count is only shown in status. Default: auto.",
    ] = None
    min_replicas: Annotated[
        _Replicas | None, "The fewest to scale down to. At 0, a request wakes it. Default: 1."
    ] = None
    sleep_after: Annotated[
        Duration | None,
        "With minReplicas: 0, how long the last replica stays without a request. Default: 5m.",
        Field(minimum="5s", maximum="168h"),
    ] = None
    target_requests: Annotated[
        int | None,
        "Running and waiting requests to aim for on a replica. Default: 16.",
        Field(minimum=1, maximum=100_000),
    ] = None


class OnChange(Enum):
    """What a change to a field does to the workload's running borrowers."""

    REPLACE = auto()  # the field counts in the revision
    KEEP = auto()


class Hub(Enum):
    """Whether a hub may set a field."""

    ALLOWED = auto()
    RESTRICTED = auto()  # refused, unless the cluster's settings allow it: see allowFields


@attrs.frozen
class WorkloadSpec:
    """Every field must declare one `OnChange` and one `Hub`, which cover all that it holds."""

    model: Annotated[
        _Model | None,
        "A Hugging Face repository, a path in the pod, or an s3://, gs:// or az:// URL.",
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    served_names: Annotated[
        tuple[_Model, ...] | None,
        "The names that clients ask for. Default: model.",
        Field(max_size=32),
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    replicas: Annotated[
        _Replicas | None,
        "The most replicas over all pools, as idle GPUs allow. Default: 1.",
        OnChange.KEEP,
        Hub.ALLOWED,
    ] = None
    pool: Annotated[
        ShortName | None, "The only pool to borrow from. Default: any.", OnChange.KEEP, Hub.ALLOWED
    ] = None
    profile: Annotated[
        fields.ObjectName | None,
        "An InferenceProfile of shared settings. Fields set here win.",
        OnChange.KEEP,
        Hub.RESTRICTED,
    ] = None
    qos: Annotated[
        QoS | None,
        "Lower levels are reclaimed first, and may be displaced. Default: medium.",
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    gpus: Annotated[
        _Cards | None,
        "Cards for each replica, all on one node. Default: 1.",
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    allocations: Annotated[
        tuple[Allocation, ...] | None,
        "Alternatives, in place of gpus. The one with the fewest cards that a node meets wins.",
        Field(min_size=1, max_size=16),
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    resources: Annotated[
        Resources | None,
        "Needs that choose the smallest card or MIG slice that will do.",
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    isolation: Annotated[
        Isolation | None,
        "How a replica shares a card, or partitioned for a MIG slice. Default: it shares none.",
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    gpu_model: Annotated[
        _Word | None, "Only cards of this model, such as H100.", OnChange.REPLACE, Hub.ALLOWED
    ] = None
    vendor: Annotated[
        _Word | None, "Only cards of this vendor, such as NVIDIA.", OnChange.REPLACE, Hub.ALLOWED
    ] = None
    engine: Annotated[
        Literal["vllm", "sglang", "custom"] | None,
        "The server that runs the model. Default: vllm.",
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    custom_engine: Annotated[
        CustomEngine | None,
        "With engine: custom, how to run the server.",
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    image: Annotated[
        str | None,
        "The engine's image. Default: a pinned release of vLLM or SGLang.",
        Field(
            pattern="[A-Za-z0-9][-A-Za-z0-9_./:@]*",
            expects="an image such as vllm/vllm-openai:TAG",
            max_size=512,
        ),
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    args: Annotated[
        tuple[_Text, ...] | None,
        "Added to the engine's arguments.",
        Field(max_size=256),
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    env: Annotated[
        tuple[EnvVar, ...] | None,
        "Added to the engine's environment.",
        Field(max_size=256, unique="name"),
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    cpu: Annotated[
        Millicores | None, "CPU for each replica. Default: 2 a card.", OnChange.REPLACE, Hub.ALLOWED
    ] = None
    memory: Annotated[
        Bytes | None,
        "Host memory for each replica. Default: 12Gi a card.",
        OnChange.REPLACE,
        Hub.ALLOWED,
    ] = None
    pod_template: Annotated[
        PodTemplate | None,
        "Merged into each replica's pod, after the pool's template and the profile's.",
        OnChange.REPLACE,
        Hub.RESTRICTED,
    ] = None
    startup_timeout: Annotated[
        Duration | None,
        "How long a replica may take to become ready, download included. Default: 20m.",
        Field(minimum="1s", maximum="24h"),
        OnChange.KEEP,
        Hub.ALLOWED,
    ] = None
    rollout: Annotated[
        Rollout | None, "Holds a changed spec to a few replicas.", OnChange.KEEP, Hub.ALLOWED
    ] = None
    autoscaling: Annotated[
        Autoscaling | None,
        "Follows the engines' load between minReplicas and replicas.",
        OnChange.KEEP,
        Hub.ALLOWED,
    ] = None

    RULES: ClassVar = (
        fields.exclusive("gpus", "allocations"),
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

    @property
    def shares_card(self) -> bool:
        return self.isolation not in (None, Isolation.PARTITIONED)

    @property
    def vram_limit(self) -> int | None:
        """On a shared card, a lone request is also the limit."""
        vram = (self.resources and self.resources.vram) or Vram()
        return vram.limit or (vram.request if self.shares_card else None)

    @property
    def compute(self) -> Tflops | ComputePercent | None:
        resources = self.resources or Resources()
        return resources.tflops or resources.compute_percent


KNOWN_FIELDS = tuple(each.name for each in fields.members(WorkloadSpec))
REVISED_FIELDS = fields.marked(WorkloadSpec, OnChange.REPLACE)
RESTRICTED_FIELDS = fields.marked(WorkloadSpec, Hub.RESTRICTED)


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

# Both kinds have the same spec, under different rules.
SpecOfWorkload = Annotated[WorkloadSpec, Field(rules=(_NAMES_A_MODEL,))]
SpecOfProfile = Annotated[
    WorkloadSpec, Field(rules=(_not_in_profile("pool"), _not_in_profile("profile")))
]


@attrs.frozen
class InferenceWorkload(Resource):
    spec: WorkloadSpec = WorkloadSpec()


@attrs.frozen
class InferenceProfile(Resource):
    spec: WorkloadSpec = WorkloadSpec()
