"""Pods with `spec.nodeName`, which no scheduler sees, and the kubelet fails if it has no room.

A failed pod stays failed, so a pod that waits for that one node stands in for its next try.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import attrs

from gpupoold.api.records import Requirement, Shape, Tenant, Toleration, Waiting
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.state.ledger import Ledger

_KEPT = 120.0  # seconds: a drain, and then a Job's pause after its third failure
# It names no owner, so that a next try which comes late finds no back-off.
_WAITING = Waiting(preempts=False, verdict="Unschedulable")


class _Refusal(NamedTuple):
    stand_in: Tenant
    until: float
    signs: tuple[Hashable, ...]  # by which the next try is known


class Refusals:
    def __init__(self, demands: Demands) -> None:
        self._demands = demands
        self._by_uid: dict[str, _Refusal] = {}  # oldest first
        self._by_sign: dict[Hashable, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_uid)

    @property
    def next(self) -> float:
        """When `expire` next has something to do."""
        return next((each.until for each in self._by_uid.values()), math.inf)

    def add(self, pod: Tenant, owner: str, now: float) -> None:
        """`pod` is the last record from before the refusal."""
        if not pod.node or pod.terminating or pod.uid in self._by_uid:
            return
        shape = Shape(
            pod.shape.requests,
            pod.shape.namespace,
            node_selector=(Requirement("metadata.name", "In", (pod.node,)),),
            tolerations=(Toleration(operator="Exists"),),
        )
        stand_in = Tenant(
            f"{pod.uid}/next", pod.name, shape, waiting=_WAITING, priority=pod.priority
        )
        # A pod that a scheduler bound can be refused too. Its next try waits, like any other.
        signs = (_place(pod), owner) if owner else (_place(pod),)
        self._by_uid[pod.uid] = _Refusal(stand_in, now + _KEPT, signs)
        for sign in signs:
            self._by_sign.setdefault(sign, {})[pod.uid] = None
        self._demands.tenant_changed(None, stand_in)

    def tried_again(self, pod: Tenant, ledger: Ledger) -> None:
        """A new pod takes the place of one that was refused. If too early, it is refused too."""
        if uids := self._by_sign.get(pod.waiting.owner if pod.waiting else _place(pod)):
            info = ledger.nodes.get(pod.node)
            has_room = info is not None and pod.uid in info.tenants and not info.draining
            self._remove(next(iter(uids)), bound_to=pod.node if has_room else "")

    def expire(self, now: float) -> None:
        while self.next <= now:
            self._remove(next(iter(self._by_uid)))

    def _remove(self, uid: str, bound_to: str = "") -> None:
        stand_in, _, signs = self._by_uid.pop(uid)
        for sign in signs:
            del self._by_sign[sign][uid]
            if not self._by_sign[sign]:
                del self._by_sign[sign]
        bound = attrs.evolve(stand_in, node=bound_to, waiting=None) if bound_to else None
        self._demands.tenant_changed(stand_in, bound)


def _place(pod: Tenant) -> Hashable:
    return pod.node, pod.shape.namespace, frozenset(pod.shape.requests.items())
