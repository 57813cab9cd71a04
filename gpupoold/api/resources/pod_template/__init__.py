"""`spec.podTemplate`: the part of a PodTemplateSpec that may be merged into a borrower's pod.

The classes whose names begin with Pool add what only a GPUPool's template may set.
"""

import json
from functools import cached_property
from typing import Annotated, ClassVar

import attrs

from gpupoold.api import Json
from gpupoold.api.resources.pod_template.affinity import Affinity
from gpupoold.api.resources.pod_template.containers import (
    EngineContainer,
    InitContainer,
    PoolEngineContainer,
    PoolInitContainer,
)
from gpupoold.api.resources.pod_template.merge import without_empty
from gpupoold.api.resources.pod_template.metadata import Metadata, PoolMetadata
from gpupoold.api.resources.pod_template.security import PodSecurityContext
from gpupoold.api.resources.pod_template.values import POOL_ONLY, Reference, refusal
from gpupoold.api.resources.pod_template.volumes import PoolVolume, Volume
from gpupoold.api.schema.checks import Wrong
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.schema.fields import Field, Labels, ObjectName, Strict

_MAX_KIB = 32  # a workload's is stored again in its status

_VOLUMES = "Volumes, merged by name.", Field(max_size=32, unique="name")
_ENGINE = "Only the container named engine.", Field(max_size=8, unique="name")
_INIT = "Init containers and sidecars, merged by name.", Field(max_size=8, unique="name")
_PIN = "gpupoold chooses the node; narrow its choice with nodeSelector or affinity"
_RANK = "a borrower must rank below every tenant; set the workload's spec.qos"
_HOST = "a borrower shares no namespace with its node"


@attrs.frozen
class PodSpec(Strict):
    image_pull_secrets: Annotated[
        tuple[Reference, ...] | None,
        "Secrets to pull images with, merged by name.",
        Field(max_size=16, unique="name"),
    ] = None
    runtime_class_name: Annotated[ObjectName | None, "The pod's RuntimeClass."] = None
    node_selector: Annotated[
        Labels | None, "Labels that the node of a new borrower must have.", Field(max_size=32)
    ] = None
    affinity: Annotated[Affinity | None, "Node affinity."] = None
    volumes: Annotated[tuple[Volume, ...] | None, *_VOLUMES] = None
    containers: Annotated[tuple[EngineContainer, ...] | None, *_ENGINE] = None
    init_containers: Annotated[tuple[InitContainer, ...] | None, *_INIT] = None

    REFUSED: ClassVar = {
        "serviceAccountName": ("string", POOL_ONLY),
        "automountServiceAccountToken": ("boolean", POOL_ONLY),
        "securityContext": ("object", POOL_ONLY),
        "nodeName": refusal(_PIN, "string"),
        "schedulerName": refusal(_PIN, "string"),
        "topologySpreadConstraints": refusal(_PIN, "array"),
        "tolerations": refusal("set the pool's spec.tolerations", "array"),
        "priority": refusal(_RANK, "integer"),
        "priorityClassName": refusal(_RANK, "string"),
        "preemptionPolicy": refusal(_RANK, "string"),
        "terminationGracePeriodSeconds": refusal(
            "set the pool's spec.preemption.gracePeriod", "integer"
        ),
        "activeDeadlineSeconds": refusal("it follows the pool's spec.schedule", "integer"),
        "restartPolicy": refusal("it is always Always", "string"),
        "resourceClaims": refusal("gpupoold cannot count DRA devices", "array"),
        **dict.fromkeys(("hostNetwork", "hostPID", "hostIPC"), refusal(_HOST, "boolean")),
    }


@attrs.frozen
class PoolPodSpec(PodSpec):
    volumes: Annotated[tuple[PoolVolume, ...] | None, *_VOLUMES] = None
    containers: Annotated[tuple[PoolEngineContainer, ...] | None, *_ENGINE] = None
    init_containers: Annotated[tuple[PoolInitContainer, ...] | None, *_INIT] = None
    service_account_name: Annotated[
        ObjectName | None, "The identity of every borrower of the pool."
    ] = None
    automount_service_account_token: Annotated[
        bool | None, "Gives every container a token for the API server. Default: false."
    ] = None
    security_context: Annotated[PodSecurityContext | None, "The pod's users and profiles."] = None


class Template(Strict):
    """Two are equal if they make the same pod, and either may be the key of a cache."""

    @cached_property
    def data(self) -> Json:
        """As JSON, with nothing that is empty. It is shared: do not change it."""
        data: Json = without_empty(unstructure(self))
        return data

    @cached_property
    def _text(self) -> str:
        return json.dumps(self.data, sort_keys=True, separators=(",", ":"))

    def __attrs_post_init__(self) -> None:
        if len(self._text) > _MAX_KIB << 10:
            raise Wrong(f"must be at most {_MAX_KIB} KiB as JSON; put files in a ConfigMap")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


@attrs.frozen(eq=False)
class PodTemplate(Template):
    metadata: Annotated[Metadata | None, "Labels and annotations."] = None
    spec: Annotated[PodSpec | None, "A part of a pod's spec."] = None


@attrs.frozen(eq=False)
class PoolTemplate(Template):
    metadata: Annotated[PoolMetadata | None, "Labels and annotations."] = None
    spec: Annotated[PoolPodSpec | None, "A part of a pod's spec."] = None
