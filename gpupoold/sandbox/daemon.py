"""A real `gpupoold` command, run beside the sandbox and read through its log and its metrics."""

import asyncio
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from gpupoold.sandbox.processes import ProcessGroup, Program

ANY_PORT = "127.0.0.1:0"


class Daemon(Program):
    def __init__(
        self, group: ProcessGroup, name: str, arguments: Sequence[str], env: Mapping[str, str] = {}
    ) -> None:
        super().__init__(group, name, [sys.executable, "-m", "gpupoold", *arguments], env)
        self._earlier_lines = 0

    def spawn(self) -> None:
        self._earlier_lines = len(self.lines()) if self.log.exists() else 0
        super().spawn()

    def lines(self, event: str | None = None) -> list[dict[str, Any]]:
        """The structured lines of its log, over all its runs."""
        lines = []
        for text in self.output.splitlines():
            with suppress(ValueError):
                lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and event in (None, line["event"])]

    @property
    def urls(self) -> dict[str, str]:
        """The URL of each server of the present run, by the name that it logs."""
        lines = self.lines()[self._earlier_lines :]
        servers = (line for line in lines if line["event"] == "listening")
        return {line["server"]: f"http://{line['address']}" for line in servers}

    async def ready(self) -> None:
        while self.running:
            with suppress(aiohttp.ClientError, LookupError):
                if (await self.get("/readyz"))[0] == 200:
                    return
            await asyncio.sleep(0.05)
        raise self.failure("has exited")

    async def get(self, path: str) -> tuple[int, str]:
        """The status and body of a route of --http-address."""
        url = self.urls["probes"] + path
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return response.status, await response.text()

    async def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        _, text = await self.get("/metrics")
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
