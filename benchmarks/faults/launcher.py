"""Runs a `gpupoold` command with a wall clock that can be set, and with any sabotage asked for.

So the product needs no hook for either. SIGUSR1 makes it read its clock's offset again.
"""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

CLOCK_FILE = "FAULTS_CLOCK_FILE"
SABOTAGE = "FAULTS_SABOTAGE"


def _touches_nodes() -> None:
    from gpupoold.controller.writer import ClusterWriter
    from gpupoold.kube.client import ApiError

    delete = ClusterWriter.delete

    async def label_then_delete(self, drain, **options):
        with suppress(ApiError):
            label = {"metadata": {"labels": {"draining": "true"}}}
            await self._client.patch(f"/api/v1/nodes/{drain.borrower.node}", label)
        return await delete(self, drain, **options)

    _replace("controller.writer.ClusterWriter.delete", label_then_delete)


def _ignores_volumes() -> None:
    """Nor does it try other room, which would let the tenant in late."""
    _replace("policy.fit.volume_binding.VolumeBinding.applies", _nothing)
    _replace("policy.reclaim.tries.find_other_room", _nothing)


def _forgets_the_text() -> None:
    from gpupoold.gateway.protocols.answer import Progress

    _replace("gateway.protocols.answer.Answer.progress", lambda _: Progress("", 0))


def _replace(target: str, new: object) -> None:
    patch(f"gpupoold.{target}", new).start()


# Each breaks one thing, and is listed with the promise that the checker must then find broken.
SABOTAGES = {
    "touches-nodes": (1, _touches_nodes),
    "never-reclaims": (2, lambda: _replace("policy.reclaim.search.Room.victims", _NO_VICTIMS)),
    "ignores-volumes": (2, _ignores_volumes),
    "empties-the-node": (
        3,
        lambda: _replace("policy.reclaim.search._needed", lambda node, *_: [*node.live.values()]),
    ),
    "ignores-the-cap": (4, lambda: _replace("policy.state.pool_inventory.PoolInventory.cap", 1000)),
    "trusts-its-cache": (4, lambda: _replace("controller.writer.ClusterWriter.is_current", _yes)),
    "forgets-the-text": (5, _forgets_the_text),
    "lends-in-doubt": (6, lambda: _replace("kube.informer.Informer.fresh", True)),
}
_NO_VICTIMS = property(lambda _room: (), lambda _room, _victims: None)


def _nothing(*_: object) -> None:
    return None


async def _yes(*_: object) -> bool:
    return True


def main() -> None:
    true_time, offset = time.time, 0.0

    def set_clock(*_: object) -> None:
        nonlocal offset
        offset = float(Path(os.environ[CLOCK_FILE]).read_text())
        os.write(2, json.dumps({"event": "clock set", "offset": offset}).encode() + b"\n")

    if CLOCK_FILE in os.environ:
        time.time = lambda: true_time() + offset
        signal.signal(signal.SIGUSR1, set_clock)
        set_clock()
    for name in os.environ.get(SABOTAGE, "").split():
        SABOTAGES[name][1]()

    from gpupoold.cli.main import main as gpupoold

    gpupoold()


if __name__ == "__main__":
    main()
