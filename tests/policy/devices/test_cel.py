import pytest

from gpupoold.policy.devices.cel import DeviceSelector
from gpupoold.sandbox.devices import gpu, resource_slice
from tests.support.dra import ATTRIBUTES as A
from tests.support.dra import read

MEMORY = "device.capacity['gpu.nvidia.com'].memory"
(DEVICE,) = read(resource_slice("a", [gpu("a", 3)])).devices
# The tests against a real scheduler use these too.
SELECTORS = {
    "device.driver == 'gpu.nvidia.com'": True,
    f"{A}.productName.lowerAscii().matches('^.*h100.*$')": True,
    f"{A}.productName.contains('A100')": False,
    f"{MEMORY}.compareTo(quantity('79Gi')) >= 0": True,
    f"{MEMORY}.isGreaterThan(quantity('80Gi'))": False,
    f"{MEMORY}.sub(quantity('1Mi')).isLessThan({MEMORY})": True,
    f"{MEMORY} == quantity('81559Mi') && {MEMORY}.asInteger() > 1000": True,
    f"{A}.cudaComputeCapability.isGreaterThan(semver('8.9.0'))": True,
    f"{A}.cudaComputeCapability == semver('9.0.0')": True,
    f"{A}.cudaComputeCapability.compareTo(semver('9.0.0-rc1')) > 0": True,
    f"{A}.driverVersion.major() < 580": False,
    f"cel.bind(a, {A}, a.type == 'gpu' && has(a.profile))": False,
    f"{A}.?profile.orValue('none') == 'none'": True,
    f"['H100', 'B200'].exists(name, {A}.productName.contains(name))": True,
    "has(device.attributes['other.example.com'].model)": False,
    "'other.example.com' in device.attributes": False,
}


@pytest.mark.parametrize(("expression", "matches"), SELECTORS.items())
def test_a_selector_is_evaluated_once_for_like_devices(expression, matches):
    selector = DeviceSelector(expression)
    assert (selector.matches(DEVICE), selector.tells_apart) == (matches, False)


def test_one_that_names_a_device_tells_like_ones_apart():
    selector = DeviceSelector(f"{A}.uuid == 'GPU-a-3'")
    (like,) = read(resource_slice("a", [gpu("a", 2)])).devices
    assert like.kind == DEVICE.kind
    assert [*map(selector.matches, (DEVICE, like))] == [True, False]


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        (f"isURL({A}.type)", "a part of CEL that gpupoold lacks"),
        (f"{A}.absent == 1", "fails on a device"),
        (f"{A}['uu' + 'id'] == 'GPU-a-3'", "fails on a device"),
        ("quantity('much') == quantity('1')", "fails on a device"),
        ("[1].all(a, [1].all(b, [1].all(c, true)))", "too many loops"),
        ("[1].all(a, [1].all(b, [1].all // hidden\n (c, true)))", "too many loops"),
        ("'a'.replace('a', 'aa').replace('a', 'aa') != ''", "too many loops"),
        (" || ".join(["false"] * 300), "too long"),
    ],
)
def test_one_that_cannot_be_evaluated_has_no_result(expression, problem):
    selector = DeviceSelector(expression)
    assert selector.matches(DEVICE) is None
    assert problem in selector.problem
