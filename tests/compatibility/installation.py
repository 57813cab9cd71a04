"""An installation that sets every field of a workload and every key of the overlay."""

from datetime import UTC, datetime

from tests.support import node, pool, workload

TOKEN = "the-token-of-the-cluster"

_DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_DAYS.pop((datetime.now(UTC).weekday() + 3) % 7)  # so the pool closes in two to three days

# Each small node holds one replica of `chat`, so a tenant that names a node picks its victim.
INFRASTRUCTURE = [
    *(node(name, 1, labels={"size": "small"}) for name in "abc"),
    pool("small", nodeSelector={"size": "small"}, preemption={"gracePeriod": "10m"}),
    node("d", 32, labels={"size": "large"}),
    pool(
        "large",
        nodeSelector={"size": "large"},
        schedule={"mode": "scheduled", "timezone": "Europe/Berlin", "windows": [{"days": _DAYS}]},
        cache={"enabled": True, "capacity": "500Gi"},
        preemption={"gracePeriod": "1500ms"},
        tolerations=[{"key": "example.com/dedicated", "operator": "Exists"}],
    ),
    {
        **workload("shared", args=["--seed=1"], resources={"vram": {"request": "20Gi"}}),
        "kind": "InferenceProfile",
    },
]

# A borrower's revision is a hash of its spec, so these also vary how a value is written.
_LARGE = {
    "defaults": {"gpus": 1, "qos": "medium", "args": [], "env": []},
    "profiled": {"profile": "shared", "model": None, "resources": {"vram": {"limit": "40Gi"}}},
    "engine": {
        "image": "example.com/vllm:1",
        "args": ["--max-model-len", "4096", "--chat-template=日本語"],
        "env": [{"name": "B", "value": "$HOME"}, {"name": "A"}],
        "startupTimeout": "1h",
    },
    "host": {"qos": "high", "gpus": 2, "cpu": "1500m", "memory": "1.5Gi"},
    "numbers": {"qos": "low", "cpu": 2, "memory": "10G", "resources": {"tflops": {"limit": 120}}},
    "card": {"qos": "critical", "gpuModel": "H100", "vendor": "NVIDIA"},
    "tflops": {"resources": {"tflops": {"request": "62.5", "limit": "120.0"}}},
    "vram": {"resources": {"vram": {"request": "43400Mi", "limit": "60Gi"}}},
    "percent": {"resources": {"computePercent": {"request": 50, "limit": 100}}},
    "allocations": {
        "allocations": [
            {"gpus": 1, "minVRAM": "120Gi"},
            {"gpus": 2, "minVRAM": "40G", "maxVRAM": "100Gi", "minComputeCapability": "8.9"},
        ]
    },
    "autoscaled": {
        "replicas": 2,
        "autoscaling": {"mode": "auto", "minReplicas": 2, "targetRequests": 8},
    },
    "advised": {"autoscaling": {"mode": "recommend", "targetRequests": 8}},
    "staged": {"replicas": 3, "rollout": {"enabledReplicas": 1}},
}
WORKLOADS = {
    "chat": workload("chat", 3, pool="small"),
    **{name: workload(name, pool="large", **spec) for name, spec in _LARGE.items()},
}
REPLICAS = {name: each["spec"]["replicas"] for name, each in WORKLOADS.items()}
# The released hub first sends a minReplicas of 0, which operators refuse, so it never places this.
HUB_REPLICAS = {**REPLICAS, "autoscaled": 0}


def overlay(unused_url, key_file):
    card = {"product": "Acme-1", "tflops": 100, "vram": "24Gi", "computeCapability": "8.9"}
    fallback = {"url": unused_url, "keyFile": str(key_file), "model": "other", "continues": True}
    return {
        "operator": {
            "cards": [{**card, "aliases": ["acme-*"], "migSlices": 4}],
            "reclaim": {"patience": "1s", "bindTimeout": "10m", "retryAfter": "15m"},
            "remote": {f"allow{what}": ["*"] for what in ("Images", "Args", "Env", "Profiles")},
        },
        "gateway": {
            "models": {"elsewhere": {"fallbacks": [fallback]}},
            "oidc": {"issuer": unused_url, "audience": "gpupoold", "jwksUrl": unused_url},
            "allowRemoteMedia": True,
            "maxBodySize": "1Mi",
            "maxBufferedSize": "16Mi",
            "maxRequests": 100,
            "maxWaiting": 10,
            "maxMoves": 4,
            "replicaWait": "2m",
            "stallTimeout": "10m",
            "clientTimeout": "10m",
            "shutdownTimeout": "10m",
        },
        "hub": {
            "workloads": {
                name: {
                    "model": "sandbox/shared",
                    **each["spec"],
                    "clusters": ["*" if HUB_REPLICAS[name] else "other"],
                }
                for name, each in WORKLOADS.items()
            },
            "clusters": {"only": {"tokens": [TOKEN]}},
            "silenceTimeout": "10m",
        },
    }


class Installation:
    """Starts the daemons of either version, all with the same settings."""

    def __init__(self, cluster, folder):
        self._cluster = cluster
        self._token_file = folder / "token"
        self._token_file.write_text(TOKEN)
        port = cluster.plane.processes.reserve_port("127.0.0.1")  # nothing listens there
        self._overlay = overlay(f"http://127.0.0.1:{port}/v1", self._token_file)

    def hub_wants(self, **workloads):
        self._overlay["hub"]["workloads"] = workloads

    async def operator(self, version, hub=None):
        flags = ["--lease-duration", "30s"]
        if hub:
            flags += ["--control-plane-url", hub.urls["sync"], "--cluster-name", "only"]
            flags += ["--control-plane-token-file", self._token_file]
            flags += ["--allow-model", "sandbox/*", "--sync-interval", "500ms"]
        starter = self._cluster.operator
        return await version.start(starter, *flags, elect=not hub, overlay=self._overlay)

    async def gateway(self, version):
        flags = ["--api-keys-file", self._token_file]
        return await version.start(self._cluster.gateway, *flags, overlay=self._overlay)

    async def hub(self, version):
        flags = ["hub", "--listen", "127.0.0.1:0"]
        return await version.start(self._cluster.start, *flags, overlay=self._overlay)
