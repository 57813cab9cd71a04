"""Builds the Events that are recorded on a pool or a workload."""

import secrets
import time

from gpupoold.api import Json, names
from gpupoold.api.resources.crds import Kind
from gpupoold.settings.units import format_time


def event_on(
    kind: Kind, namespace: str, name: str, uid: str, reason: str, message: str, *, warning: bool
) -> Json:
    now = format_time(time.time())
    return {
        # The name is chosen here, so that a retry cannot record the event twice.
        "metadata": {"name": f"{name}.{secrets.token_hex(8)}", "namespace": namespace},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "reason": reason,
        "message": message[:1000],
        "type": "Warning" if warning else "Normal",
        "source": {"component": names.MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
