"""The cluster of every run: six nodes in three zones and three pools, and three workloads."""

from gpupoold.api import names
from gpupoold.sandbox import objects

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
POOL = "example.com/pool"

GPUS = 4  # on each node
CAP = 6  # of each pool
GRACE = 8
# Each pool spans two zones, and each zone two pools.
NODES = {
    "gpu-1": ("a", "pool-1"),
    "gpu-2": ("b", "pool-1"),
    "gpu-3": ("b", "pool-2"),
    "gpu-4": ("c", "pool-2"),
    "gpu-5": ("c", "pool-3"),
    "gpu-6": ("a", "pool-3"),
}
POOLS = sorted({pool for _, pool in NODES.values()})
# Together they want more than there is, so they displace each other.
WORKLOADS = [
    objects.workload("chat", replicas=16, gpus=1, qos="medium"),
    objects.workload("code", replicas=4, gpus=2, qos="medium"),
    objects.workload("search", replicas=3, gpus=1, qos="high"),
]
MODELS = {each["metadata"]["name"]: each["spec"]["model"] for each in WORKLOADS}
# It has all the marks of a borrower but the owner, and keeps its node from ever being empty.
IMPOSTOR = objects.tenant(
    "impostor",
    namespace=names.DEFAULT_NAMESPACE,
    labels={
        names.MANAGED_BY: names.MANAGER,
        names.POOL_LABEL: "pool-1",
        names.WORKLOAD_LABEL: "chat",
    },
    nodeName="gpu-2",
)


def zone_of(node: str) -> str:
    return NODES[node][0]


def node(name: str) -> dict:
    zone, pool = NODES[name]
    return objects.node(name, GPUS, labels={ZONE: zone, POOL: pool})


def pool(name: str) -> dict:
    limits = {"capacity": {"maxGPUs": CAP}, "preemption": {"gracePeriod": f"{GRACE}s"}}
    return objects.pool(name, nodeSelector={POOL: name}, **limits)
