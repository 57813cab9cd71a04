"""The custom resources: GPUPool, InferenceWorkload and InferenceProfile. `crds` defines them."""

import attrs

from gpupoold.api import Json


@attrs.frozen
class Resource:
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    problem: str = ""  # why it is invalid; its `spec` then holds whatever could be read
    status: Json = attrs.field(factory=dict)  # as last stored
