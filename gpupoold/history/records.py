"""A cluster's past, as the simulator replays it. Times are Unix times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from gpupoold.api.records import Node


class Job(NamedTuple):
    start: float  # when it asked for its GPUs
    duration: float  # seconds for which it held them
    gpus: int  # at least one
    node: str = ""  # on which it ran as one pod, if the history says
    cpu: int = 0  # millicores, of all its pods together
    memory: int = 0  # bytes, likewise


class NodeSpan(NamedTuple):
    """A node as it was for some time. The spans of one name do not overlap."""

    node: Node
    start: float = -math.inf
    end: float = math.inf


@attrs.frozen
class History:
    source: str  # for the reader of the result: a file's name, or a URL with no credentials
    start: float
    end: float
    jobs: Sequence[Job]  # in the order of their starts, none of which is before `start`
    nodes: Sequence[NodeSpan]
    notes: Sequence[str] = ()  # sentences on what was left out or assumed
