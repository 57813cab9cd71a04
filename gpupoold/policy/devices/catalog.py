"""The cluster's slices, classes, claims and templates, and the devices that each node has."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

import attrs

from gpupoold.api.names import device_resource
from gpupoold.api.records.devices import (
    DeviceClass,
    DeviceKind,
    DeviceObject,
    DeviceRequest,
    DeviceTaintRule,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
    SliceDevice,
)
from gpupoold.policy.devices.cards import lendable_among
from gpupoold.policy.devices.cel import DeviceSelector
from gpupoold.policy.devices.node import NodeDevices, current
from gpupoold.policy.indexes import index

R = TypeVar("R")

_NO_DEVICES = NodeDevices((), {})


class Catalog:
    def __init__(self) -> None:
        self.visible = True  # all of these objects have been listed, and may be read
        self.version = 0  # grows whenever a node's devices may have changed
        self.unreadable = False  # the cluster has none of them, or forbids them
        self.classes: dict[str, DeviceClass] = {}
        self.templates: dict[str, ResourceClaimTemplate] = {}
        self.claims: dict[str, ResourceClaim] = {}
        self.allocated: dict[str, dict[str, ResourceClaim]] = {}  # by node, and then by name
        self.leaving = set[str]()  # UIDs of pods whose claims are about to be deallocated
        self.extended: dict[str, str] = {}  # the class behind each extended resource
        self.lent: Sequence[str] = []  # the classes of the pools
        self.nodes: dict[str, NodeDevices] = {}  # under no name, those that no one node owns
        self.samples: dict[DeviceKind, SliceDevice] = {}  # a device of each kind
        self._kinds = Counter[DeviceKind]()
        self._slices: dict[str, dict[str, ResourceSlice]] = {}  # by node, and then by name
        self._rules: dict[str, DeviceTaintRule] = {}
        self._selectors = WeakValueDictionary[str, DeviceSelector]()
        self._own_selectors: list[DeviceSelector] = []  # of classes and rules, which this keeps

    def changed(self, old: DeviceObject | None, new: DeviceObject | None) -> set[str]:
        """Returns the nodes whose devices may now be others."""
        nodes = set[str]()
        for record, present in ((old, False), (new, True)):
            match record:
                case ResourceClaim(name, node=node):
                    index(self.claims, name, record, present)
                    _index_by_node(self.allocated, node, name if node else "", record, present)
                case ResourceClaimTemplate(name):
                    index(self.templates, name, record, present)
                case ResourceSlice(name, node=node):
                    _index_by_node(self._slices, node, name, record, present)
                    nodes.add(node)
                case DeviceClass(name):
                    index(self.classes, name, record, present)
                    nodes.update(self.nodes)
                case DeviceTaintRule(name):
                    index(self._rules, name, record, present)
                    nodes.update(self.nodes)
        if isinstance(old or new, DeviceClass | DeviceTaintRule):
            self._name_extended()
            holders: tuple[DeviceClass | DeviceTaintRule, ...] = (
                *self.classes.values(),
                *self._rules.values(),
            )
            self._own_selectors = [self.selector(e) for each in holders for e in each.selectors]
        return self._rebuild(nodes)

    def lend(self, classes: Sequence[str]) -> set[str]:
        if classes == self.lent:
            return set()
        self.lent = classes
        self._name_extended()
        return self._rebuild({*self.nodes})

    def on(self, node: str) -> NodeDevices:
        return self.nodes.get(node, _NO_DEVICES)

    def selector(self, expression: str) -> DeviceSelector:
        """Its results are remembered for as long as anything refers to it."""
        if not (found := self._selectors.get(expression)):
            found = self._selectors[expression] = DeviceSelector(expression)
        return found

    def selectors_of(self, request: DeviceRequest) -> list[DeviceSelector]:
        """Its class's first."""
        known = self.classes.get(request.device_class)
        return [*map(self.selector, (*(known.selectors if known else ()), *request.selectors))]

    def devices_of(self, name: str, node: NodeDevices) -> int:
        """Those of a class. A device on which its selector fails is taken to be one."""
        if not (node.devices and name in self.classes):
            return 0
        if name not in node.by_class:
            node.by_class[name] = node.set_of(self._selected(name, (), node.devices))
        return node.by_class[name]

    def _selected(
        self, name: str, more: tuple[str, ...], devices: Iterable[SliceDevice]
    ) -> Iterator[SliceDevice]:
        selectors = self.selectors_of(DeviceRequest("", name, selectors=more))
        return (d for d in devices if all(each.matches(d) is not False for each in selectors))

    def _name_extended(self) -> None:
        named = (each for each in self.classes.values() if each.extended_resource)
        self.extended = {device_resource(name): name for name in self.lent}
        self.extended |= {each.extended_resource: each.name for each in named}

    def _rebuild(self, names: set[str]) -> set[str]:
        self.version += bool(names)
        for name in names:
            if old := self.nodes.pop(name, None):
                self._count_kinds(old.devices, -1)
            if slices := [*current(self._slices.get(name, {}).values())]:
                self.nodes[name] = new = self._devices_in(slices)
                self._count_kinds(new.devices, 1)
        return names - {""}

    def _devices_in(self, slices: list[ResourceSlice]) -> NodeDevices:
        devices: dict[str, SliceDevice] = {}
        for each in slices:
            for device in each.devices:
                devices.setdefault(device.id, self._with_taints(device))
        counters = {k: v for each in reversed(slices) for k, v in each.counters.items()}
        node = NodeDevices([*devices.values()], counters)
        for name in self.lent:
            matching = self.devices_of(name, node)
            selectors = self.selectors_of(DeviceRequest("", name))
            sure = node.set_of(
                d for d in node.among(matching) if all(s.matches(d) for s in selectors)
            )
            if found := lendable_among(node, sure):
                node.lendable[device_resource(name)] = found
        return node

    def _with_taints(self, device: SliceDevice) -> SliceDevice:
        driver, _, rest = device.id.partition("/")
        pool, _, name = rest.rpartition("/")
        taints = tuple(
            rule.taint
            for rule in self._rules.values()
            if rule.driver in ("", driver) and rule.pool in ("", pool) and rule.device in ("", name)
            if any(self._selected(rule.device_class, rule.selectors, [device]))
        )
        return attrs.evolve(device, taints=device.taints + taints) if taints else device

    def _count_kinds(self, devices: Iterable[SliceDevice], sign: int) -> None:
        for each in devices:
            self._kinds[each.kind] += sign
            self.samples[each.kind] = each
            if not self._kinds[each.kind]:
                del self._kinds[each.kind], self.samples[each.kind]


def _index_by_node(
    by_node: dict[str, dict[str, R]], node: str, name: str, record: R, present: bool
) -> None:
    index(by_node.setdefault(node, {}), name, record, present)
    if not by_node[node]:
        del by_node[node]
