"""The nodes of a frame, and the part of them that a browser asks for."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpupoold.api import Json
from gpupoold.api.records import gpus_of
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.overview import node_facts
from gpupoold.policy.state.pool_inventory import GPUs

PAGE_SIZE = 60
_STATES = *GPUs._fields, "pending"


def node_rows(view: Snapshot) -> list[Json]:
    """The rows of `status`, and then the nodes with GPUs that are in no pool."""
    pools = [view.pools[name] for name in sorted(view.pools)]
    rows = [node_facts(pool, pool.nodes[name]) for pool in pools for name in sorted(pool.nodes)]
    return [*rows, *_in_no_pool(view, view.ledger.nodes.keys() - {row["name"] for row in rows})]


def _in_no_pool(view: Snapshot, names: Iterable[str]) -> Iterator[Json]:
    resources = view.ledger.gpu_resources
    for name in sorted(names):
        info = view.ledger.nodes[name]
        if total := info.node and sum(info.node.allocatable.get(each, 0) for each in resources):
            held = {
                "tenant": min(total, sum(map(info.tenants_hold, resources))),
                "lent": gpus_of(info.live.values()),
                "draining": gpus_of([*info.draining.values(), *info.stuck.values()]),
            }
            rest = max(0, total - sum(held.values()))
            gpus = dict.fromkeys(_STATES, 0) | held | {"skipped": rest}
            yield {"name": name, "pool": None, "gpus": gpus, "workloads": [], "note": "in no pool"}


def total_gpus(rows: Iterable[Json]) -> dict[str, int]:
    total = Counter[str]()
    for row in rows:
        for state, count in row["gpus"].items():
            if count:
                total[state] += count
    return {state: total[state] for state in _STATES}


def page_of(rows: Sequence[Json], text: str, state: str, page: int) -> Json:
    """Of the nodes that have GPUs in `state`, if one is given, and each word of `text`."""
    found = [row for row in rows if row["gpus"].get(state)] if state else rows
    if words := set(text.casefold().split()):
        found = [row for row in found if _has_all(row, words)]
    pages = max(1, math.ceil(len(found) / PAGE_SIZE))
    page = max(1, min(page, pages))
    skipped = (page - 1) * PAGE_SIZE
    return {
        "rows": found[skipped : skipped + PAGE_SIZE],
        "first": skipped + 1,
        "found": len(found),
        "total": len(rows),
        "page": page,
        "pages": pages,
    }


def _has_all(row: Json, words: Iterable[str]) -> bool:
    text = " ".join((row["name"], row["pool"] or "", *row["workloads"], row["note"])).casefold()
    return all(word in text for word in words)
