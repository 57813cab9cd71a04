"""The cluster's claims, volumes and storage classes, and what they ask of a waiting pod's node."""

from collections.abc import Iterable
from itertools import islice

import attrs

from gpupoold.api.records import NodeTerms, Requirement, Tenant, VolumeRequest, Volumes
from gpupoold.api.records.storage import Claim, StorageClass, StorageObject, Volume
from gpupoold.policy.indexes import index


class Storage:
    """Its methods return the waiting pods whose volumes have changed, with them filled in.

    A pod's shape says where its volumes can be reached, and not what its claims are called, so
    pods with a claim each in one zone are still equal.
    """

    def __init__(self) -> None:
        self.classes: dict[str, StorageClass] = {}
        self.available: dict[str, Volume] = {}
        self._complete = True  # so a claim or volume that is not here does not exist
        self._claims: dict[str, Claim] = {}
        self._volumes: dict[str, Volume] = {}
        self._volume_of: dict[str, Volume] = {}  # by the claim that it names
        self._claim_of: dict[str, Claim] = {}  # by the volume that it names
        self._pods: dict[str, Tenant] = {}  # by UID: those that wait and have claims
        self._users: dict[str, dict[str, None]] = {}  # their UIDs, by claim

    def pod_changed(self, old: Tenant | None, new: Tenant | None) -> list[Tenant]:
        """Call `resolved` for the pod itself afterwards. The result is of other pods."""
        others: list[str] = []
        if old and old.claims:
            del self._pods[old.uid]
            for name in old.claims:
                del self._users[name][old.uid]
                if not self._users[name]:
                    del self._users[name]
        if new and new.claims:
            self._pods[new.uid] = new
            for name in new.claims:
                users = self._users.setdefault(name, {})
                others += islice(users, len(users) == 1)  # it now shares this claim
                users[new.uid] = None
        return self._again(others)

    def changed(self, old: StorageObject | None, new: StorageObject | None) -> list[Tenant]:
        claims: set[str] = set()
        for record, present in ((old, False), (new, True)):
            match record:
                case Claim(name, volume):
                    index(self._claims, name, record, present)
                    index(self._claim_of, volume, record, present)
                    claims.add(name)
                case Volume(name, _, claim, offer):
                    index(self._volumes, name, record, present)
                    index(self._volume_of, claim, record, present)
                    index(self.available, name if offer else "", record, present)
                    claims |= {claim, self._claim_of[name].name if name in self._claim_of else ""}
                case StorageClass(name):
                    index(self.classes, name, record, present)
                    claims.update(self._users)
        return self._again(uid for name in claims for uid in self._users.get(name, ()))

    def watches_changed(self, *, complete: bool) -> list[Tenant]:
        """A watch that breaks changes nothing at first for the pods that are known."""
        before, self._complete = self._complete, complete
        return self.every_pod() if complete > before else []

    def every_pod(self) -> list[Tenant]:
        return self._again(self._pods)

    def resolved(self, pod: Tenant) -> Tenant:
        if not pod.claims:
            return pod
        affinity: list[NodeTerms] = []
        requests: list[VolumeRequest] = []
        unbound = False
        for name in pod.claims:
            match self._need(name):
                case None:
                    unbound = self._complete
                case VolumeRequest() as request:
                    shared = len(self._users.get(name, ())) > 1
                    requests.append(attrs.evolve(request, shared=shared))
                case terms:
                    affinity += terms
        requests.sort(key=lambda each: each.size)
        volumes = Volumes(tuple(dict.fromkeys(affinity)), tuple(requests), unbound)
        shape = attrs.evolve(pod.shape, volumes=None if volumes == Volumes() else volumes)
        return attrs.evolve(pod, shape=shape)

    def _need(self, name: str) -> tuple[NodeTerms, ...] | VolumeRequest | None:
        """Where a claim's volume is, or what it must be chosen by. None: the pod must wait."""
        if not (claim := self._claims.get(name)):
            return None
        # kube-scheduler names the claim in the volume first, and the claim is written later.
        volume = self._volumes.get(claim.volume) if claim.volume else self._volume_of.get(name)
        if volume:
            return volume.affinity
        storage_class = claim.request and self.classes.get(claim.request.storage_class)
        if not (storage_class and storage_class.binds_late):
            return None
        if claim.selected_node:
            return (((Requirement("metadata.name", "In", (claim.selected_node,)),),),)
        return () if storage_class.provisions and not storage_class.topologies else claim.request

    def _again(self, uids: Iterable[str]) -> list[Tenant]:
        return [self.resolved(self._pods[uid]) for uid in dict.fromkeys(uids)]
