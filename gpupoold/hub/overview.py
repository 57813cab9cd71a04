"""Serves the fleet's state as JSON and as metrics. Totals leave out silent clusters."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from aiohttp import web

from gpupoold.api import Json
from gpupoold.hub.config import HubWorkload
from gpupoold.hub.fleet import Fleet
from gpupoold.hub.member import GPU_KINDS, MemberCluster, Share
from gpupoold.telemetry.metrics import Metrics, Samples


class Overview:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._problem = ""
        self.routes = [
            web.get("/v1/fleet", self._serve_fleet),
            web.get("/v1/fleet/{cluster}", self._serve_cluster),
        ]
        metrics.gauge("gpupoold_hub_clusters", "Configured clusters", _by_state(self._states))
        metrics.gauge("gpupoold_hub_gpus", "GPUs of the live clusters", _by_state(self._gpus))
        metrics.gauge(
            "gpupoold_hub_replicas",
            "Replicas over the live clusters",
            lambda: [
                (n, {"workload": name, "state": state})
                for name, wanted, shares in self._shares()
                for state, n in _replicas(wanted, shares).items()
            ],
        )
        metrics.gauge(
            "gpupoold_hub_config_valid",
            "0 while the files are broken and the last good configuration is in use",
            lambda: [(int(not self._problem), {})],
        )

    def note_config(self, problem: str) -> None:
        self._problem = problem

    async def _serve_fleet(self, _: web.Request) -> web.Response:
        fleet = self._fleet
        workloads = {
            name: {**_names(wanted), **_replicas(wanted, shares), **_reasons(shares)}
            for name, wanted, shares in self._shares()
        }
        state = {
            "configError": self._problem,
            "awaiting": sorted(fleet.awaited(time.monotonic())),
            "gpus": self._gpus(),
            "workloads": workloads,
            "clusters": {name: self._summary(c) for name, c in fleet.clusters.items()},
        }
        return _json(state)

    async def _serve_cluster(self, request: web.Request) -> web.Response:
        if not (cluster := self._fleet.clusters.get(request.match_info["cluster"])):
            return _json({"error": "no such cluster is configured"}, 404)
        workloads = {
            name: {
                "assigned": share.assigned,
                "placed": share.placed,
                "ready": share.ready,
                "capacity": share.report.capacity,
                "refused": share.report.refused,
                "reason": share.report.reason,
            }
            for name, share in cluster.shares.items()
        }
        return _json({**self._summary(cluster), "workloads": workloads})

    def _summary(self, cluster: MemberCluster) -> Json:
        age = time.monotonic() - cluster.last_sync
        return {
            "state": self._state(cluster),
            "secondsSinceSync": round(age, 1) if math.isfinite(age) else None,
            "nodes": cluster.nodes,
            "gpus": cluster.gpus,
            "drains": cluster.drains,
        }

    def _state(self, cluster: MemberCluster) -> str:
        if self._fleet.live(cluster, time.monotonic()):
            return "live"
        return "silent" if math.isfinite(cluster.last_sync) else "unheard"

    def _states(self) -> dict[str, int]:
        counts = Counter(map(self._state, self._fleet.clusters.values()))
        return {state: counts[state] for state in ("live", "silent", "unheard")}

    def _live(self) -> list[MemberCluster]:
        return [each for each in self._fleet.clusters.values() if self._state(each) == "live"]

    def _shares(self) -> Iterator[tuple[str, HubWorkload, list[Share]]]:
        live = self._live()
        for name, wanted in self._fleet.config.workloads.items():
            yield name, wanted, [c.shares[name] for c in live if name in c.shares]

    def _gpus(self) -> dict[str, int]:
        live = self._live()
        return {kind: sum(cluster.gpus[kind] for cluster in live) for kind in GPU_KINDS}


def _by_state(counts: Callable[[], dict[str, int]]) -> Samples:
    return lambda: [(n, {"state": state}) for state, n in counts().items()]


def _names(wanted: HubWorkload) -> Json:
    return {key: wanted.spec[key] for key in ("model", "servedNames") if key in wanted.spec}


def _replicas(wanted: HubWorkload, shares: list[Share]) -> dict[str, int]:
    return {
        "wanted": wanted.replicas,
        "assigned": sum([share.assigned for share in shares]),
        "placed": sum([share.placed for share in shares]),
        "ready": sum([share.ready for share in shares]),
    }


def _reasons(shares: list[Share]) -> Json:
    """The commonest reasons for not placing a workload, with how many clusters give each."""
    reasons = Counter(share.report.reason for share in shares if share.report.reason)
    return {"reasons": dict(reasons.most_common(5))}


def _json(value: Json, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value), status=status)
