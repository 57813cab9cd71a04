"""Reads from a borrower's annotations what it serves, and under which names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import msgspec

from gpupoold.api import names

# Wider than any that we write: a workload has at most 32 names and 255 adapters.
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
_served = msgspec.json.Decoder(Annotated[dict[_Name, _Name], msgspec.Meta(max_length=512)])


def read_model(annotations: Mapping[str, str]) -> str:
    return annotations.get(names.SOURCE) or annotations.get(names.MODEL, "")


def read_served_names(annotations: Mapping[str, str]) -> dict[str, str]:
    """A list that cannot be read leaves the one name that an older gateway would use."""
    if not (first := annotations.get(names.MODEL)):
        return {}
    if listed := annotations.get(names.SERVED_NAMES):
        with suppress(ValueError):
            return {first: first, **_served.decode(listed)}
    return {first: first}
