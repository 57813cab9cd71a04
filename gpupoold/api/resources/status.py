"""What the operator writes in the status of pools and workloads."""

from collections.abc import Mapping
from typing import Annotated, Any

import attrs

from gpupoold.api.schema.fields import Field


@attrs.frozen
class Condition:
    type: Annotated[str, Field("Which aspect this is about.")]
    status: Annotated[str, Field("True or False.")]
    reason: Annotated[str, Field("The cause, in one word.")]
    message: Annotated[str, Field("The cause, for people.")]
    last_transition_time: Annotated[str, Field("When status last changed.")] = ""


@attrs.frozen
class NodeNote:
    """A node with idle GPUs that are not for lending."""

    name: Annotated[str, Field("The node.")]
    reason: Annotated[str, Field("Skipped, Resting, Kept, Cooling or OtherPool.")]
    message: Annotated[str, Field("The cause, for people.")]
    gpus: Annotated[int, Field("How many GPUs this is about.")]


@attrs.frozen
class TenantNote:
    """A waiting tenant that room is kept for, or that has had its drain."""

    name: Annotated[str, Field("The tenant.")]
    message: Annotated[str, Field("What was done for it.")]


@attrs.frozen
class PoolStatus:
    observed_generation: Annotated[int, Field("The generation that this describes.")]
    phase: Annotated[str, Field("Active, Draining, Inactive or Invalid.")]
    gpus: Annotated[int, Field("GPUs allocatable on the pool's nodes.")] = 0
    idle: Annotated[int, Field("GPUs that no tenant holds, lent or not.")] = 0
    lent: Annotated[int, Field("GPUs that borrowers hold, draining ones included.")] = 0
    workloads: Annotated[int, Field("Borrowers that are not draining.")] = 0
    limit: Annotated[int, Field("The most GPUs that caps and reserve let it lend now.")] = 0
    cooling: Annotated[int, Field("Idle GPUs in their cooldown.")] = 0
    kept: Annotated[int, Field("Idle GPUs kept for waiting tenants.")] = 0
    skipped: Annotated[int, Field("Idle GPUs on nodes that are not lent from.")] = 0
    next_schedule_change: Annotated[str | None, Field("When it next opens or closes.")] = None
    connection: Annotated[
        str | None, Field("To the control plane: Connected, Degraded or Draining.")
    ] = None
    last_sync_time: Annotated[str | None, Field("When a sync last succeeded.")] = None
    awaiting_sync_since: Annotated[
        str | None, Field("Until a first sync succeeds: when the disconnect timeout began.")
    ] = None
    nodes: Annotated[
        tuple[NodeNote, ...], Field("The first 50 nodes with idle GPUs that are not lent.")
    ] = ()
    tenants: Annotated[
        tuple[TenantNote, ...], Field("The first 20 tenants that wait for its GPUs.")
    ] = ()
    conditions: Annotated[
        tuple[Condition, ...], Field("Lending names what keeps the next GPU from being lent.")
    ] = ()


@attrs.frozen
class WorkloadStatus:
    observed_generation: Annotated[int, Field("The generation that this describes.")]
    selector: Annotated[str, Field("Selects its borrowers, for autoscalers.")]
    model: Annotated[str | None, Field("What it serves, once its profile is merged in.")] = None
    replicas: Annotated[int, Field("Borrowers that are not draining.")] = 0
    ready_replicas: Annotated[int, Field("Those that serve requests.")] = 0
    updated_replicas: Annotated[int, Field("Those that run the current spec.")] = 0
    desired_replicas: Annotated[int, Field("How many are wanted, after autoscaling.")] = 0
    recommended_replicas: Annotated[int | None, Field("How many the load calls for.")] = None
    unplaced: Annotated[str | None, Field("Why the rest are not placed.")] = None
    last_error: Annotated[str | None, Field("The engine's last error.")] = None
    stable_spec: Annotated[
        Mapping[str, Any] | None,
        Field("The last spec rolled out whole, which held replicas start from."),
    ] = None
    conditions: Annotated[
        tuple[Condition, ...], Field("Ready names the cause when no replica serves.")
    ] = ()
