"""Pods with `spec.nodeName`, which no scheduler sees, and the kubelet fails if it has no room.

A failed pod stays failed, so a pod that waits for that one node stands in for its next try.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import attrs

from gpupoold.api.records import Requirement, Shape, Tenant, Toleration, Waiting
from gpupoold.api.records.demand import Demand
from gpupoold.api.records.origins import Origin, job_names
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.state.ledger import Ledger

_KEPT = 120.0  # seconds: a drain, and then a Job's pause after its third failure
_NEXT = "/next"
# It names no owner, so that a next try which comes late finds no back-off.
_WAITING = Waiting(preempts=False, verdict="Unschedulable")


class _Refusal(NamedTuple):
    stand_in: Tenant
    until: float
    request: Hashable  # by which the next try is known


class Refusals:
    def __init__(self, demands: Demands) -> None:
        self._demands = demands
        self._by_uid: dict[str, _Refusal] = {}  # oldest first
        self._by_request: dict[Hashable, dict[str, None]] = {}

    @property
    def next(self) -> float:
        """When `expire` next has something to do."""
        return next((each.until for each in self._by_uid.values()), math.inf)

    def add(self, pod: Tenant, now: float) -> None:
        """`pod` is the last record from before the refusal."""
        # If a scheduler bound it, its next try waits like any other pod.
        if not pod.unadmitted or pod.terminating or pod.uid in self._by_uid:
            return
        shape = Shape(
            pod.shape.requests,
            pod.shape.namespace,
            node_selector=(Requirement("metadata.name", "In", (pod.node,)),),
            tolerations=(Toleration(operator="Exists"),),
        )
        uid = pod.uid + _NEXT
        waiting = attrs.evolve(_WAITING, origin=Origin(jobs=job_names(pod.shape.labels)))
        stand_in = Tenant(uid, pod.name, shape, waiting=waiting, priority=pod.priority)
        self._by_uid[pod.uid] = _Refusal(stand_in, now + _KEPT, _request(pod))
        self._by_request.setdefault(_request(pod), {})[pod.uid] = None
        self._demands.tenant_changed(None, stand_in)

    def tried_again(self, pod: Tenant, ledger: Ledger) -> None:
        """A new pod takes the place of one that was refused. If too early, it is refused too."""
        if self._by_uid and (uids := self._by_request.get(_request(pod))):
            info = ledger.nodes.get(pod.node)
            has_room = info is not None and pod.uid in info.tenants and not info.draining
            self._remove(next(iter(uids)), bound_to=pod.node if has_room else "")

    def expire(self, now: float) -> None:
        while self.next <= now:
            self._remove(next(iter(self._by_uid)))

    def _remove(self, uid: str, bound_to: str = "") -> None:
        stand_in, _, request = self._by_uid.pop(uid)
        del self._by_request[request][uid]
        if not self._by_request[request]:
            del self._by_request[request]
        bound = attrs.evolve(stand_in, node=bound_to, waiting=None) if bound_to else None
        self._demands.tenant_changed(stand_in, bound)


def stands_in(demand: Demand) -> bool:
    return demand.key.endswith(_NEXT)


def _request(pod: Tenant) -> Hashable:
    return pod.node, pod.shape.namespace, frozenset(pod.shape.requests.items())
