"""The pools, workloads and profiles that the cluster holds."""

from contextlib import suppress
from datetime import datetime
from typing import TypeVar

import attrs

from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.serving import Serving, stored_servings

R = TypeVar("R", bound=CustomResource)


def same_but_for_status(one: CustomResource, other: CustomResource) -> bool:
    return attrs.evolve(one, status=other.status) == other


class CustomResources:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace  # the only one that is served
        self.by_uid: dict[str, CustomResource] = {}
        self.version = 0  # grows with every change but one of status
        self._servings: dict[str, tuple[Serving, ...]] = {}  # by UID

    def update(self, old: CustomResource | None, new: CustomResource | None) -> None:
        if new:
            self.by_uid[new.uid] = new
            own = new.namespace == self.namespace
            self._servings[new.uid] = stored_servings(new.status) if own else ()
        elif old:
            del self.by_uid[old.uid], self._servings[old.uid]
        self.version += not (old and new and same_but_for_status(old, new))

    def served(self, kind: type[R]) -> dict[str, R]:
        """By name. During a relist a recreated object is there twice, and the later one wins."""
        own = (each for each in self.by_uid.values() if each.namespace == self.namespace)
        return {each.name: each for each in own if isinstance(each, kind)}

    def servings(self) -> dict[str, Serving]:
        """What the stored statuses say of each workload, be it the cluster's own or a hub's."""
        return {each.workload: each for stored in self._servings.values() for each in stored}

    def pool(self, uid: str) -> GPUPool | None:
        return found if isinstance(found := self.by_uid.get(uid), GPUPool) else None


def condition_since(resource: CustomResource, kind: str, *, holds: bool = True) -> float | None:
    """When a condition came to be so, in Unix time, if it is so in the stored status."""
    for each in resource.status.get("conditions", ()):
        if (each["type"], each["status"]) == (kind, str(holds)):
            with suppress(ValueError, OverflowError):  # others may write a status too
                return datetime.fromisoformat(each.get("lastTransitionTime") or "").timestamp()
    return None
