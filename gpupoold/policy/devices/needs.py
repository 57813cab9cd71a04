"""What one pod's claims come to on one node."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice, product
from operator import or_
from typing import NamedTuple

import attrs

from gpupoold.api.records.devices import (
    ClaimSpec,
    DeviceRequest,
    MatchAttribute,
    Scalar,
    SliceDevice,
    is_identity,
)
from gpupoold.policy.devices.allocator import Ask, Way, Ways
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.devices.cel import DeviceSelector
from gpupoold.policy.devices.node import Lendable, NodeDevices, barring
from gpupoold.policy.selectors import tolerates

_MAX_REQUESTS = 16  # of a pod, with their subrequests
_MAX_PARTS = 16  # its selectors and constraints
_MAX_WAYS = 64
_MAX_DEVICES = 32  # that Kubernetes allocates to one claim
_LOOK_UP = 0.05  # the cost of finding that something is known already
NEVER = 1 << 30


class Needs(NamedTuple):
    own: tuple[Ways, ...] = ()  # for each claim of which every pod gets its own
    shared: tuple[tuple[str, Ways], ...] = ()  # for each that pods name, with its name
    among: int = 0  # every device that it may take
    least: int = 0  # of those
    doubt: str = ""  # why it cannot be told which of the lent ones it could use


NOTHING = Needs()
_IMPOSSIBLE = Needs(((),), least=NEVER)


def claims_of(asked: Sequence[tuple[Needs, int]]) -> tuple[Ways, ...]:
    """All the claims of so many pods with each of those needs."""
    shared = {name: ways for needs, _ in asked for name, ways in needs.shared}
    own = (ways for needs, pods in asked for ways in needs.own for _ in range(pods))
    return *own, *shared.values()


def kept_for(asked: Sequence[tuple[Needs, int]], lendable: Lendable, node: NodeDevices) -> int:
    """How many of the devices must stay unlent for those pods.

    A borrower's claim gets any of them, so for pods that prefer some it is all.
    """
    near = node.overlapping(lendable.devices) if asked else 0
    asked = [(needs, pods) for needs, pods in asked if needs.among & near]
    claims = claims_of(asked)
    is_odd = any(needs.doubt or needs.among & node.partitions for needs, _ in asked)
    if is_odd or any(len(ways) > 1 for ways in claims):
        return lendable.most
    asks = [ask for (way,) in claims for ask in way if ask.among & lendable.devices]
    takes_any = all(not lendable.devices & ~each.among for each in asks)
    return sum(each.amount for each in asks) if takes_any else lendable.most


class PodClaims:
    """A pod's claims as the catalog has them now."""

    def __init__(self, catalog: Catalog, claims: list[tuple[str, ClaimSpec]]) -> None:
        """A claim has a name if it exists apart from the pod."""
        self.missing = ""  # the name of a claim or a template
        self.nodes = set[str]()  # on which those are that have been allocated
        self._catalog = catalog
        self._problem = next((spec.problem for _, spec in claims if spec.problem), "")
        requests = [r for _, spec in claims for choices in spec.requests for r in choices]
        parts = sum(len(spec.constraints) for _, spec in claims)
        parts += sum(len(each.selectors) for each in requests)
        if len(requests) > _MAX_REQUESTS or parts > _MAX_PARTS:
            self._problem = "it has too many requests, selectors or constraints"
            classes = [*dict.fromkeys(each.device_class for each in requests)][:_MAX_REQUESTS]
            requests = [DeviceRequest("any", name) for name in classes]
            claims = [("", ClaimSpec((tuple(requests),)))]
        self._requests, self._claims = requests, claims
        self.size = sum(each.count or _MAX_DEVICES for each in requests)  # roughly
        self.shared = {name for name, _ in claims if name}
        self._selectors = {e: catalog.selector(e) for each in requests for e in each.selectors}
        self.reset()

    def reset(self) -> None:
        """Call this when a class has changed, or the devices that no one node owns."""
        self._by_layout: dict[Hashable, Needs] = {}
        self._evaluated, self._left = -1, iter(list[float]())  # the catalog's version, and the rest
        attributes = (each.attribute for _, spec in self._claims for each in spec.constraints)
        selectors = (each for r in self._requests for each in self._catalog.selectors_of(r))
        self._tells_apart = any(map(is_identity, attributes)) or any(
            e.tells_apart for e in selectors
        )

    def evaluations(self) -> Iterator[float]:
        """Evaluates the selectors on the cluster's devices, going on from where it was left.

        It yields the cost of each piece of work, where a plain selector on one device costs 1.
        """
        for cost in self._left:  # noqa: UP028 (`yield from` would close it when this is dropped)
            yield cost
        if self._evaluated != self._catalog.version:
            self._evaluated, self._left = self._catalog.version, self._evaluate()
            yield from self.evaluations()

    def _evaluate(self) -> Iterator[float]:
        catalog, nodes = self._catalog, [*self._catalog.nodes.items()]
        if len(self._by_layout) > 2 * len(nodes):
            self._by_layout.clear()
        for request in self._requests:
            selectors = catalog.selectors_of(request)
            devices: Iterable[SliceDevice] = [*catalog.samples.values()]
            if any(each.tells_apart for each in selectors):
                devices = (each for _, node in nodes for each in node.devices)
            for device in devices:
                for selector in selectors:
                    yield _LOOK_UP if selector.key(device) in selector.results else selector.cost
                    if selector.matches(device) is False:
                        break
        for name, node in nodes if self._tells_apart else ():  # which a search would have to do
            yield _LOOK_UP if node in self._by_layout else 1
            self.on(name, node)

    def on(self, name: str, node: NodeDevices) -> Needs:
        if self.missing or (self.nodes and self.nodes != {name}):
            return _IMPOSSIBLE
        key = node if self._tells_apart or node.partitions else node.layout
        if (needs := self._by_layout.get(key)) is None:
            here = _OnNode(self._catalog, self._selectors, node, self._problem)
            needs = here.of(self._claims)
            if not here.has_guessed:
                self._by_layout[key] = needs
        return needs


@attrs.define
class _OnNode:
    _catalog: Catalog
    _selectors: Mapping[str, DeviceSelector]
    _node: NodeDevices
    _problem: str
    has_guessed: bool = False  # the result of a selector that is yet to be evaluated

    def of(self, claims: list[tuple[str, ClaimSpec]]) -> Needs:
        found = [(name, self._ways(spec)) for name, spec in claims]
        if not all(ways for _, ways in found):
            return _IMPOSSIBLE
        asks = (ask for _, ways in found for way in ways for ask in way)
        among = reduce(or_, (each.among for each in asks), 0)
        own = tuple(ways for name, ways in found if not name and () not in ways)
        shared = tuple((name, ways) for name, ways in found if name and () not in ways)
        least = sum(min(sum(each.amount for each in way) for way in ways) for ways in own)
        lent = reduce(or_, (each.devices for each in self._node.lendable.values()), 0)
        matters = self._problem and among & self._node.overlapping(lent)
        return Needs(own, shared, among, least, self._problem if matters else "")

    def _ways(self, spec: ClaimSpec) -> Ways:
        choices = [[(each.name, self._ask(each)) for each in group] for group in spec.requests]
        usable = [[(name, ask) for name, ask in group if ask] for group in choices]
        ways = [*islice(self._within(usable, spec.constraints), _MAX_WAYS + 1)]
        if len(ways) > _MAX_WAYS:
            self._problem = "there are too many ways to allocate it"
            among = reduce(or_, (ask.among for group in usable for _, ask in group))
            return ((Ask(1, among),),)
        return tuple(dict.fromkeys(way for way in ways if way is not None))

    def _within(
        self, choices: list[list[tuple[str, Ask]]], constraints: tuple[MatchAttribute, ...]
    ) -> Iterator[Way | None]:
        """None for each way that was tried in vain, so that the caller can count the tries."""
        for chosen in product(*choices):
            asks = {name: ask for name, ask in chosen if ask.amount}
            bound = [(c, [*filter(_applies(c), asks)]) for c in constraints]
            bound = [(each, names) for each, names in bound if names]
            groups = (self._groups(each.attribute, asks[names[0]]) for each, names in bound)
            for picked in product(*groups):
                narrow = dict(asks)
                for (_, names), group in zip(bound, picked, strict=True):
                    narrow |= {n: Ask(narrow[n].amount, narrow[n].among & group) for n in names}
                way = tuple(narrow.values())
                fits = all(each.among.bit_count() >= each.amount for each in way)
                yield way if fits and sum(each.amount for each in way) <= _MAX_DEVICES else None

    def _groups(self, attribute: str, ask: Ask) -> list[int]:
        """The devices with each value of the attribute that would do for the ask."""
        groups: dict[Scalar, int] = {}
        for device in self._node.devices:
            value = dict(device.kind.attributes + device.identity).get(attribute, frozenset())
            for each in value if isinstance(value, frozenset) else (value,):
                groups[each] = groups.get(each, 0) | self._node.bits[device.id]
        return [
            each for each in groups.values() if (each & ask.among).bit_count() >= ask.amount
        ] or [0]

    def _ask(self, request: DeviceRequest) -> Ask | None:
        """It asks for none if devices that several nodes or claims can use would meet it."""
        ask = self._ask_on(self._node, request)
        elsewhere = not ask and self._ask_on(self._catalog.on(""), request)
        return Ask(0, 0) if elsewhere else ask

    def _ask_on(self, node: NodeDevices, request: DeviceRequest) -> Ask | None:
        of_class = node.among(self._catalog.devices_of(request.device_class, node))
        matching = node.set_of(each for each in of_class if self._matches(request, each))
        barred = node.set_of(
            each
            for each in node.among(matching & node.tainted)
            if not all(tolerates(request.tolerations, taint) for taint in barring(each))
        )
        if (usable := matching & ~barred) & node.shareable:
            return Ask(0, 0)
        amount = matching.bit_count() if request.count is None else request.count
        return Ask(amount, usable) if 0 < amount <= usable.bit_count() else None

    def _matches(self, request: DeviceRequest, device: SliceDevice) -> bool:
        """Nothing is evaluated here, so that a search's time does not depend on the selectors."""
        problem = ""
        for selector in map(self._selectors.__getitem__, request.selectors):
            if (key := selector.key(device)) not in selector.results:
                self.has_guessed = True
            elif (result := selector.results[key]) is None:
                problem = selector.problem
            elif not result:
                return False
        self._problem = self._problem or problem
        return True


def _applies(constraint: MatchAttribute) -> Callable[[str], bool]:
    listed = constraint.requests
    return lambda name: not listed or name in listed or name.partition("/")[0] in listed
