"""The labels and annotations that a template may add."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

import attrs

from gpupoold.api.resources.pod_template.values import POOL_ONLY, refusal
from gpupoold.api.schema.checks import Wrong, as_member
from gpupoold.api.schema.fields import LABEL_KEYS, Field, Labels, Strict

_WITHIN = r"([^/]*\.)?"  # a domain and all below it
# Keys of labels and annotations alike, by the reason against them.
_RESERVED = {
    "gpupoold sets it": rf"{_WITHIN}gpupoold\.dev/.*|app\.kubernetes\.io/managed-by",
    "it could keep a node from being drained": (
        r"(cluster-autoscaler\.kubernetes\.io|karpenter\.sh)/.*|kubernetes\.io/config\..*"
        r"|autoscaling\.cast\.ai/removal-disabled|spotinst\.io/restrict-scale-down"
    ),
    "a scheduler would rank the borrower among tenants": (
        rf"{_WITHIN}(kueue\.x-k8s\.io|volcano\.sh|kai\.scheduler|run\.ai|koordinator\.sh)/.*"
        rf"|{_WITHIN}scheduling\.(k8s|x-k8s|sigs\.k8s)\.io(/.*)?|pod-group-name|runai/.*"
        rf"|{_WITHIN}yunikorn\.apache\.org/(allow-preemption|placeholder|task-group.*)"
        r"|priorityClassName"
    ),
    "it could hand the pod tenants' GPUs": (
        rf"{_WITHIN}(tensor-fusion\.ai|hami\.io|cdi\.k8s\.io|devices\.gke\.io)/.*"
        rf"|{_WITHIN}(nri\.io|noderesource\.dev)(/.*)?"  # these inject devices and host paths
        r"|nvidia\.com/(no)?use-gpu.*|gpu-(fraction|memory).*|io\.kubernetes\.cri-o\.Devices"
    ),
}
# The forms that security contexts had before they were fields.
_SECURITY = rf"{_WITHIN}security\.(alpha|beta)\.kubernetes\.io/.*"
_ANNOTATION_KEYS = attrs.evolve(
    LABEL_KEYS, holds=lambda self: LABEL_KEYS.holds(map(str.lower, self)), cel=""
)


@attrs.frozen
class PoolMetadata(Strict):
    labels: Annotated[Labels | None, "Added to the pod's.", Field(max_size=32)] = None
    annotations: Annotated[
        Mapping[str, str] | None,
        "Added to the pod's.",
        Field(max_size=64, rules=(_ANNOTATION_KEYS,)),
    ] = None

    REFUSED: ClassVar = {
        "name": refusal("gpupoold names the pod", "string"),
        "namespace": refusal("a borrower runs in the operator's", "string"),
        "finalizers": refusal("a tenant would wait for them", "strings"),
    }

    def __attrs_post_init__(self) -> None:
        for kind, keys in (("labels", self.labels), ("annotations", self.annotations)):
            for key, value in (keys or {}).items():
                if fault := self._fault(key, value):
                    raise Wrong(fault, f"{kind}.{as_member(key)}")

    def _fault(self, key: str, value: str) -> str | None:
        for why, keys in _RESERVED.items():
            if re.fullmatch(keys, key, re.IGNORECASE):
                return f"is not allowed: {why}"
        if key == "app.kubernetes.io/component" and value in ("operator", "gateway", "hub"):
            return f"must not be {value}: the chart's Services and policies select by that"
        return None


@attrs.frozen
class Metadata(PoolMetadata):
    def _fault(self, key: str, value: str) -> str | None:
        is_security = re.fullmatch(_SECURITY, key, re.IGNORECASE)
        return POOL_ONLY if is_security else super()._fault(key, value)
