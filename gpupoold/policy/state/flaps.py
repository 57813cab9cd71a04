"""The faults of nodes that often pass by themselves, and the wait after a fault has passed.

A drain costs minutes of loading. So for a short while, lending counts such a node as it was before,
but starts nothing there. Reclaims never look here: they go by the node as it is.
"""

import math
import re
from typing import NamedTuple

import attrs

from gpupoold.api.records import Borrower, Labels, Node, Resources, Taint
from gpupoold.api.schema.fields import Duration
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo
from gpupoold.settings.units import format_duration

_NO_NETWORK = "NetworkUnavailable"
# The node lifecycle controller's, and those that CNI and CSI agents keep until they are up.
_PASSING_TAINT = re.compile(
    r"node\.kubernetes\.io/(not-ready|unreachable|network-unavailable)|.*/agent-not-ready"
)
# What node-feature-discovery and the vendors' labellers write, but not what steers GPU Operator.
_DISCOVERED = re.compile(
    r"([^/]*\.)?(feature\.node\.kubernetes\.io|amd\.com|nvidia\.com)/(?!.*(config|upgrade))"
)
_NO_DEVICE = re.compile(r"UnexpectedAdmissionError.* allocate un(healthy|registered) device")
_LABELS_TAKE = 5  # times the patience: node-feature-discovery looks only once a minute
_ONE_BURST = 10.0  # a fault that is back this soon has not recurred, but goes on
_FORGIVEN_AFTER = 3600.0
_MOST_DOUBLINGS = 5
# What a spell is about, if not a device plugin's resource. No resource has these names.
_READY, _PRESSURE, _LABELS = "ready", "pressure", "labels"


@attrs.frozen
class NodeSettings:
    """The `operator.nodes` section of the overlay directory."""

    patience: Duration = 30  # for a node's fault to pass, before its borrowers drain
    recovery: Duration = 60  # that it must then be well, before it is lent again

    @property
    def label_patience(self) -> float:
        return self.patience * _LABELS_TAKE


@attrs.define
class _Spell:
    fault: Cause
    stay_until: float  # borrowers may
    times: int  # that it has come lately. With 0, there is no wait after it
    ended: float = math.inf
    gpus: int = 0  # that the node had
    labels: Labels = attrs.Factory(dict)  # that it has lost

    @property
    def doubt_until(self) -> float:
        return min(self.stay_until, self.ended)


class Standing(NamedTuple):
    hold: Cause | None = None  # why nothing may be started there
    in_doubt: bool = False  # a fault has not passed yet
    ready_since: float = -math.inf  # when its kubelet could report on pods again
    changes_at: float = math.inf


_WELL = Standing()


def is_discovered(label: str) -> bool:
    return bool(_DISCOVERED.match(label))


class Flaps:
    def __init__(self, settings: NodeSettings) -> None:
        self.settings = settings
        self.watching_since = math.inf
        self._spells: dict[str, dict[str, _Spell]] = {}  # the last of each kind, by node

    def as_before(self, node: Node, now: float) -> Node:
        """The node as lending is to count it."""
        for kind, spell in self._spells.get(node.name, {}).items():
            if now < spell.doubt_until:
                node = _without(node, kind, spell)
        return node

    def standing(self, node: str, resource: str, now: float) -> Standing:
        if not (spells := self._spells.get(node)):
            return _WELL
        holds = []
        for kind in spells.keys() & {_READY, _PRESSURE, _LABELS, resource}:
            spell = spells[kind]
            if now < spell.doubt_until:
                holds.append((True, spell.doubt_until, kind, Why.NODE_IN_DOUBT(spell.fault)))
            elif spell.times and now < (until := spell.ended + self._wait(spell)) < math.inf:
                why = Why.NODE_RELAPSED if spell.times > 1 else Why.NODE_RECOVERING
                cause = why(spell.fault, format_duration(self._wait(spell)))
                holds.append((False, until, kind, cause))
        in_doubt, *_, hold = max(holds, default=(False, 0, "", None))
        ready_since = spells[_READY].doubt_until if _READY in spells else -math.inf
        ends = *(each[1] for each in holds), *(each.doubt_until for each in spells.values())
        changes_at = min((end for end in ends if end > now), default=math.inf)
        return Standing(hold, in_doubt, ready_since, changes_at)

    def node_changed(self, old: Node | None, new: Node, now: float) -> None:
        self.watching_since = min(self.watching_since, now)
        if not old:
            self.forget(new.name)
        # A node that has only just joined is not ready yet, which is no fault.
        self._follow(new.name, _READY, _unready(new), now, counts=bool(old))
        pressure = None if new.pressure in ("", _NO_NETWORK) else Why.NODE_PRESSURE(new.pressure)
        self._follow(new.name, _PRESSURE, pressure, now)
        if old and old.allocatable != new.allocatable:
            self._devices_changed(new.name, old.allocatable, new.allocatable, now)
        if old and old.labels != new.labels:
            self._labels_changed(new.name, old.labels, new.labels, now)

    def forget(self, node: str) -> None:
        self._spells.pop(node, None)

    def tenant_bound(self, info: NodeInfo, requests: Resources, now: float) -> None:
        """If the cards that are left would do for the tenants, borrowers must not keep them."""
        left = info.node.allocatable if info.node else {}
        for kind, spell in self._spells.get(info.name, {}).items():
            if spell.gpus and kind in requests and info.tenancy.get(kind, 0) <= left.get(kind, 0):
                spell.stay_until, spell.ended = min(spell.stay_until, now), min(spell.ended, now)

    def borrower_failed(self, borrower: Borrower, now: float) -> None:
        """A kubelet refuses pods for a lost device plugin before it reports the loss, if ever."""
        node, resource = borrower.node, borrower.resource
        if _NO_DEVICE.match(borrower.error) and not self._open(node, resource, now):
            self._begin(node, resource, Why.NO_DEVICES(), now).ended = now

    # What a new leader makes of faults that began before this process watched.

    def assume_was_ready(self, node: str) -> None:
        if (spell := self._spells.get(node, {}).get(_READY)) and not spell.times:
            spell.times, spell.stay_until = 1, self.watching_since + self.settings.patience

    def assume_had_gpus(self, node: str, resource: str, gpus: int) -> None:
        spell = _Spell(Why.NO_DEVICES(), self.watching_since + self.settings.patience, 1, gpus=gpus)
        self._spells.setdefault(node, {}).setdefault(resource, spell)

    def assume_had_labels(self, node: str, labels: Labels) -> None:
        until = self.watching_since + self.settings.label_patience
        spell = _Spell(Why.LABELS_GONE(min(labels)), until, 0, until, labels=labels)
        self._spells.setdefault(node, {}).setdefault(_LABELS, spell)

    def assume_recovering(self, node: str) -> None:
        if not self._spells.get(node):
            spell = _Spell(Why.EARLIER_FAULT(), -math.inf, 1, self.watching_since)
            self._spells[node] = {_PRESSURE: spell}

    def _wait(self, spell: _Spell) -> float:
        return math.ldexp(self.settings.recovery, min(spell.times - 1, _MOST_DOUBLINGS))

    def _open(self, node: str, kind: str, now: float) -> _Spell | None:
        spell = self._spells.get(node, {}).get(kind)
        return spell if spell and now < spell.ended else None

    def _begin(self, node: str, kind: str, fault: Cause, now: float) -> _Spell:
        spells, times = self._spells.setdefault(node, {}), 1
        patience = 0 if kind == _PRESSURE else self.settings.patience  # a kubelet is evicting
        if (last := spells.get(kind)) and last.times:
            well_for = now - last.ended
            if well_for < self._wait(last) + _FORGIVEN_AFTER:
                times = last.times + (well_for > _ONE_BURST)
            # Patience comes back as slowly as it went, so a node that is mostly down is left.
            patience = min(patience, max(0, last.stay_until - last.ended) + well_for)
        spells[kind] = _Spell(fault, now + patience, times)
        return spells[kind]

    def _follow(
        self, node: str, kind: str, fault: Cause | None, now: float, *, counts: bool = True
    ) -> None:
        if spell := self._open(node, kind, now):
            if not fault:
                spell.ended = now
        elif fault:
            spell = self._begin(node, kind, fault, now)
            if not counts:
                spell.times, spell.stay_until = 0, now

    def _devices_changed(self, node: str, old: Resources, new: Resources, now: float) -> None:
        for resource in (name for name in {*old, *new} if "/" in name):
            had, has = old.get(resource, 0), new.get(resource, 0)
            if not (spell := self._open(node, resource, now)):
                if has >= had:
                    continue
                spell = self._begin(node, resource, Why.NO_DEVICES(), now)
                spell.gpus = had
            if has < spell.gpus:
                spell.fault = Why.FEWER_DEVICES(has, spell.gpus) if has else Why.NO_DEVICES()
            # A failed card may never be back, so the others do not wait for it.
            short = spell.stay_until if has < spell.gpus else now
            spell.ended = max(short, now) if has else math.inf

    def _labels_changed(self, node: str, old: Labels, new: Labels, now: float) -> None:
        spell = self._open(node, _LABELS, now)
        had = {**(spell.labels if spell else {}), **old}
        if lost := {key: had[key] for key in had.keys() - new.keys() if is_discovered(key)}:
            until = spell.stay_until if spell else now + self.settings.label_patience
            spell = _Spell(Why.LABELS_GONE(min(lost)), until, 0, until, labels=lost)
            self._spells.setdefault(node, {})[_LABELS] = spell
        elif spell:
            del self._spells[node][_LABELS]


def _passes(taint: Taint) -> bool:
    return bool(_PASSING_TAINT.fullmatch(taint.key))


def _unready(node: Node) -> Cause | None:
    if not node.ready:
        return Why.NODE_NOT_READY()
    if node.pressure == _NO_NETWORK:
        return Why.NODE_PRESSURE(_NO_NETWORK)
    return next((Why.NODE_TAINT(each.key) for each in node.taints if _passes(each)), None)


def _without(node: Node, kind: str, spell: _Spell) -> Node:
    if kind == _LABELS:
        return attrs.evolve(node, labels={**spell.labels, **node.labels})
    if kind == _READY:
        taints = tuple(each for each in node.taints if not _passes(each))
        pressure = "" if node.pressure == _NO_NETWORK else node.pressure
        return attrs.evolve(node, ready=True, taints=taints, pressure=pressure)
    return attrs.evolve(node, allocatable={**node.allocatable, kind: spell.gpus})
