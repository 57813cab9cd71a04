"""Reads the nodes that a table's jobs ran on."""

import attrs

from gpupoold.api import names
from gpupoold.api.records import Node


def read_nodes(text: str, like: Node) -> list[Node]:
    groups = [group.split("x") for group in text.split(",")]
    sizes = [int(gpus) for count, gpus in groups for _ in range(int(count))]
    width = len(str(len(sizes)))
    return [_copy(like, f"node-{n:0{width}}", gpus) for n, gpus in enumerate(sizes, 1)]


def _copy(like: Node, name: str, gpus: int) -> Node:
    (resource,) = (each for each in like.allocatable if "/" in each)
    return attrs.evolve(
        like,
        name=name,
        allocatable={**like.allocatable, resource: gpus},
        labels={**like.labels, names.HOSTNAME: name},
    )
