"""The newest frame, which every browser shares."""

import asyncio

from gpupoold.ui.frame import Frame


class Latest:
    def __init__(self, server: str, namespace: str) -> None:
        self.server, self.namespace = server, namespace
        self.frame: Frame | None = None  # until the cluster has been read
        self.live = False
        self.problem = ""  # why it is not, unless the cluster is being read
        self.version = 0
        self._changed = asyncio.Event()

    def replace(self, frame: Frame) -> None:
        self.frame, self.live, self.problem = frame, True, ""
        self._announce()

    def mark_old(self, problem: str) -> None:
        self.live, self.problem = False, problem
        self._announce()

    def _announce(self) -> None:
        self.version += 1
        self._changed.set()
        self._changed.clear()

    async def other_than(self, version: str) -> None:
        """Waits if the browser already has this version."""
        if version == str(self.version):
            await self._changed.wait()
