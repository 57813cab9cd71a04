"""What the operator has recorded of the waits of a pod or a job."""

import difflib
from collections.abc import Iterable
from itertools import chain

import msgspec

from gpupoold.api import Json
from gpupoold.api.records import Refused, Tenant
from gpupoold.api.records.waits import Wait
from gpupoold.cli.observer import Observer
from gpupoold.controller.wait_store import fetch_config_map
from gpupoold.kube.client import ApiError
from gpupoold.objects.wait_log import CONFIG_MAP, WaitLog
from gpupoold.policy.demand.schedulers import membership
from gpupoold.settings.units import format_duration


class Records:
    """Pods and jobs are named NAMESPACE/NAME."""

    def __init__(self, log: WaitLog | None, problem: str = "") -> None:
        self._log = log
        self._problem = problem  # why there is no log
        self.by_tenant: dict[str, list[Wait]] = {}
        self.by_job: dict[str, list[Wait]] = {}
        for wait in log.waits if log else ():
            tenants = {wait.tenant.rpartition(" ")[2], *_within(wait.namespace, wait.pods)}
            for name in tenants:
                self.by_tenant.setdefault(name, []).append(wait)
            # People call a pod with no controller a job too.
            for name in _within(wait.namespace, wait.jobs or wait.pods):
                self.by_job.setdefault(name, []).append(wait)

    @classmethod
    async def fetch(cls, observer: Observer) -> "Records":
        where = f"ConfigMap {CONFIG_MAP} in {observer.namespace}"
        if problem := observer.problem():  # a page would hang on each of its updates
            return cls(None, f"{where} cannot be read: {problem}")
        try:
            if stored := await fetch_config_map(observer.client, observer.namespace):
                return cls(WaitLog.read(stored.get("data", {})))
        except (ApiError, ValueError) as error:
            return cls(None, f"{where} cannot be read: {error}")
        return cls(None, f"the operator has not written {where}; see its log")

    def of_tenant(self, name: str, present: object) -> list[Wait]:
        """A pod that is still there gets its gang's records, and none of an earlier namesake."""
        waits = self.by_tenant.get(name, [])
        if not isinstance(present, Tenant | Refused):
            return waits
        # What stands in for a pod that its kubelet refused has a suffix to that pod's UID.
        own = [each for each in waits if each.uid.partition("/")[0] == present.uid]
        if isinstance(present, Tenant) and (member := membership(present)):
            gang = self.by_tenant.get(f"{present.shape.namespace}/{member.name}", [])
            own += [each for each in gang if not each.uid]
        return sorted(own, key=lambda each: each.ended)

    def summary(self, name: str, waits: list[Wait]) -> str:
        if not waits:
            if not self._log:
                return f"its earlier waits are not known, since {self._problem}"
            return f"it has met no borrower as far back as the records go ({self.since(name)})"
        if len(waits) == 1:
            return str(waits[0])
        worst = max(waits, key=lambda each: each.ours_seconds)
        longest = format_duration(max(each.waited_seconds for each in waits))
        return (
            f"{len(waits)} waits met a borrower, and the longest took {longest}; lending caused"
            f" at most {format_duration(worst.ours_seconds)} of one, that of {worst.tenant}"
        )

    def since(self, name: str) -> str | None:
        namespace, slash, _ = name.partition("/")
        return self._log.since(namespace if slash else None) if self._log else None

    def similar_job(self, name: str) -> str | None:
        """Such as the Job of a CronJob, or the cluster of a RayJob."""
        longer = (e for e in reversed(self.by_job) if f"/{name}-" in f"/{e}")
        near = difflib.get_close_matches(name, self.by_job, n=1, cutoff=0.85)
        return next(chain(longer, near), None)

    def facts(self, name: str, waits: list[Wait]) -> Json:
        """Flat rows, which `layout` shows as two tables."""
        return {
            "waits": [
                {
                    "tenant": each.tenant,
                    "controller": each.controller,
                    "ended": each.ended,
                    "outcome": "Bound" if each.bound else "Withdrawn",
                    "waitedSeconds": each.waited_seconds,
                    "oursSeconds": each.ours_seconds,
                    "drains": each.drain_count,
                }
                for each in waits
            ],
            "drains": [
                {"tenant": each.tenant, **msgspec.to_builtins(drain)}
                for each in waits
                for drain in each.drains
            ],
            "recordsSince": self.since(name),
        }


def _within(namespace: str, names: Iterable[str]) -> set[str]:
    return {f"{namespace}/{name}" for name in names}
