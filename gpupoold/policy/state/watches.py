"""How far the watches can be trusted just now."""

import math
from collections.abc import Container

import attrs


@attrs.frozen
class Watches:
    stale: str = ""  # the path of a collection whose records may be out of date
    forbidden: tuple[str, ...] = ()  # optional resources that we may not read
    storage_fresh: bool = True  # claims, volumes and storage classes are all listed and watched
    devices_listed: bool = True  # and so have DRA's objects been, once
    no_devices: str = ""  # why those cannot be read at all
    pods_since: float = -math.inf  # when the pod watch was last restored; infinity while it is down
    pods_fresh: bool = True  # it is up, and no list of pods is under way
    # During a relist, the UIDs that it has shown. Any other pod may be gone, and yet be counted
    # beside the one that replaced it.
    relisted: Container[str] | None = None
