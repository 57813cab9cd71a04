"""What surrounds a spec in a manifest, checked as the API server checks it."""

from collections.abc import Mapping
from typing import Annotated, Any

import attrs

from gpupoold.api.schema.fields import LABEL_KEYS, Field, Labels, Namespace, Rule

_ANNOTATIONS = Field(
    rules=(
        attrs.evolve(LABEL_KEYS, holds=lambda self: LABEL_KEYS.holds(map(str.lower, self))),
        Rule(
            "must hold at most 256 KiB",
            lambda self: sum(len((k + v).encode()) for k, v in self.items()) <= 256 << 10,
        ),
    )
)


@attrs.frozen
class Metadata:
    name: str
    namespace: Namespace = ""
    labels: Labels = attrs.field(factory=dict)
    annotations: Annotated[Mapping[str, str], _ANNOTATIONS] = attrs.field(factory=dict)
    finalizers: tuple[str, ...] = ()
    # The rest is there in what `kubectl get -o yaml` saves.
    uid: str = ""
    generate_name: str = ""
    generation: int = 0
    resource_version: str = ""
    self_link: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    deletion_grace_period_seconds: int = 0
    owner_references: tuple[Any, ...] = ()
    managed_fields: tuple[Any, ...] = ()


@attrs.frozen
class Envelope:
    api_version: str
    kind: str
    metadata: Metadata
    spec: Any = None
    status: Any = None
