"""Builds the Events that are recorded on a pool."""

import secrets
import time

from gpupoold.api import Json, names
from gpupoold.settings.units import format_time


def pool_event(
    namespace: str, pool: str, uid: str, reason: str, message: str, *, warning: bool
) -> Json:
    now = format_time(time.time())
    return {
        # The name is chosen here, so that a retry cannot record the event twice.
        "metadata": {"name": f"{pool}.{secrets.token_hex(8)}", "namespace": namespace},
        "involvedObject": {
            "apiVersion": names.POOL_API,
            "kind": "GPUPool",
            "namespace": namespace,
            "name": pool,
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
