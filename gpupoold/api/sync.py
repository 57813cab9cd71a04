"""The messages between an operator and a control plane. docs/openapi.yaml describes them.

A report lists every node and borrower, so msgspec reads it straight into these classes. That is
why each field's name is one word: it is the same in Python and on the wire.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

SYNC_PATH = "/v1/sync"
MAX_REPORT_BYTES = 8 << 20
MAX_REPLY_BYTES = 1 << 20
MAX_WORKLOADS = 500
MAX_INTERVAL = 3600
MAX_REASON = 500
MAX_COUNT = 10_000_000

# What a label's value and a pod's name can both hold.
NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?")
NAME_RULE = "must be 1 to 63 lower-case letters, digits, '-' or '.'"
TOKEN = re.compile(r"[!-~]{1,4096}")

# What an operator knows that does not say.
_FIRST_FIELDS = (
    *("model", "replicas", "pool", "profile", "qos", "gpus", "allocations", "resources"),
    *("gpuModel", "vendor", "image", "args", "env", "cpu", "memory", "startupTimeout"),
    *("rollout", "autoscaling"),
)

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Name = Annotated[str, msgspec.Meta(max_length=253)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]


class Malformed(ValueError):
    """A message that cannot be acted on at all."""


class _Message(msgspec.Struct, frozen=True, gc=False):
    """Not an attrs class: msgspec would take seconds to fill the largest report with those."""


class NodeReport(_Message, frozen=True):
    name: Name
    gpus: Count
    idle: Count = 0  # held by no tenant, lent or not
    lent: Count = 0
    product: Name = ""


class BorrowerReport(_Message, frozen=True):
    name: Name
    workload: Name
    node: Name
    gpus: Count  # 0 for all but one of those that share a card
    ready: bool = False
    reason: Name = ""  # why it is draining


class PoolReport(_Message, frozen=True):
    name: Name
    capacity: Count  # GPUs that borrowers may hold now, those that they do hold included
    resource: Name = ""
    nodes: tuple[NodeReport, ...] = ()
    running: tuple[BorrowerReport, ...] = ()
    draining: tuple[BorrowerReport, ...] = ()


class WorkloadReport(_Message, frozen=True):
    """How one workload of the last reply fits in this cluster."""

    name: Name
    assigned: Count = 0  # the entry's replicas
    capacity: Count = 0  # replicas that would fit if no other workload ran
    room: Count = 0  # further replicas that fit beside everything that runs
    gpus: Count = 1  # for each replica, or 0 if it shares a card
    reason: Text = ""  # why some of the assigned are not placed
    refused: bool = False
    unneeded: Count = 0  # of the assigned, those that its autoscaler does not want now


class Report(_Message, frozen=True):
    cluster: Name
    pools: tuple[PoolReport, ...]
    workloads: tuple[WorkloadReport, ...] = ()
    interval: Annotated[float, msgspec.Meta(gt=0, le=MAX_INTERVAL)] = 30  # seconds
    # The fields of a workload that the operator knows. It would ignore any other.
    fields: Annotated[tuple[Name, ...], msgspec.Meta(max_length=256)] = _FIRST_FIELDS


Entry = Mapping[str, Any]  # a workload's spec and name, not yet judged


class _Reply(msgspec.Struct):
    workloads: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_WORKLOADS)]


def decode_report(body: bytes) -> Report:
    try:
        return msgspec.json.decode(body, type=Report)
    except (ValueError, RecursionError) as error:
        raise Malformed(str(error)) from None


def decode_reply(body: bytes) -> list[Entry]:
    """An entry with no name spoils the whole reply: it may be for a workload that is running."""
    try:
        entries = msgspec.json.decode(body, type=_Reply).workloads
    except (ValueError, RecursionError) as error:
        raise Malformed(str(error)) from None
    for index, entry in enumerate(entries):
        if not (isinstance(name := entry.get("name"), str) and 0 < len(name) <= 253):
            raise Malformed(f"workloads[{index}] has no usable name")
    return list(entries)
