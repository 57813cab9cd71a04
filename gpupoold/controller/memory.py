"""Sets the garbage collector and the allocator for a large cache that changes slowly."""

import ctypes
import gc
from collections.abc import Awaitable, Callable

_M_MMAP_THRESHOLD = -3  # of glibc's malloc.h
_LARGE = 512 << 10  # above the buffers of a connection, which are better reused


async def settle_memory(filled: Callable[[], Awaitable[None]]) -> None:
    # A full collection walks every record, and would hold a reclaim up for as long.
    gc.set_threshold(20_000, 10, 100)
    await filled()
    gc.freeze()
    # Python rebuilds a dictionary whose keys come and go. Once glibc has seen a page of a list
    # freed, it puts tables of that size on the heap, where the old one's space stays resident.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
