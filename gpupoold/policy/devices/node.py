"""One node's devices."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from gpupoold.api.records import DeviceCard, Taint
from gpupoold.api.records.devices import Counters, ResourceSlice, SliceDevice

_HARMLESS = "None"  # the effect of a taint that only informs


class Lendable(NamedTuple):
    """The devices of a class that borrowers may have on a node, which are all alike."""

    devices: int
    most: int  # that can be allocated at once
    card: DeviceCard


class NodeDevices:
    """It is made anew whenever a slice, a class or a rule changes."""

    def __init__(self, devices: Sequence[SliceDevice], counters: Counters) -> None:
        self.devices = devices
        self.counters = counters
        self.bits = {each.id: 1 << at for at, each in enumerate(devices)}
        self.all = (1 << len(devices)) - 1
        self.tainted = self.set_of(each for each in devices if any(barring(each)))
        self.shareable = self.set_of(each for each in devices if each.shareable)
        self.partitions = self.set_of(each for each in devices if each.consumes)
        self.by_class: dict[str, int] = {}  # those that have been asked for
        self.lendable: dict[str, Lendable] = {}  # by the resource that stands for the class
        # Equal for nodes on which any claim that names no device matches the same ones.
        self.layout: Hashable = _Layout((e.kind, e.taints, e.shareable) for e in devices)

    def set_of(self, devices: Iterable[SliceDevice]) -> int:
        return sum(self.bits[each.id] for each in devices)

    def among(self, devices: int) -> Iterator[SliceDevice]:
        return (self.devices[bit.bit_length() - 1] for bit in each_of(devices))

    def counters_left(self, allocated: int) -> Counter[tuple[str, str]]:
        left = Counter(self.counters)
        for each in self.among(allocated & self.partitions):
            left.subtract(each.consumes)
        return left

    def first_fit(self, wanted: int, allocated: int = 0) -> int:
        """Those that kube-scheduler would hand out one after another, until none is left."""
        free = wanted & ~allocated
        if not free & self.partitions:
            return free
        left, found = self.counters_left(allocated), 0
        for each in self.among(free):
            if all(left[name] >= amount for name, amount in each.consumes.items()):
                left.subtract(each.consumes)
                found |= self.bits[each.id]
        return found

    def overlapping(self, devices: int) -> int:
        """They, and those that draw on the same counters."""
        sets = {name for each in self.among(devices) for name, _ in each.consumes}
        others = self.among(self.partitions if sets else 0)
        return devices | self.set_of(e for e in others if any(n in sets for n, _ in e.consumes))


class _Layout:
    """Compared by identity, since it is a key for every node of a search."""

    _known: "WeakValueDictionary[Hashable, _Layout]" = WeakValueDictionary()

    def __new__(cls, parts: Iterable[Hashable]) -> "_Layout":
        return cls._known.setdefault(tuple(parts), super().__new__(cls))


def each_of(devices: int) -> Iterator[int]:
    while devices:
        yield (bit := devices & -devices)
        devices ^= bit


def barring(device: SliceDevice) -> Iterator[Taint]:
    return (each for each in device.taints if each.effect != _HARMLESS)


def current(slices: Iterable[ResourceSlice]) -> Iterator[ResourceSlice]:
    """Of each pool, its newest generation. Until all of that has come, the older slices too."""
    pools: dict[str, list[ResourceSlice]] = {}
    for each in sorted(slices, key=lambda each: (-each.generation, each.name)):
        pools.setdefault(each.pool, []).append(each)
    for _, (first, *others) in sorted(pools.items()):
        newest = [first, *(each for each in others if each.generation == first.generation)]
        yield from newest if len(newest) >= first.slices else (first, *others)
