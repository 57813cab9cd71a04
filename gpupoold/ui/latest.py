"""The newest frame, which every browser shares."""

import asyncio

from gpupoold.ui.frame import Frame


class Latest:
    def __init__(self, server: str, namespace: str, problem: str) -> None:
        self.server, self.namespace = server, namespace
        self.frame: Frame | None = None  # until the cluster has been read
        self.problem = problem  # why the frame is old, or missing
        self.version = 0
        self._changed = asyncio.Event()

    def replace(self, frame: Frame) -> None:
        self.frame = frame
        self.keep("")

    def keep(self, problem: str) -> None:
        self.problem = problem
        self.version += 1
        self._changed.set()
        self._changed.clear()

    async def other_than(self, version: str) -> None:
        """Waits if the browser already has this version."""
        if version == str(self.version):
            await self._changed.wait()
