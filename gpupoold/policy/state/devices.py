"""Enters DRA's objects in the ledger, and shows nodes and pods as those objects make them.

A class that a pool lends counts as one more resource of each node that has its devices, so
lending needs to know nothing of DRA. Reclaim goes by the devices themselves.
"""

from collections.abc import Iterable
from itertools import zip_longest

import attrs

from gpupoold.api.records import ClaimRef, Node, Tenant
from gpupoold.api.records.devices import DeviceObject, ResourceClaim, ResourceClaimTemplate
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.state.ledger import Ledger
from gpupoold.policy.state.watches import Watches

NodeChange = tuple[Node | None, Node | None]
PodChange = tuple[Tenant | None, Tenant | None]


class Devices:
    """Its methods return changes, from what the ledger has to what it is to have."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._catalog = ledger, ledger.catalog
        self._nodes: dict[str, Node] = {}  # as they were read
        self._waiting: dict[str, tuple[Tenant, Tenant]] = {}  # by UID: as read, and as shown
        self._users: dict[str, set[str]] = {}  # their UIDs, by claim and by template
        self._reserved: dict[str, dict[str, str]] = {}  # by UID and then by claim: any node

    def node_changed(self, old: Node | None, new: Node | None) -> NodeChange:
        node = new or old
        assert node
        if not new and self._nodes.get(node.name) is not old:
            return old, None  # another node has taken its name
        info = self._ledger.nodes.get(node.name)
        before = info.node if old and info else None
        if not new:
            del self._nodes[node.name]
            return before, None
        self._nodes[node.name] = new
        if not ((devices := self._catalog.nodes.get(new.name)) and devices.lendable):
            return before, new
        counts = {name: each.most for name, each in devices.lendable.items() if each.most}
        cards = {name: each.card for name, each in devices.lendable.items()}
        return before, attrs.evolve(new, allocatable={**new.allocatable, **counts}, cards=cards)

    def pod_changed(self, old: Tenant | None, new: Tenant | None) -> PodChange:
        if old and old.waiting:
            for name in _names(old):
                self._users[name].remove(old.uid)
                if not self._users[name]:
                    del self._users[name]
            _, old = self._waiting.pop(old.uid)
        if new and new.waiting:
            for name in _names(new):
                self._users.setdefault(name, set()).add(new.uid)
            _, new = self._waiting[new.uid] = new, self._shown(new)
        return old, new

    def pools_changed(self, pools: Iterable[GPUPool]) -> list[NodeChange]:
        nodes = self._catalog.lend(
            sorted({each.spec.device_class_name or "" for each in pools} - {""})
        )
        if nodes:
            self._ledger.claims.forget()
        return self._nodes_again(nodes)

    def watches_changed(self, watches: Watches) -> None:
        catalog, unreadable = self._catalog, bool(watches.no_devices)
        visible = watches.devices_listed and not unreadable
        if (visible, unreadable) != (catalog.visible, catalog.unreadable):
            catalog.visible, catalog.unreadable = visible, unreadable
            self._ledger.claims.forget()
            self._ledger.off_node_changes += 1
            for name in [*self._ledger.nodes]:
                self._ledger.touch(name)

    def changed(
        self, old: DeviceObject | None, new: DeviceObject | None, now: float
    ) -> tuple[list[NodeChange], list[PodChange]]:
        ledger, record = self._ledger, new or old
        assert record
        claims = [each for each in (old, new) if isinstance(each, ResourceClaim)]
        infos = [ledger.nodes[name] for name in {c.node for c in claims} & ledger.nodes.keys()]
        held = [{r: info.tenants_hold(r) for r in info.devices.lendable} for info in infos]
        nodes = self._catalog.changed(old, new)
        if ledger.claims.changed(record):
            ledger.off_node_changes += 1
            for name in ledger.reserved_nodes():
                ledger.touch(name)
        for info, before in zip(infos, held, strict=True):
            ledger.touch(info.name)
            more = {name: info.tenants_hold(name) - n for name, n in before.items()}
            ledger.end_cooldown(info, {name: n for name, n in more.items() if n > 0})
            ledger.start_cooldown(info, {name: -n for name, n in more.items() if n < 0}, now)
        named = isinstance(record, ResourceClaim | ResourceClaimTemplate)
        uids = set(self._users.get(record.name, ()) if named else ())
        for claim in claims:
            uids.update(claim.reserved_for)
            self._note_consumers(claim)
        return self._nodes_again(nodes), self._pods_again(uids)

    def _note_consumers(self, claim: ResourceClaim) -> None:
        present = self._catalog.claims.get(claim.name)
        for uid in claim.reserved_for:
            nodes = self._reserved.setdefault(uid, {})
            if present and uid in present.reserved_for:
                nodes[claim.name] = present.node
            else:
                nodes.pop(claim.name, None)
            if not nodes:
                del self._reserved[uid]

    def _shown(self, pod: Tenant) -> Tenant:
        # The scheduler allocates a pod's claims just before it binds it. Were the pod still to
        # count as waiting, its own devices would seem to have been taken by another.
        reserved = self._reserved.get(pod.uid, {})
        if (node := max(reserved.values(), default="")) and len(reserved) >= len(pod.shape.claims):
            return attrs.evolve(pod, node=node, waiting=None, claims=(), device_claims=(*reserved,))
        if not (pod.waiting and self._ledger.asks_for_devices(pod.shape)):
            return pod
        refs = tuple(
            self._truest(ref, made)
            for ref, made in zip_longest(pod.shape.claims, pod.device_claims)
            if ref
        )
        waiting = attrs.evolve(pod.waiting, preempts=False)  # no scheduler does for a device
        return attrs.evolve(pod, shape=attrs.evolve(pod.shape, claims=refs), waiting=waiting)

    def _truest(self, ref: ClaimRef, made: str | None) -> ClaimRef:
        """A template makes a job's pods equal, but may have changed since it gave one its claim."""
        claim, template = (
            self._catalog.claims.get(made or ""),
            self._catalog.templates.get(ref.name),
        )
        differs = ref.is_template and claim and (not template or template.spec != claim.spec)
        return ClaimRef(claim.name, False) if claim and differs else ref

    def _nodes_again(self, names: set[str]) -> list[NodeChange]:
        known = (self._nodes[name] for name in names & self._nodes.keys())
        return [self.node_changed(each, each) for each in known]

    def _pods_again(self, uids: set[str]) -> list[PodChange]:
        pods = (self._waiting[uid][0] for uid in uids & self._waiting.keys())
        changes = [self.pod_changed(each, each) for each in pods]
        return [(old, new) for old, new in changes if old != new]


def _names(pod: Tenant) -> set[str]:
    return {each.name for each in pod.shape.claims} | set(pod.device_claims)
