"""Turns ResourceSlices, DeviceClasses and DeviceTaintRules into records."""

import sys
from collections.abc import Iterable
from functools import lru_cache

import msgspec

from gpupoold.api.records import Taint
from gpupoold.api.records.devices import (
    Counters,
    DeviceClass,
    DeviceKind,
    DeviceTaintRule,
    ResourceSlice,
    Scalar,
    SliceDevice,
    is_identity,
    parse_version,
)
from gpupoold.kube.wire import Meta, Wire
from gpupoold.settings.units import parse_quantity


class _Expression(Wire):
    expression: str = ""


class CelSelector(Wire):
    cel: _Expression | None = None


def expressions(selectors: Iterable[CelSelector]) -> tuple[str, ...]:
    return tuple(each.cel.expression for each in selectors if each.cel)


class _Attribute(Wire):
    string: str | None = None
    version: str | None = None
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")
    strings: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    ints: tuple[int, ...] = ()
    bools: tuple[bool, ...] = ()


class _Amount(Wire):
    value: str | int | float = 0


class _CounterSet(Wire):
    name: str = ""  # in a slice's own
    counter_set: str = ""  # in what a device consumes
    counters: dict[str, _Amount] = {}


class _Device(Wire):
    name: str
    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, _Amount] = {}
    consumes_counters: tuple[_CounterSet, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False


class _Pool(Wire):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(Wire):
    driver: str
    pool: _Pool
    node_name: str = ""
    devices: tuple[_Device, ...] | None = None
    shared_counters: tuple[_CounterSet, ...] = ()


class SliceObject(Wire):
    metadata: Meta
    spec: _SliceSpec


def read_slice(wire: SliceObject) -> ResourceSlice:
    spec = wire.spec
    pool = f"{spec.driver}/{spec.pool.name}"
    return ResourceSlice(
        wire.metadata.name,
        pool,
        sys.intern(spec.node_name),
        tuple(_device(each, spec.driver, pool) for each in spec.devices or ()),
        _counters(spec.shared_counters, pool),
        spec.pool.generation,
        spec.pool.resource_slice_count,
    )


def _device(wire: _Device, driver: str, pool: str) -> SliceDevice:
    def qualified(name: str) -> str:
        return sys.intern(name if "/" in name else f"{driver}/{name}")

    attributes = [(qualified(name), _value(each)) for name, each in wire.attributes.items()]
    capacity = ((qualified(name), _amount(each)) for name, each in wire.capacity.items())
    common = tuple(each for each in attributes if not is_identity(each[0]))
    return SliceDevice(
        f"{pool}/{wire.name}",
        _interned(DeviceKind(driver, common, tuple(capacity))),
        tuple(each for each in attributes if is_identity(each[0])),
        wire.taints,
        _counters(wire.consumes_counters, pool),
        wire.allow_multiple_allocations,
    )


@lru_cache(maxsize=4096)
def _interned(kind: DeviceKind) -> DeviceKind:
    return kind


def _value(wire: _Attribute) -> Scalar | frozenset[Scalar]:
    for each in (wire.string, wire.number, wire.flag, wire.version and parse_version(wire.version)):
        if each is not None:
            return each
    return frozenset((*wire.strings, *wire.ints, *wire.bools, *map(parse_version, wire.versions)))


def _amount(wire: _Amount) -> int:
    return parse_quantity(str(wire.value))


def _counters(sets: Iterable[_CounterSet], pool: str) -> Counters:
    return {
        (sys.intern(f"{pool}/{each.name or each.counter_set}"), sys.intern(name)): _amount(amount)
        for each in sets
        for name, amount in each.counters.items()
    }


class _ClassSpec(Wire):
    selectors: tuple[CelSelector, ...] = ()
    extended_resource_name: str = ""  # the API server drops it unless the scheduler may use it


class ClassObject(Wire):
    metadata: Meta
    spec: _ClassSpec


def read_class(wire: ClassObject) -> DeviceClass:
    spec = wire.spec
    return DeviceClass(wire.metadata.name, expressions(spec.selectors), spec.extended_resource_name)


class _TaintSelector(Wire):
    driver: str = ""
    pool: str = ""
    device: str = ""
    device_class_name: str = ""
    selectors: tuple[CelSelector, ...] = ()


class _RuleSpec(Wire):
    taint: Taint
    device_selector: _TaintSelector | None = None  # without one, it taints nothing


class RuleObject(Wire):
    metadata: Meta
    spec: _RuleSpec


def read_rule(wire: RuleObject) -> DeviceTaintRule | None:
    if not (of := wire.spec.device_selector):
        return None
    names = of.driver, of.pool, of.device, of.device_class_name
    return DeviceTaintRule(wire.metadata.name, wire.spec.taint, *names, expressions(of.selectors))
