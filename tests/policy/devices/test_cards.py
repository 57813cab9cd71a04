"""The attributes are those that NVIDIA's and AMD's drivers publish."""

import pytest

from gpupoold.api.start import Device
from gpupoold.policy.cards import CARDS, device_of
from gpupoold.policy.devices.cel import DeviceSelector
from gpupoold.sandbox.devices import CLASS, device_class, gpu, resource_slice
from tests.support.dra import RESOURCE, DraWorld, partitioned, read

GIB = 1 << 30
EVERY_DEVICE = device_class(CLASS) | {"spec": {}}


def amd(kind, profile, gibibytes):
    texts = {"type": kind, "productName": "AMD_Instinct_MI300X", "partitionProfile": profile}
    attributes = {name: {"string": text} for name, text in texts.items()}
    attributes["driverVersion"] = {"version": "6.8.5"}
    capacity = {"memory": {"value": f"{gibibytes}Gi"}}
    device = {"name": "gpu-1-128", "attributes": attributes, "capacity": capacity}
    return resource_slice("a", [device], "gpu.amd.com")


def only_halves():
    made = partitioned("a", 1)
    del made["spec"]["devices"][0]
    return made


@pytest.mark.parametrize(
    ("made", "count", "expected"),
    [
        (
            resource_slice("a", [gpu("a", 0, "NVIDIA-L4"), gpu("a", 1, "NVIDIA-L4"), gpu("a", 2)]),
            1,
            Device("nvidia", "NVIDIA-H100-80GB-HBM3", 81559 << 20, (9, 0), 989, driver=580),
        ),
        (
            only_halves(),
            2,
            Device(
                *("nvidia", "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", 40448 << 20, (9, 0)),
                *(989 * (3 / 7), 3 / 7, True, 580),
            ),
        ),
        (
            amd("amdgpu", "spx_nps1", 192),
            1,
            Device("amd", "AMD_Instinct_MI300X", 192 * GIB, None, 1307),
        ),
        (
            amd("amdgpu-partition", "cpx_nps4", 24),
            1,
            Device("amd", "AMD_Instinct_MI300X", 24 * GIB, None, 1307 / 8, 1 / 8),
        ),
    ],
)
def test_a_card_is_recognised_and_its_claim_selects_just_such_cards(made, count, expected):
    node = DraWorld(a=0).put(EVERY_DEVICE, made).ledger.nodes["a"].node
    found = device_of(node, RESOURCE, CARDS)
    assert found == Device(
        *(getattr(expected, f) for f in Device.__match_args__[:-1]), found.selector
    )
    assert node.allocatable[RESOURCE] == count
    assert sum(map(DeviceSelector(found.selector).matches, read(made).devices)) == count


@pytest.mark.parametrize(
    "made",
    [amd("vfio", "", 192), resource_slice("a", [gpu("a", 0, allowMultipleAllocations=True)])],
)
def test_a_device_for_a_virtual_machine_or_for_several_claims_is_not_lent(made):
    assert RESOURCE not in DraWorld(a=0).put(EVERY_DEVICE, made).ledger.nodes["a"].node.allocatable
