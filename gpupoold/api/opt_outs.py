"""How an owner says no: two keys, each as a label or an annotation, on a node or a pool.

`gpupoold.dev/lend` is meant as a node's label and `gpupoold.dev/paused` as a pool's annotation.
Someone in a hurry mixes them up, and has still said no.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpupoold.api.names import LEND_LABEL, PAUSED
from gpupoold.api.schema.checks import printable

KEYS = LEND_LABEL, PAUSED
_LONGEST = 80  # an annotation's value can be any text, and goes into a status


class OptOut(NamedTuple):
    kind: str  # label or annotation
    key: str
    value: str


def opt_outs(labels: Mapping[str, str], annotations: Mapping[str, str]) -> Iterator[OptOut]:
    for kind, said in (("label", labels), ("annotation", annotations)):
        if said.get(LEND_LABEL, "true") != "true":
            yield OptOut(kind, LEND_LABEL, _printable(said[LEND_LABEL]))
        if said.get(PAUSED, "").strip().lower() not in ("", "false"):
            yield OptOut(kind, PAUSED, _printable(said[PAUSED].strip()))


def _printable(value: str) -> str:
    return printable(value[:_LONGEST]) + "..." * (len(value) > _LONGEST)
