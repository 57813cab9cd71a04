"""What the operator writes in the status of pools and workloads."""

from collections.abc import Mapping
from typing import Annotated, Any

import attrs

from gpupoold.api.resources.serving import Serving


@attrs.frozen
class Condition:
    type: Annotated[str, "Which aspect this is about."]
    status: Annotated[str, "True or False."]
    reason: Annotated[str, "The cause, in one word."]
    message: Annotated[str, "The cause, for people."]
    last_transition_time: Annotated[str, "When status last changed."] = ""


@attrs.frozen
class NodeNote:
    """A node with idle GPUs that are not for lending."""

    name: Annotated[str, "The node."]
    reason: Annotated[str, "Skipped, Resting, Recovering, Kept, Cooling or OtherPool."]
    message: Annotated[str, "The cause, for people."]
    gpus: Annotated[int, "How many GPUs this is about."]


@attrs.frozen
class TenantNote:
    """A waiting tenant that room is kept for, or that has had its drain."""

    name: Annotated[str, "The tenant."]
    message: Annotated[str, "What was done for it."]


@attrs.frozen
class ObjectNote:
    """An object that cannot be read or judged, in whole or in part."""

    name: Annotated[str, "Its kind and name."]
    message: Annotated[str, "What is wrong with it, and what is done instead."]


@attrs.frozen
class WarmNodes:
    """The nodes that have one image or model."""

    key: Annotated[str, "Which one, as in a borrower's annotation gpupoold.dev/warms."]
    date: Annotated[str, "When they were last known to have it."]
    nodes: Annotated[str, "The CRC-32 of each node's name."]


@attrs.frozen
class PoolStatus:
    observed_generation: Annotated[int, "The generation that this describes."]
    phase: Annotated[str, "Active, Draining, Inactive or Invalid."]
    gpus: Annotated[int, "GPUs allocatable on the pool's nodes."] = 0
    idle: Annotated[int, "GPUs that no tenant holds, lent or not."] = 0
    lent: Annotated[int, "GPUs that borrowers hold, draining ones included."] = 0
    pending: Annotated[int, "Idle GPUs set aside for borrowers that are not bound yet."] = 0
    workloads: Annotated[int, "Borrowers that are not draining."] = 0
    limit: Annotated[int, "The most GPUs that caps and reserve let it lend now."] = 0
    cooling: Annotated[int, "Idle GPUs in their cooldown, or on a node that is recovering."] = 0
    kept: Annotated[int, "Idle GPUs kept for waiting tenants."] = 0
    skipped: Annotated[int, "Idle GPUs on nodes that are not lent from."] = 0
    next_schedule_change: Annotated[str | None, "When it next opens or closes."] = None
    connection: Annotated[str | None, "To the control plane: Connected, Degraded or Draining."] = (
        None
    )
    last_sync_time: Annotated[str | None, "When a sync last succeeded."] = None
    awaiting_sync_since: Annotated[
        str | None, "Until a first sync succeeds: when the disconnect timeout began."
    ] = None
    nodes: Annotated[
        tuple[NodeNote, ...], "The first 50 nodes with idle GPUs that are not lent."
    ] = ()
    tenants: Annotated[tuple[TenantNote, ...], "The first 20 tenants that wait for its GPUs."] = ()
    warm: Annotated[
        tuple[WarmNodes, ...] | None, "What its nodes have, for an operator that restarts."
    ] = None
    set_aside: Annotated[
        tuple[ObjectNote, ...] | None, "The cluster's first 20 objects that are set aside."
    ] = None
    models: Annotated[
        tuple[Serving, ...] | None, "Under a control plane: its workloads, for the gateways."
    ] = None
    conditions: Annotated[
        tuple[Condition, ...], "Lending names what keeps the next GPU from being lent."
    ] = ()


@attrs.frozen
class Usage:
    """What a workload's engines have used in the last 24 hours in which they ran."""

    revision: Annotated[str, "Of the spec that they ran."]
    hours: Annotated[int, "In how many of those they were measured."]
    busy_percent: Annotated[int, "How often an engine had a request, in the busiest hour."]
    kv_cache_percent: Annotated[
        int | None, "The most of its KV cache that an engine had in use."
    ] = None
    longest_request_percent: Annotated[
        int | None, "How much of the KV cache one request of the greatest length takes."
    ] = None


@attrs.frozen
class WorkloadStatus:
    observed_generation: Annotated[int, "The generation that this describes."]
    selector: Annotated[str, "Selects its borrowers, for autoscalers."]
    model: Annotated[str | None, "What it serves, once its profile is merged in."] = None
    served_names: Annotated[
        tuple[str, ...] | None, "The names that clients ask for, unless that is only model."
    ] = None
    replicas: Annotated[int, "Borrowers that are not draining."] = 0
    ready_replicas: Annotated[int, "Those that serve requests."] = 0
    updated_replicas: Annotated[int, "Those that run the current spec."] = 0
    desired_replicas: Annotated[int, "How many are wanted, after autoscaling."] = 0
    recommended_replicas: Annotated[int | None, "How many the load calls for."] = None
    recommended_resources: Annotated[
        Mapping[str, Any] | None, "What usage calls for, in the form of spec.resources."
    ] = None
    usage: Annotated[Usage | None, "What that recommendation rests on."] = None
    startup_time: Annotated[
        str | None, "The least time that a recent replica took from its creation until ready."
    ] = None
    unplaced: Annotated[str | None, "Why the rest are not placed."] = None
    last_error: Annotated[str | None, "The last error of a replica, until it is mended."] = None
    last_error_time: Annotated[str | None, "When that error was last seen to happen."] = None
    stable_spec: Annotated[
        Mapping[str, Any] | None, "The last spec rolled out whole, which held replicas start from."
    ] = None
    serving: Annotated[Serving | None, "What the gateways tell its clients."] = None
    conditions: Annotated[
        tuple[Condition, ...], "Ready names the cause when no replica serves."
    ] = ()
