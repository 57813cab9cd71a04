"""Makes and reads the conditions of a status."""

from contextlib import suppress
from datetime import datetime

from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.status import Condition


def condition(kind: str, holds: bool, reason: str, message: object) -> Condition:
    return Condition(kind, str(holds), reason, str(message)[:1000])


def wrong_namespace(served: str) -> Condition:
    return condition("Ready", False, "NotServed", f"gpupoold serves only namespace {served}")


def stored_message(resource: CustomResource, kind: str) -> str:
    """The message of a condition, or nothing if the operator has not written it."""
    conditions = resource.status.get("conditions", ())
    return next((str(each["message"]) for each in conditions if each["type"] == kind), "")


def true_since(resource: CustomResource, kind: str) -> float | None:
    """When a condition became True, in Unix time, if it is so in the stored status."""
    for each in resource.status.get("conditions", ()):
        if (each["type"], each["status"]) == (kind, "True"):
            with suppress(ValueError, OverflowError):  # others may write a status too
                return datetime.fromisoformat(each.get("lastTransitionTime") or "").timestamp()
    return None
