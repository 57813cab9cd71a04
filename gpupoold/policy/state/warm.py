"""Which nodes have which images and models, and how a pool's status remembers that.

Nothing tells us when a kubelet removes an image or a cache prunes a model. So each key has the day
on which it was last known to be there, and one that is in doubt is fetched again, which costs
little if it is still there.
"""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from gpupoold.api.records import Borrower
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.status import WarmNodes
from gpupoold.api.start import Size, Workload
from gpupoold.borrower.warmth import CLAIM, IMAGE, KEY, cache_key, image_key, model_key

_TRUSTED_DAYS = 8  # so that a weekly window keeps its nodes
_KEYS_OF_A_NODE = 64
_STORED_NODES, _STORED_ROWS = 10_000, 200  # an image and a model on 5,000 nodes: about 100 kB
_STORE_EVERY = 10.0  # seconds: it visits every node
_EVERYWHERE = ""  # stands for a node, for what is in a shared claim
_DAY, _EPOCH = 86_400, date(1970, 1, 1).toordinal()


class _Stored(NamedTuple):
    version: tuple[int, int]
    at: float
    rows: tuple[WarmNodes, ...]


class Warm:
    def __init__(self) -> None:
        self._days: dict[str, dict[str, int]] = {}  # by node and key
        self._nodes: dict[str, set[str]] = {}  # by key
        self._version = 0
        self._stored: dict[str, _Stored] = {}  # by pool

    def add(self, pod: Borrower) -> None:
        """It has become ready, or has fetched all that it was to."""
        for key in pod.warms or (model_key(pod.model),):
            self._add(_place(pod.node, key), key, int(pod.created // _DAY))

    def has(self, node: str, key: str, wall: float) -> bool:
        """Whether it is so likely to be there that a prefetch would be wasted."""
        days = self._days.get(_place(node, key), {})
        if key not in days or days[key] < wall // _DAY - _TRUSTED_DAYS:
            return False
        # A model that came later may have pruned it.
        models = (day for other, day in days.items() if not other.startswith(IMAGE))
        return key.startswith(IMAGE) or days[key] == max(models)

    def preferred(self, workload: Workload, pool: GPUPool, size: Size) -> Set[str]:
        """The nodes on which such a replica may start sooner than on others."""
        keys = list[str]()
        if pool.spec.cache.enabled and not pool.spec.cache.claim_name:
            keys += cache_key(workload, pool), model_key(workload.model)
        if pool.spec.prefetches:
            keys.append(image_key(workload, size))
        return next((self._nodes[key] for key in keys if key in self._nodes), frozenset())

    def forget_node(self, node: str) -> None:
        for key in list(self._days.get(node, ())):
            self._remove(node, key)

    def forget_images(self, node: str) -> None:
        """A kubelet that is short of disk removes every image that is not in use."""
        for key in [key for key in self._days.get(node, ()) if key.startswith(IMAGE)]:
            self._remove(node, key)

    def for_status(self, pool: str, nodes: Collection[str], now: float) -> tuple[WarmNodes, ...]:
        version, last = (self._version, len(nodes)), self._stored.get(pool)
        if not last or (last.version != version and now >= last.at + _STORE_EVERY):
            last = self._stored[pool] = _Stored(version, now, self._rows(nodes))
        return last.rows

    def resume(self, pools: Iterable[GPUPool], nodes: Iterable[str], wall: float) -> None:
        """Takes in what an earlier leader stored. Others may have written there too."""
        self._stored.clear()
        rows = [row for pool in pools for row in pool.status.get("warm") or ()]
        names = {_digest(name): name for name in (*nodes, _EVERYWHERE)} if rows else {}
        for row in (row for row in rows if KEY.fullmatch(row["key"])):
            with suppress(ValueError):
                day = min(date.fromisoformat(row["date"]).toordinal() - _EPOCH, int(wall // _DAY))
                for digest in names.keys() & row["nodes"].split(" "):
                    self._add(names[digest], row["key"], day)

    def _rows(self, nodes: Iterable[str]) -> tuple[WarmNodes, ...]:
        """The newest that fit, and of one day, models before images."""
        groups = defaultdict[tuple[int, str], list[str]](list)
        for node in self._days.keys() & {*nodes, _EVERYWHERE}:
            digest = _digest(node)
            for key, day in self._days[node].items():
                groups[-day, key].append(digest)
        rows, room = [], _STORED_NODES
        for age, key in heapq.nsmallest(_STORED_ROWS, groups):
            if digests := sorted(groups[age, key])[:room]:
                day_text = date.fromordinal(_EPOCH - age).isoformat()
                rows.append(WarmNodes(key, day_text, " ".join(digests)))
                room -= len(digests)
        return tuple(rows)

    def _add(self, node: str, key: str, day: int) -> None:
        days = self._days.setdefault(node, {})
        if day > days.get(key, day - 1):
            days[key] = day
            self._nodes.setdefault(key, set()).add(node)
            self._version += 1
            if len(days) > _KEYS_OF_A_NODE:
                self._remove(node, min(days, key=days.__getitem__))

    def _remove(self, node: str, key: str) -> None:
        del self._days[node][key]
        self._nodes[key].remove(node)
        self._version += 1
        if not self._days[node]:
            del self._days[node]
        if not self._nodes[key]:
            del self._nodes[key]


def has_fetched(pod: Borrower) -> bool:
    """Whether a prefetch has done its work. However it exited, a container has had its image."""
    only_image = all(key.startswith(IMAGE) for key in pod.warms)
    return pod.succeeded or (pod.failed and only_image and pod.error.startswith("exit code"))


def _place(node: str, key: str) -> str:
    return _EVERYWHERE if key.startswith(CLAIM) else node


def _digest(node: str) -> str:
    """A node's name may be 253 characters long."""
    return f"{zlib.crc32(node.encode()):08x}"
