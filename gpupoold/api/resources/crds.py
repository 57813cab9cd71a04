"""What gpupoold needs in a cluster: its three kinds of resource, and the PriorityClasses."""

from typing import Any

import attrs

from gpupoold.api import Json
from gpupoold.api.names import POOL_API, WORKLOAD_API
from gpupoold.api.priority_classes import PRIORITY_CLASSES, PriorityClass
from gpupoold.api.resources import workload
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.status import PoolStatus, WorkloadStatus
from gpupoold.api.schema.fields import ObjectName, ShortName, unwrap
from gpupoold.api.schema.openapi import schema_of

CustomResource = GPUPool | workload.InferenceWorkload | workload.InferenceProfile


@attrs.frozen
class Kind:
    api_version: str
    name: str
    description: str
    name_type: Any
    spec: Any
    columns: tuple[Json, ...]
    status: Any = None
    scalable: bool = False

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}


_AGE = _column("Age", "date", ".metadata.creationTimestamp")
_MESSAGE = _column("Message", "string", '.status.conditions[?(@.type=="Ready")].message', wide=True)

POOL = Kind(
    POOL_API,
    "GPUPool",
    "GPUs that may be lent to inference while their owner does not need them.",
    ShortName,
    PoolSpec,
    (
        _column("Phase", "string", ".status.phase"),
        _column("GPUs", "integer", ".status.gpus"),
        _column("Idle", "integer", ".status.idle"),
        _column("Workloads", "integer", ".status.workloads"),
        _AGE,
        # After the age, since scripts count the columns before it.
        _column("Overlap", "string", '.status.conditions[?(@.reason=="Overlap")].message'),
        _column("Lent", "integer", ".status.lent", wide=True),
        _column("Connection", "string", ".status.connection", wide=True),
        _MESSAGE,
    ),
    status=PoolStatus,
)
WORKLOAD = Kind(
    WORKLOAD_API,
    "InferenceWorkload",
    "A model to serve on idle GPUs.",
    ShortName,
    workload.SpecOfWorkload,
    (
        _column("Model", "string", ".spec.model"),
        _column("Desired", "integer", ".status.desiredReplicas"),
        _column("Current", "integer", ".status.replicas"),
        _column("Ready", "integer", ".status.readyReplicas"),
        _AGE,
        _MESSAGE,
    ),
    status=WorkloadStatus,
    scalable=True,
)
PROFILE = Kind(
    WORKLOAD_API,
    "InferenceProfile",
    "Settings that InferenceWorkloads share.",
    ObjectName,
    workload.SpecOfProfile,
    (_AGE,),
)
KINDS = (POOL, WORKLOAD, PROFILE)


def cluster_manifests() -> list[Json]:
    return [*map(definition, KINDS), *map(_priority_class, PRIORITY_CLASSES)]


def definition(kind: Kind) -> Json:
    group, version = kind.api_version.split("/")
    name = {"type": "string", "maxLength": unwrap(kind.name_type)[1].max_size}
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object", "properties": {"name": name}},
        "spec": {"description": "What its owner asks for.", **schema_of(kind.spec)},
    }
    subresources: Json = {}
    if kind.status:
        properties["status"] = {
            "description": "What gpupoold last saw.",
            "type": "object",
            "properties": schema_of(kind.status)["properties"],
            # An operator that is newer than its CRD would otherwise write what is pruned for ever.
            "x-kubernetes-preserve-unknown-fields": True,
        }
        subresources["status"] = {}
    if kind.scalable:
        subresources["scale"] = {
            "specReplicasPath": ".spec.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    schema = {
        "description": kind.description,
        "type": "object",
        "required": ["spec"],
        "properties": properties,
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "listKind": f"{kind.name}List",
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "categories": ["gpupoold"],
            },
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    **({"subresources": subresources} if subresources else {}),
                    "additionalPrinterColumns": [dict(column) for column in kind.columns],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _priority_class(each: PriorityClass) -> Json:
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": each.name},
        "value": each.value,
        "preemptionPolicy": "Never",
        "description": "gpupoold's borrowers, which yield to every other pod.",
    }
