"""Claims, which any tenant can write, and the slices that drivers publish."""

from contextlib import suppress

import msgspec
from hypothesis import given, settings

from gpupoold.policy.devices.cel import DeviceSelector
from gpupoold.sandbox import objects
from gpupoold.sandbox.devices import request, template, with_claims
from tests.policy.devices.test_cel import DEVICE, SELECTORS
from tests.support import dra
from tests.support.fuzz import damaged, edited_text

_EITHER = dra.first_available(request(2, dra.uuid_in("b", 0, 1)), request(0, allocationMode="All"))
_TOLERANT = request(name="more", tolerations=[{"key": "a", "operator": "Exists"}])
SPECS = [
    template("odd", _EITHER, _TOLERANT, constraints=[dra.SAME_ROOT | {"requests": ["gpus"]}])[
        "spec"
    ]
]


@settings(max_examples=60)
@given(damaged(SPECS, keep_types=True), damaged([dra.partitioned("b", 2)["spec"]], keep_types=True))
def test_no_claim_and_no_slice_keeps_another_tenant_waiting(claim, cards):
    world, odd = dra.DraWorld(a=2, b=0).lent_in_full(), template("odd") | {"spec": claim}
    for each in (dra.partitioned("b", 2) | {"spec": cards}, odd):
        with suppress(msgspec.ValidationError, ValueError):  # the informer sets it aside
            world.put(each)
    world.refused(dra.claimant("odd", odd, nodeSelector={"kubernetes.io/hostname": "b"}))
    job = objects.tenant("job", nodeSelector={"kubernetes.io/hostname": "a"})
    assert "a/gpu-1" in world.refused(*with_claims(job))


@given(edited_text([*SELECTORS]).map(lambda text: text.encode(errors="replace").decode()))
def test_a_selector_has_a_result_or_a_cause(expression):
    selector = DeviceSelector(expression or "true")
    assert (selector.matches(DEVICE) is None) == bool(selector.problem)
