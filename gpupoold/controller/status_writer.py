"""Writes each pool's and workload's status, but only when it differs from what is stored."""

import time
from collections.abc import Iterable, Mapping

import structlog

from gpupoold.api import Json
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import unstructure
from gpupoold.controller.recorder import Recorder
from gpupoold.controller.writer import Writer
from gpupoold.kube.queue import WorkQueue
from gpupoold.policy.actions import Statuses
from gpupoold.policy.state.resources import CustomResources
from gpupoold.settings.units import format_time

log = structlog.get_logger(__name__)

_PAUSE = 0.5  # between two writes to one object
_UNSEEN = 20  # writes to one object that are remembered while its watch lags


class StatusWriter:
    def __init__(self, resources: CustomResources, writer: Writer, recorder: Recorder) -> None:
        self.queue = WorkQueue("status")
        self._resources = resources.by_uid
        self._writer = writer
        self._recorder = recorder
        self._wanted: Statuses = {}
        self._compared: dict[str, Mapping[str, object]] = {}  # the stored status, when last read
        self._unseen: dict[str, list[Json]] = {}  # what was written, and the watch has yet to show

    async def run(self) -> None:
        await self.queue.run(self._write, workers=2)

    def update(self, wanted: Statuses) -> None:
        for uid, status in wanted.items():
            stored = self._resources[uid].status
            if status != self._wanted.get(uid) or stored is not self._compared.get(uid):
                self.queue.add(uid)
        for uid in self._wanted.keys() - wanted.keys():
            self._compared.pop(uid, None)
            self._unseen.pop(uid, None)
        self._wanted = wanted

    async def _write(self, uid: str) -> float | None:
        resource = self._resources.get(uid)
        if not isinstance(resource, GPUPool | InferenceWorkload) or uid not in self._wanted:
            return None
        if resource.status is not self._compared.get(uid):
            self._compared[uid] = resource.status
            unseen = self._unseen.pop(uid, [])
            if resource.status in unseen:  # the watch has shown that write, but not later ones
                self._unseen[uid] = unseen[unseen.index(dict(resource.status)) + 1 :]
        stored = self._unseen[uid][-1] if self._unseen.get(uid) else resource.status
        wanted: Json = unstructure(self._wanted[uid])
        changed = _set_transition_times(wanted["conditions"], stored.get("conditions", ()))
        if wanted == stored:
            return None
        await self._writer.status(resource, wanted)
        self._unseen[uid] = [*self._unseen.get(uid, [])[-_UNSEEN:], wanted]
        if isinstance(resource, InferenceWorkload):
            before = stored.get("conditions", ())
            self._recorder.conditions_changed(resource, before, wanted["conditions"])
        for each in changed if isinstance(resource, GPUPool) else ():
            if each["status"] == "False" and each["type"] != "Lending":
                log.warning(each["message"], pool=resource.name, reason=each["reason"])
        return _PAUSE


def _set_transition_times(conditions: list[Json], stored: Iterable[Json]) -> list[Json]:
    """Returns the conditions that are new, or have changed between True and False."""
    since = {(each["type"], each["status"]): each.get("lastTransitionTime") for each in stored}
    now = format_time(time.time())
    for each in conditions:
        each["lastTransitionTime"] = since.get((each["type"], each["status"])) or now
    return [each for each in conditions if (each["type"], each["status"]) not in since]
