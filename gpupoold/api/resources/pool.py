"""The GPUPool resource."""

import math
from typing import Annotated, ClassVar, Literal

import attrs

from gpupoold.api import names, records
from gpupoold.api.resources import Resource
from gpupoold.api.resources.pod_template import PoolTemplate
from gpupoold.api.resources.schedule import Schedule
from gpupoold.api.schema import fields
from gpupoold.api.schema.fields import Bytes, Duration, Field, Labels, LabelValue, ObjectName, Rule

DEFAULT_CACHE_PATH = "/var/lib/gpupoold"

_Operator = Literal["Equal", "Exists"]
_GPUCount = Annotated[int, Field(minimum=0, maximum=1_000_000)]


@attrs.frozen
class Toleration(records.Toleration):
    """Checked as a pod's would be, so that a mistake is refused here and not at every start."""

    key: Annotated[
        str,
        "The taint's key. Empty, with Exists, matches every taint.",
        Field(
            pattern=f"({fields.LABEL_KEY})?",
            expects="a taint key such as example.com/dedicated",
            max_size=253,
        ),
    ] = ""
    operator: Annotated[_Operator, "Exists matches any value. Default: Equal."] = "Equal"
    value: Annotated[LabelValue, "The taint's value."] = ""
    effect: Annotated[
        Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"],
        "The taint's effect. Empty matches every effect.",
    ] = ""

    RULES: ClassVar = (
        Rule(
            "must be empty when operator is Exists",
            lambda self: self.get("operator") != "Exists" or not self.get("value"),
            "!has(self.operator) || self.operator != 'Exists' || "
            "!has(self.value) || size(self.value) == 0",
            "value",
        ),
        Rule(
            "is required unless operator is Exists",
            lambda self: self.get("operator") == "Exists" or bool(self.get("key")),
            "(has(self.operator) && self.operator == 'Exists') || "
            "(has(self.key) && size(self.key) > 0)",
            "key",
        ),
    )


@attrs.frozen
class NodeExpression(records.Requirement):
    key: Annotated[
        str,
        "The label's key.",
        Field(
            pattern=fields.LABEL_KEY,
            expects="a label key such as zone or nvidia.com/gpu.product",
            max_size=317,
        ),
    ]
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist"],
        "How the label must relate to values. NotIn also matches a node without the label.",
    ]
    values: Annotated[tuple[LabelValue, ...], "For In and NotIn.", Field(max_size=256)] = ()

    RULES: ClassVar = (
        Rule(
            "is required when operator is In or NotIn",
            lambda self: self["operator"] not in ("In", "NotIn") or bool(self.get("values")),
            "!(self.operator in ['In', 'NotIn']) || (has(self.values) && size(self.values) > 0)",
            "values",
        ),
        Rule(
            "must be empty when operator is Exists or DoesNotExist",
            lambda self: self["operator"] in ("In", "NotIn") or not self.get("values"),
            "self.operator in ['In', 'NotIn'] || !has(self.values) || size(self.values) == 0",
            "values",
        ),
    )


@attrs.frozen
class Capacity:
    max_gpus: Annotated[_GPUCount | None, "The most GPUs lent at once. Default: no cap."] = None
    max_utilization_pct: Annotated[
        int,
        "The most lent at once, in percent of the pool's GPUs, rounded down. Default: 100.",
        Field(minimum=0, maximum=100),
    ] = 100
    reserve_gpus: Annotated[
        _GPUCount, "Idle GPUs that are never lent, so that small tenants start at once. Default: 0."
    ] = 0


@attrs.frozen
class Preemption:
    grace_period: Annotated[
        Duration,
        # With none at all, a borrower's object would go while its process still held the GPU.
        "The longest that a draining borrower may keep its GPUs. Default: 30s.",
        Field(minimum="1s", maximum="1h"),
    ] = 30
    priority: Annotated[
        Literal["tenant"], "Who wins a contested GPU. The only value is tenant."
    ] = "tenant"
    cooldown: Annotated[
        Duration,
        "How long GPUs that a tenant has left or asked for stay unlent, "
        "and CPU or memory that it needed from borrowers. Default: 60s.",
        Field(maximum="168h"),
    ] = 60
    force_delete: Annotated[
        bool,
        "Force-delete a borrower that is still there 5s after its grace period. "
        "With false, only warn. Default: true.",
    ] = True
    allow_kueue_evictions: Annotated[
        bool,
        "Lend even on nodes where Kueue's topology-aware preemption can evict a tenant in a "
        "borrower's place. Default: false.",
    ] = False
    min_candidate_nodes_percentage: Annotated[
        int,
        "What kube-scheduler's setting of this name is; the lowest of the pools that lend counts. "
        "Below 100, the last idle nodes of a large cluster are not lent. Default: 10.",
        Field(minimum=0, maximum=100),
    ] = 10


@attrs.frozen
class Cache:
    enabled: Annotated[bool, "Keep model weights between borrowers. Default: false."] = False
    capacity: Annotated[
        Bytes | None, "The size to which the cache is pruned. Default: only free disk limits it."
    ] = None
    claim_name: Annotated[
        ObjectName | None,
        "A ReadWriteMany PersistentVolumeClaim that all nodes share, in place of hostPath.",
    ] = None
    host_path: Annotated[
        str | None,
        "A directory on each node. Models go in its subdirectory model-cache. "
        f"Default: {DEFAULT_CACHE_PATH}.",
        Field(
            pattern=r"(/\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*)+/?",
            expects="an absolute path below /, of letters, digits, -, _ and ., with no ..",
            max_size=253,
        ),
    ] = attrs.Factory(
        lambda self: DEFAULT_CACHE_PATH if self.enabled and not self.claim_name else None,
        takes_self=True,
    )

    RULES: ClassVar = (fields.exclusive("hostPath", "claimName"),)


@attrs.frozen
class Prefetch:
    enabled: Annotated[
        bool | None,
        "Before the pool opens, pull images onto likely nodes, and with a cache, weights. "
        "Default: as cache.enabled.",
    ] = None
    lead_time: Annotated[
        Duration,
        "How long before the pool opens that begins. Default: 30m.",
        Field(minimum="2m", maximum="24h"),
    ] = 1800
    parallelism: Annotated[
        int, "The most nodes that download at once. Default: 4.", Field(minimum=1, maximum=64)
    ] = 4


@attrs.frozen
class SecretRef:
    name: Annotated[ObjectName, "A Secret in the pool's namespace."]
    key: Annotated[
        str,
        "The key that holds the token. Default: token.",
        Field(
            pattern=r"\.?[-A-Za-z0-9_][-A-Za-z0-9_.]*",
            expects="a Secret's key: letters, digits, -, _ and .",
            max_size=253,
        ),
    ] = "token"


@attrs.frozen
class Workloads:
    inference: Annotated[bool, "Lend to inference workloads. Default: false."] = False


@attrs.frozen
class PoolSpec:
    node_selector: Annotated[
        Labels,
        "Labels that a node must have. A value of nvidia.com/gpu.product or "
        "amd.com/gpu.product-name also matches as whole words: B200 matches NVIDIA-B200. "
        "Default: every node.",
        Field(max_size=32),
    ] = attrs.field(factory=dict)
    node_expressions: Annotated[
        tuple[NodeExpression, ...],
        "Conditions on labels that a node must also meet. Products match as in nodeSelector.",
        Field(max_size=32),
    ] = ()
    precedence: Annotated[
        int,
        "Of the pools that select a node, the highest gets it, and then the oldest. Default: 0.",
        Field(minimum=-(2**31), maximum=2**31 - 1),
    ] = 0
    resource_name: Annotated[
        str | None,
        f"The extended resource that is lent. Default: {names.NVIDIA_GPU}.",
        Field(
            pattern=f"{fields.DNS_NAME}/{fields.LABEL_WORD}",
            expects="an extended resource such as nvidia.com/gpu",
            max_size=253,
        ),
    ] = None
    device_class_name: Annotated[
        str | None,
        "The DeviceClass whose devices are lent through DRA, in place of resourceName.",
        Field(pattern=fields.DNS_NAME, expects="a name such as gpu.nvidia.com", max_size=200),
    ] = None
    tolerations: Annotated[
        tuple[Toleration, ...],
        "Taints that borrowers tolerate, beyond the one keyed by resourceName, or with "
        f"deviceClassName by {names.NVIDIA_GPU} or {names.AMD_GPU}.",
        Field(max_size=64),
    ] = ()
    capacity: Annotated[Capacity, "How much may be lent. All limits hold."] = Capacity()
    schedule: Annotated[Schedule, "When GPUs may be lent."] = attrs.Factory(Schedule)
    preemption: Annotated[Preemption, "How GPUs are given back."] = Preemption()
    cache: Annotated[Cache, "Where model weights outlive a borrower."] = Cache()
    prefetch: Annotated[Prefetch, "What is downloaded before the pool opens."] = Prefetch()
    hf_token_secret_ref: Annotated[
        SecretRef | None, "The Hugging Face token that borrowers download models with."
    ] = None
    pod_template: Annotated[
        PoolTemplate | None, "Merged into the pod of each new borrower. Running ones stay."
    ] = None
    workloads: Annotated[Workloads, "What the pool lends to."] = Workloads()

    RULES: ClassVar = (fields.exclusive("deviceClassName", "resourceName"),)

    @property
    def resource(self) -> str:
        """Under which its GPUs are counted."""
        if self.device_class_name:
            return names.device_resource(self.device_class_name)
        return self.resource_name or names.NVIDIA_GPU

    @property
    def prefetches(self) -> bool:
        return self.cache.enabled if self.prefetch.enabled is None else self.prefetch.enabled

    @property
    def borrower_tolerations(self) -> tuple[records.Toleration, ...]:
        """Its own, after that of the taint which is named for its resource."""
        own = (records.Toleration(t.key, t.operator, t.value, t.effect) for t in self.tolerations)
        keys = (names.NVIDIA_GPU, names.AMD_GPU) if self.device_class_name else (self.resource,)
        return *(records.Toleration(key, "Exists") for key in keys), *own


@attrs.frozen
class Pause:
    source: str = f"annotation {names.PAUSED}"
    until: float = math.inf  # Unix time
    problem: str = ""  # why an end that was meant cannot be read


@attrs.frozen
class GPUPool(Resource):
    spec: PoolSpec = PoolSpec()
    created: float = 0  # Unix time
    pause: Pause | None = None  # it may have ended
    deleting: bool = False
    selection_invalid: bool = False  # its problem is in a field that says which nodes it gets
    only_template_invalid: bool = False  # which concerns no running borrower
