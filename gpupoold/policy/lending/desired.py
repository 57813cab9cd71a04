"""The workloads that should run: the cluster's own, or a remote control plane's."""

from collections.abc import Mapping
from contextlib import suppress

import attrs

from gpupoold.api.names import Connection
from gpupoold.api.records import Borrower
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, Problem, structure
from gpupoold.api.start import Size, Workload
from gpupoold.policy.lending.autoscale import Autoscaler
from gpupoold.policy.lending.backlog import Backlogs
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.lending.sleep import Sleep
from gpupoold.policy.lending.usage import Sample, Usages
from gpupoold.policy.observed import Observed
from gpupoold.policy.specs.allowlist import Assignment, forbidden_name
from gpupoold.policy.specs.workloads import resolve, resolve_share


@attrs.frozen
class SyncState:
    """Where the sync with a remote control plane stands."""

    allow_models: tuple[str, ...]
    assignment: Assignment | None = None  # its last reply
    connection: Connection = Connection.DEGRADED
    tried: bool = False  # since this process began to lead
    error: str = "no sync yet"  # empty if the last sync succeeded
    last_sync: float | None = None  # Unix time
    waiting_since: float | None = None  # stands in for last_sync until there is one


@attrs.frozen
class Wanted:
    workload: Workload
    replicas: int  # after autoscaling
    stable: Workload | None = None  # an earlier revision, while a rollout is under way
    recommended: int | None = None  # by its load
    total: int = 0  # its replicas over all clusters, if a control plane has said
    for_batch: int = 0  # of `replicas`, those that only batch work calls for

    @property
    def needed(self) -> int:
        """The replicas for which it may displace others, and without which it is short."""
        return self.replicas - self.for_batch


class Desired:
    def __init__(self, observed: Observed) -> None:
        self.wanted: dict[str, Wanted] = {}
        self.broken: dict[str, str] = {}  # what is wrong with each; their borrowers stay
        self.known = True  # if not, every borrower stays
        self.stable: dict[str, Workload] = {}  # each one's last revision that was rolled out whole
        self.autoscaler = Autoscaler(observed.ledger)
        self.sleep = Sleep(observed)
        self.backlogs = Backlogs()
        self.usages = Usages()
        self.max_model_len: Mapping[str, int] = {}  # of those with an engine that has said
        self._observed = observed
        self._resolved: dict[str, Workload] = {}
        self._source: object = None

    def refresh(self, sync: SyncState | None, now: float) -> None:
        source = self._observed.resources.version, sync and (sync.assignment, sync.allow_models)
        if source != self._source:
            self._source = source
            self._resolve(sync)
            self.sleep.track(self._resolved.values(), now)
        self.wanted = {}
        totals = sync.assignment.totals if sync and sync.assignment else {}
        for name, workload in self._resolved.items():
            stable = self.stable.get(name, workload)
            rolling = stable.revision != workload.revision
            asleep = self.sleep.is_asleep(name)
            needed = 0 if asleep else self.autoscaler.replicas(workload, now)
            replicas = max(needed, self.backlogs.replicas(workload))
            self.wanted[name] = Wanted(
                workload,
                replicas,
                attrs.evolve(stable, pool=workload.pool) if rolling else None,
                0 if asleep else self.autoscaler.recommended(workload),
                totals.get(name, 0),
                replicas - needed,
            )

    def observe_usage(self, engine: Borrower, sample: Sample, sizer: Sizer, now: float) -> bool:
        """Returns whether the advice for its workload has changed."""
        workload = self._resolved.get(engine.workload)
        resource = self._observed.resources.served(InferenceWorkload).get(engine.workload)
        if not (workload and resource and workload.revision == engine.revision):
            return False
        if workload.name in self.backlogs:  # batch work fills an engine of any size
            return False
        pool = self._observed.inventory.pools.get(engine.pool)
        node = pool.nodes.get(engine.node) if pool else None
        size = sizer.size(workload, pool.record, node.record) if pool and node else None
        if not isinstance(size, Size):
            return False
        return self.usages.observe(workload, resource.status, sample, size, now)

    def _resolve(self, sync: SyncState | None) -> None:
        observed = self._observed
        specs: Mapping[str, WorkloadSpec]
        if sync:
            assignment = sync.assignment or Assignment({}, {}, {})
            specs, self.broken = assignment.specs, dict(assignment.refused)
        else:
            own = observed.resources.served(InferenceWorkload).values()
            specs = {each.name: each.spec for each in own if not each.problem}
            self.broken = {each.name: each.problem for each in own if each.problem}
            for each in own:  # an earlier leader may have been in the middle of a rollout
                if each.name not in self.stable and (stored := each.status.get("stableSpec")):
                    with suppress(Invalid):
                        spec = structure(stored, WorkloadSpec)
                        self.stable[each.name] = resolve(each.name, spec, {})
        self.known = not sync or sync.assignment is not None
        before, self._resolved = self._resolved, {}
        profiles = observed.resources.served(InferenceProfile)
        for name, spec in specs.items():
            self.broken[name] = "gpupoold failed to judge it; the operator's log has the details"
            with observed.set_aside.guard("workload", name, f"workload {name}"):
                try:
                    read = resolve_share if sync else resolve
                    workload = read(name, spec, profiles)
                    if sync and (forbidden := forbidden_name(workload, sync.allow_models)):
                        why = f"the served name {forbidden!r} is not allowed by --allow-model"
                        raise Invalid([Problem("", why)])
                    self._resolved[name] = workload
                    del self.broken[name]
                except Invalid as error:
                    self.broken[name] = str(error)
        observed.set_aside.keep_only("workload", specs)
        for name, workload in self._resolved.items():
            if name in before and _of_one_replica(before[name]) != _of_one_replica(workload):
                observed.health.workload_changed(name)
                # The edit may be what lets it start in time, and only a start can show that.
                if all(each.workload != name for each in observed.ledger.live.values()):
                    observed.startups.forget_workload(name)
        present = {*self._resolved, *self.broken}
        self.stable = {name: each for name, each in self.stable.items() if name in present}
        if self.known:
            observed.startups.keep_only(present)
        self.usages.keep_only(present)
        specified = *self._resolved.values(), *self.stable.values()
        observed.health.keep_only(present, [*specified, *observed.ledger.live.values()])


def _of_one_replica(workload: Workload) -> tuple[object, ...]:
    """All that could make a replica fail. An autoscaler's edits must not end a back-off."""
    return workload.revision, workload.pool, workload.startup_timeout, workload.spec.cpu
