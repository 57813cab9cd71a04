"""The objects of Dynamic Resource Allocation that are watched."""

from functools import partial

from gpupoold.objects import resource_claims as claims
from gpupoold.objects import slices
from gpupoold.objects.optional import Source

_GROUP, _STABLE = "resource.k8s.io", ("v1",)
# Most clusters do not serve these, and lending does not need them.
TAINT_RULES = Source(
    _GROUP, "devicetaintrules", ("v1", "v1beta2", "v1alpha3"), slices.RuleObject, slices.read_rule
)


def dra_sources(namespace: str) -> list[Source]:
    read_claim = partial(claims.read_claim, namespace=namespace)
    source = partial(Source, _GROUP, versions=_STABLE)
    return [
        source("deviceclasses", wire=slices.ClassObject, record=slices.read_class),
        source("resourceslices", wire=slices.SliceObject, record=slices.read_slice),
        source("resourceclaims", wire=claims.ClaimObject, record=read_claim),
        source("resourceclaimtemplates", wire=claims.TemplateObject, record=claims.read_template),
    ]
