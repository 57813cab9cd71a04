"""The real `gpupoold ui`, and what a browser would ask of it."""

import re

import aiohttp

from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from tests.support import eventually


class Ui(Daemon):
    @classmethod
    async def start_on(cls, cluster, kubeconfig=None):
        """As the administrator, unless given a kubeconfig. It ends with the test."""
        flags = "--listen", ANY_PORT, "--kubeconfig", str(kubeconfig or cluster.plane.kubeconfig)
        ui = cls(cluster.plane.processes, f"ui-{len(cluster.daemons)}", ["ui", *flags])
        ui.log.write_bytes(b"")
        cluster.daemons.append(ui)
        await ui.start()
        return ui

    async def ready(self):
        await eventually(lambda: not self.running or "Ctrl-C" in self.output)
        assert self.running, self.output
        self.url = re.search(r"http://\S+", self.output)[0]

    async def ask(self, path="state", **query):
        async with (
            aiohttp.ClientSession() as session,
            session.get(self.url + path, params=query) as response,
        ):
            return await response.json()

    async def shows(self, pick, expected=...):
        """Waits for that of what the page is told about the cluster."""

        async def probe():
            return pick((await self.ask())["cluster"])

        return await eventually(probe, expected)
