"""The `hub` section of the overlay: the wanted workloads, and who may ask for them."""

import hashlib
import re
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Annotated, Any, NoReturn

import attrs
import msgspec

from gpupoold.api.names import QoS
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import read_settings, unstructure
from gpupoold.api.schema.fields import Duration, Field
from gpupoold.api.sync import MAX_REPLY_BYTES, MAX_WORKLOADS, NAME, NAME_RULE, TOKEN, Entry
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import Overlay

_HASHED = re.compile(r"sha256:([0-9a-fA-F]{64})")
_MIN_TOKEN = 16


@attrs.frozen
class _Workload(WorkloadSpec):
    clusters: tuple[str, ...] = ("*",)


@attrs.frozen
class _Section:
    # Both are required, so that a file that has gone missing is an error and not an empty fleet.
    workloads: Annotated[Mapping[str, _Workload], Field(max_size=MAX_WORKLOADS)]
    clusters: Any  # checked here: the usual errors quote the value, which may be a token
    silence_timeout: Annotated[Duration, Field(minimum="1s", maximum="24h")] = 120


@attrs.frozen
class HubWorkload:
    spec: Entry  # as it is sent to the clusters
    replicas: int = 1  # over the whole fleet
    qos: QoS = QoS.MEDIUM
    clusters: tuple[str, ...] = ("*",)

    def runs_in(self, cluster: str) -> bool:
        return any(fnmatchcase(cluster, glob) for glob in self.clusters)

    def unknown_to(self, known: Set[str]) -> Set[str]:
        return self.spec.keys() - known - {"name"}

    def entry(self, replicas: int, *, understood: bool = True) -> Entry:
        entry = {**self.spec, "replicas": replicas}
        if not understood:
            # An operator ignores the fields that it does not know, and would run something else.
            # Without a model it refuses the workload, and keeps the borrowers that it has.
            del entry["model"]
        if 0 < replicas < (autoscaling := self.spec.get("autoscaling", {})).get("minReplicas", 0):
            entry["autoscaling"] = {**autoscaling, "minReplicas": replicas}
        # A staged rollout needs it, and so does a cluster that prefetches while it has no share.
        if "rollout" in entry or "profile" in entry or not replicas:
            entry["totalReplicas"] = self.replicas
        return entry


@attrs.frozen
class Config:
    workloads: Mapping[str, HubWorkload]
    clusters: tuple[str, ...]
    silence_timeout: float = 120
    # Tokens are looked up by digest, so that the time taken says nothing about them.
    digests: Mapping[str, str] = attrs.field(factory=dict, repr=False)

    def cluster_of(self, token: str) -> str | None:
        return self.digests.get(_digest(token)) if TOKEN.fullmatch(token) else None


def read_config(overlay: Overlay) -> Config:
    section = read_settings(overlay, "hub", _Section)
    workloads = {name: _workload(overlay, name, spec) for name, spec in section.workloads.items()}
    largest = {"workloads": [each.entry(each.replicas) for each in workloads.values()]}
    if len(msgspec.json.encode(largest)) > MAX_REPLY_BYTES:
        _refuse(overlay, "workloads", f"must fit in a reply of {MAX_REPLY_BYTES >> 20} MiB")
    digests = _digests(overlay, section.clusters)
    return Config(workloads, tuple(section.clusters), section.silence_timeout, digests)


def _workload(overlay: Overlay, name: str, workload: _Workload) -> HubWorkload:
    if not NAME.fullmatch(name):
        _refuse(overlay, f"workloads.{name}", f"the name {NAME_RULE}")
    if not workload.model:
        _refuse(overlay, f"workloads.{name}.model", "is required")
    spec = {"name": name, **unstructure(workload)}
    del spec["clusters"]
    return HubWorkload(spec, spec.get("replicas", 1), workload.qos or QoS.MEDIUM, workload.clusters)


def _digests(overlay: Overlay, clusters: Any) -> dict[str, str]:
    if not isinstance(clusters, dict):
        _refuse(overlay, "clusters", "must be a map from each cluster's name to its tokens")
    digests: dict[str, str] = {}
    for name, cluster in clusters.items():
        if not NAME.fullmatch(name):
            _refuse(overlay, f"clusters.{name}", f"the name {NAME_RULE}")
        match cluster:
            case {"tokens": [_, *_] as tokens, **rest} if not rest:
                pass
            case _:
                _refuse(overlay, f"clusters.{name}", "must be written as {tokens: [TOKEN]}")
        for index, token in enumerate(tokens):
            field = f"clusters.{name}.tokens[{index}]"
            if not (digest := _stored_digest(token)):
                rule = f"a string of {_MIN_TOKEN} or more ASCII characters with no spaces"
                _refuse(overlay, field, f"must be {rule}, or sha256: and 64 hex digits")
            if (owner := digests.setdefault(digest, name)) != name:
                _refuse(overlay, field, f"is also a token of {owner}; each cluster needs its own")
    return digests


def _stored_digest(token: object) -> str | None:
    if not isinstance(token, str):
        return None
    if (text := token.strip()).startswith("sha256:"):
        return hashed[1].lower() if (hashed := _HASHED.fullmatch(text)) else None
    return _digest(text) if len(text) >= _MIN_TOKEN and TOKEN.fullmatch(text) else None


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _refuse(overlay: Overlay, field: str, message: str) -> NoReturn:
    shown = repr(field[:120])[1:-1]  # a key can hold a line break
    raise UserError(f"{overlay.source(f'hub.{field}')}: hub.{shown}: {message}")
