"""What the operator tells the gateways about a model, in a workload's status or in a pool's."""

from enum import StrEnum
from typing import Annotated

import attrs

from gpupoold.api import Json
from gpupoold.api.schema.convert import structure


class ServingReason(StrEnum):
    """Those that come first are nearer to serving."""

    READY = "Ready"
    STARTING = "Starting"
    ASLEEP = "Asleep"
    NO_GPU = "NoGPU"
    FAILING = "Failing"
    CLOSED = "Closed"
    STOPPED = "Stopped"


@attrs.frozen
class Serving:
    """Clients are told all of this, so it holds no free text."""

    workload: Annotated[str, "The workload."]
    reason: Annotated[str, "Ready, Starting, Asleep, NoGPU, Failing, Closed or Stopped."]
    revision: Annotated[str | None, "Of the spec that this describes."] = None
    served_names: Annotated[
        tuple[str, ...] | None, "In a pool's status: the names that clients ask for."
    ] = None
    asleep: Annotated[bool | None, "Whether only a request starts a replica."] = None
    startup_time: Annotated[str | None, "The least time that a recent start took."] = None
    started_at: Annotated[str | None, "While it is starting: when that began."] = None
    opens_at: Annotated[str | None, "While its pools are closed: when the first opens."] = None
    max_model_len: Annotated[int | None, "The least that its engines reported, in tokens."] = None


def stored_servings(status: Json) -> tuple[Serving, ...]:
    """Takes the status of a workload or a pool, of which only the sound fields have been kept."""
    stored = [status["serving"]] if "serving" in status else status.get("models") or ()
    return tuple(structure(each, Serving, ignore_unknown=True) for each in stored if each)
