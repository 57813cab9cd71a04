"""Merges templates, and a template into a pod, as JSON. No argument is changed."""

import posixpath
from typing import Any

from gpupoold.api import Json
from gpupoold.api.names import ENGINE_CONTAINER
from gpupoold.api.resources.pod_template.containers import PROBE_ACTIONS, PROBES
from gpupoold.api.resources.pod_template.volumes import VOLUME_KINDS

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "volumes", "env", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# The fields of which a value can have only one, by what holds that value.
_ALTERNATIVES = {
    "volumes": VOLUME_KINDS,
    "volumeMounts": ("subPath", "subPathExpr"),
    **dict.fromkeys(PROBES, PROBE_ACTIONS),
}
_REPLACED_WHOLE = "env", "seccompProfile", "appArmorProfile"
_MEANT_WHEN_EMPTY = "emptyDir", "drop"


def merge(base: Json, patch: Json, field: str = "") -> Json:
    """Maps merge, and lists by their merge keys. `field` is what the two are values of."""
    other_volume = field == "volumeMounts" and base.get("name") != patch["name"]
    if field in _REPLACED_WHOLE or other_volume:
        return patch
    choices = _ALTERNATIVES.get(field, ())
    dropped = set(choices) - patch.keys() if patch.keys() & choices else set()
    merged = {key: value for key, value in base.items() if key not in dropped}
    for key, value in patch.items():
        earlier = merged.get(key)
        if isinstance(value, dict):
            merged[key] = merge(earlier or {}, value, key)
        elif isinstance(value, list) and key in _MERGE_KEYS:
            merged[key] = _merge_list(earlier or [], value, key)
        elif isinstance(value, list) and key == "envFrom":  # the kubelet lets the last one win
            merged[key] = [each for each in earlier or () if each not in value] + value
        else:
            merged[key] = value
    return merged


def _merge_list(base: list[Json], patch: list[Json], field: str) -> list[Json]:
    def key(item: Json) -> Any:
        return mount_path(item) if field == "volumeMounts" else item[_MERGE_KEYS[field]]

    merged = {key(item): item for item in base}
    for item in patch:
        merged[key(item)] = merge(merged.get(key(item), {}), item, field)
    return list(merged.values())


def mount_path(mount: Json) -> str:
    """In its one spelling."""
    return posixpath.normpath("/" + str(mount["mountPath"]).lstrip("/"))


def without_empty(value: Any) -> Any:
    """Without what changes nothing, such as `resources: {}`."""
    if isinstance(value, list):
        return [without_empty(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: kept
        for key, each in value.items()
        if (kept := without_empty(each)) not in ({}, []) or key in _MEANT_WHEN_EMPTY
        if not (key == "containers" and kept == [{"name": ENGINE_CONTAINER}])
    }
