"""The workloads that should run: the cluster's own, or a remote control plane's."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure
from gpupoold.api.start import Workload
from gpupoold.controller.informers import Cluster
from gpupoold.controller.remote.syncer import Remote
from gpupoold.policy.lending.workloads import resolve


class Workloads:
    def __init__(self, cluster: Cluster, remote: Remote | None) -> None:
        self.resolved: dict[str, Workload] = {}
        self.broken: dict[str, str] = {}
        self.stable: dict[str, Workload] = {}  # the last revision that was rolled out whole
        self._cluster = cluster
        self._remote = remote
        self._source: object = None

    @property
    def known(self) -> bool:
        return not self._remote or self._remote.specs is not None

    def refresh(self) -> None:
        remote, cluster = self._remote, self._cluster
        source = cluster.resources_version, remote and (remote.specs, remote.refused)
        if source == self._source:
            return
        self._source = source
        specs: Mapping[str, WorkloadSpec]
        if remote:
            specs, self.broken = remote.specs or {}, dict(remote.refused)
        else:
            own = cluster.workloads()
            specs = {each.name: each.spec for each in own if not each.problem}
            self.broken = {each.name: each.problem for each in own if each.problem}
            for each in own:
                self._recall(each.name, each.status.get("stableSpec"))
        profiles = cluster.profiles()
        self.resolved = {}
        for name, spec in specs.items():
            try:
                self.resolved[name] = resolve(name, spec, profiles)
            except Invalid as error:
                self.broken[name] = str(error)
        present = {*self.resolved, *self.broken}
        self.stable = {name: each for name, each in self.stable.items() if name in present}
        specified = *self.resolved.values(), *self.stable.values()
        cluster.health.keep_only(present, [*specified, *cluster.ledger.live.values()])

    def promote(self, rolled_out: Iterable[Workload]) -> None:
        self.stable |= {workload.name: workload for workload in rolled_out}

    def _recall(self, name: str, stored: object) -> None:
        if stored and name not in self.stable:
            with suppress(Invalid):
                self.stable[name] = resolve(name, structure(stored, WorkloadSpec), {})
