"""Makes and reads the conditions of a status."""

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
