"""Reads what a borrower is packed by, on a card that it shares."""

from typing import Annotated

import msgspec

from gpupoold.api import names
from gpupoold.api.records import Labels, Share

_Mebibytes = Annotated[int, msgspec.Meta(ge=1, lt=2**40)]


class _Share(msgspec.Struct):
    isolation: names.Isolation
    vram: _Mebibytes = msgspec.field(name="vramMiB")
    card_vram: _Mebibytes = msgspec.field(name="cardMiB")
    compute: Annotated[int, msgspec.Meta(ge=0, le=100)] = msgspec.field(name="computePercent")


def read_share(claim: str, annotations: Labels) -> Share:
    """A pod that does not say is taken to fill its card, so that no other is packed beside it."""
    try:
        read = msgspec.json.decode(annotations.get(names.SHARE, ""), type=_Share)
    except (ValueError, RecursionError):
        return Share(claim)
    return Share(claim, read.isolation, read.vram, read.card_vram, read.compute)
