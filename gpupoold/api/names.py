"""The labels, annotations, classes and reasons of the public contract."""

from enum import StrEnum

DEFAULT_NAMESPACE = "lilac-system"
POOL_API = "gpu.getlilac.com/v1alpha1"
WORKLOAD_API = "gpupoold.dev/v1alpha1"
DRA_API = "resource.k8s.io/v1"
HOSTNAME = "kubernetes.io/hostname"
NVIDIA_GPU = "nvidia.com/gpu"
AMD_GPU = "amd.com/gpu"
_OF_A_CLASS = "deviceclass.resource.kubernetes.io/"
GKE_DRIVER = "cloud.google.com/cuda.driver-version.major"  # an annotation of a node
ENGINE_CONTAINER = "engine"
GPU_CLAIM = "gpus"  # what a borrower's pod calls its ResourceClaim

MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGER = "gpupoold"
POOL_LABEL = "gpupoold.dev/pool"
WORKLOAD_LABEL = "gpupoold.dev/workload"
LEND_LABEL = "gpupoold.dev/lend"

PAUSED = "gpupoold.dev/paused"
MODEL = "gpupoold.dev/model"  # the first served name, which is all that older gateways read
# These two are absent where MODEL says it all.
SOURCE = "gpupoold.dev/model-source"  # spec.model
SERVED_NAMES = "gpupoold.dev/served-names"  # JSON: each name, and what to ask the engine for
NODE = "gpupoold.dev/node"
RESOURCE = "gpupoold.dev/resource"
DEVICES = "gpupoold.dev/devices"  # how many its ResourceClaim asks for, if it has one
SHARE = "gpupoold.dev/share"  # JSON: what it is packed by, on a card that it shares
REVISION = "gpupoold.dev/revision"
PREFETCH = "gpupoold.dev/prefetch"  # the workload that a pod with no GPU prepares its node for
WARMS = "gpupoold.dev/warms"  # keys for the image and the model that a pod leaves on its node
GRACE = "gpupoold.dev/grace-seconds"  # as asked for; admission may give the pod another
MOVABLE = "gpupoold.dev/movable"  # to a second node; without it, an upgrade would replace pods
CLOSES_AT = "gpupoold.dev/closes-at"  # RFC 3339; the close that activeDeadlineSeconds was set for
CARD_TFLOPS = "gpupoold.dev/card-tflops"
TAKES_PRIORITY = "gpupoold.dev/takes-priority"  # the gateway sets the priority of its requests
TOKENIZER = "gpupoold.dev/tokenizer"  # equal where the model and its token ids are the same
# Each is left out where the engine is like vLLM.
CONTINUES = "gpupoold.dev/continues"
HEALTH_PATH = "gpupoold.dev/health-path"
LOAD_METRICS = "gpupoold.dev/load-metrics"  # names with commas between, or empty


def device_resource(device_class: str) -> str:
    """Kubernetes' own name for a DeviceClass as a resource."""
    return _OF_A_CLASS + device_class


def is_device_resource(name: str) -> bool:
    return name.startswith(_OF_A_CLASS)


def vendor_of(name: str) -> str:
    """Of a resource, a DRA driver or a device: `nvidia` for nvidia.com/gpu and gpu.nvidia.com."""
    return name.partition("/")[0].split(".")[-2:][0]


class QoS(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    CRITICAL = "critical"

    @property
    def priority_class(self) -> str:
        return f"gpupoold-{self}"

    @property
    def priority(self) -> int:
        return _PRIORITIES[self]


_PRIORITIES = {qos: -1_000_000_400 + 100 * rank for rank, qos in enumerate(QoS)}


class Isolation(StrEnum):
    SHARED = "shared"
    SOFT = "soft"
    HARD = "hard"
    PARTITIONED = "partitioned"

    @property
    def uses_mps(self) -> bool:
        return self in (Isolation.SOFT, Isolation.HARD)


class DrainReason(StrEnum):
    """Why a borrower is drained."""

    TENANT_RECLAIM = "TenantReclaim"
    SCHEDULE_INACTIVE = "ScheduleInactive"
    INFERENCE_DISABLED = "InferenceDisabled"
    DISCONNECTED = "Disconnected"
    SCALE_DOWN = "ScaleDown"
    UNHEALTHY = "Unhealthy"
    OVER_CAPACITY = "OverCapacity"
    NODE_UNAVAILABLE = "NodeUnavailable"
    SPEC_CHANGED = "SpecChanged"
    DISPLACED = "Displaced"
    POOL_REMOVED = "PoolRemoved"


class Connection(StrEnum):
    CONNECTED = "Connected"
    DEGRADED = "Degraded"
    DRAINING = "Draining"
