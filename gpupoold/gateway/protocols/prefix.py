"""Hashes the start of a prompt, so that requests that share one can be told."""

from gpupoold.api import Json

Prefix = tuple[int, ...]


def prefix_of(body: Json) -> Prefix:
    return ()
