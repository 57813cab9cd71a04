"""What the operator would say of objects that the API server accepts, alone and together.

A name is missed only where the files hold others of its kind: the rest may be in the cluster.
"""

from collections import defaultdict
from collections.abc import Iterator

from gpupoold.api.resources.crds import POOL, PROFILE, WORKLOAD
from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, Problem, did_you_mean
from gpupoold.api.start import Workload
from gpupoold.objects.files import Declaration
from gpupoold.policy.report.advice import advise
from gpupoold.policy.report.engine_advice import advise_model
from gpupoold.policy.report.overlap import overlaps
from gpupoold.policy.report.sharing_advice import advise_pools, advise_sizes, advise_together
from gpupoold.policy.report.workload_advice import advise_merged, advise_workload
from gpupoold.policy.specs.templates import template_conflicts
from gpupoold.policy.specs.workloads import resolve

_MOST_COMPARED = 200  # names, for a hint: each miss is compared with all of them


def review(objects: list[Declaration]) -> None:
    """Adds errors and warnings to each object."""
    files, seen = _Files(objects), dict[str, str]()
    for each in objects:
        if each.scales and files.lacks(WORKLOAD.name, each.scales):
            each.warnings.append(files.missing("scaleTargetRef.name", WORKLOAD.name, each.scales))
        if not (record := each.record):
            continue
        if earlier := seen.get(record.uid):
            each.warnings.append(Problem("metadata.name", f"replaces the one in {earlier}"))
        seen[record.uid] = each.file
        if isinstance(record, GPUPool):
            each.warnings += _about_pool(record, files)
            continue
        profile = files.profiles[record.namespace].get(record.spec.profile or "")
        each.warnings += advise_workload(record.spec, profile)
        if isinstance(record, InferenceWorkload):
            each.warnings += _about_references(record, each.namespace, files)
            try:
                each.warnings += _about_merged(record, files)
            except Invalid as error:
                each.errors += error.problems
    last = {each.record.uid: each for each in objects if each.record}  # it replaces the others
    pools = [each.record for each in last.values() if isinstance(each.record, GPUPool)]
    for pool, problem in overlaps(pools):
        last[pool.uid].warnings.append(problem)
    for workloads in files.workloads.values():
        found = advise_together(workloads.values())
        for uid, workload in workloads.items():
            last[uid].warnings += found[workload.name]


class _Files:
    def __init__(self, objects: list[Declaration]) -> None:
        self.scaled = {each.scales for each in objects}
        self.named = defaultdict[str, dict[str, Declaration]](dict)  # by kind; invalid ones too
        self.pools: dict[str, GPUPool] = {}
        self.profiles = defaultdict[str, dict[str, InferenceProfile]](dict)  # by namespace
        self.workloads = defaultdict[str, dict[str, Workload]](dict)  # by namespace and UID
        self.pool_namespaces = set[str]()  # as written, so "" may be any
        for each in objects:
            if each.record or each.errors or each.kind not in (POOL.name, WORKLOAD.name):
                self.named[each.kind][each.name] = each
            if isinstance(each.record, GPUPool):
                self.pools[each.name] = each.record
                self.pool_namespaces.add(each.namespace)
            elif isinstance(each.record, InferenceProfile):
                self.profiles[each.record.namespace][each.name] = each.record

    def lacks(self, kind: str, name: str) -> bool:
        return bool(self.named[kind]) and name not in self.named[kind]

    def hint(self, kind: str, name: str) -> str:
        known = self.named[kind]
        if name in known or len(known) > _MOST_COMPARED:
            return ""
        return did_you_mean(name, tuple(known))

    def missing(self, field: str, kind: str, name: str) -> Problem:
        hint = self.hint(kind, name)
        return Problem(f"spec.{field}", f"there is no {kind} {name!r} in these files{hint}")


def _about_pool(pool: GPUPool, files: _Files) -> Iterator[Problem]:
    yield from advise(pool.spec)
    if pool.pause and pool.pause.problem:
        yield Problem(pool.pause.source, pool.pause.problem)
    secret, claim = pool.spec.hf_token_secret_ref, pool.spec.cache.claim_name
    for field, kind, name in (
        ("hfTokenSecretRef.name", "Secret", secret.name if secret else None),
        ("cache.claimName", "PersistentVolumeClaim", claim),
    ):
        if name and files.hint(kind, name):  # these are seldom kept in files, so only a near miss
            yield files.missing(field, kind, name)


def _about_references(
    workload: InferenceWorkload, namespace: str, files: _Files
) -> Iterator[Problem]:
    spec, served = workload.spec, files.pool_namespaces
    if namespace and served and served.isdisjoint(("", namespace)):
        apart = "has no pool in these files, and an operator serves only its own namespace"
        yield Problem("metadata.namespace", apart)
    if spec.pool and files.lacks(POOL.name, spec.pool):
        yield files.missing("pool", POOL.name, spec.pool)
    if spec.replicas is None and workload.name in files.scaled:
        unreadable = "must be set here, or its autoscaler cannot read the scale subresource"
        yield Problem("spec.replicas", unreadable)


def _about_merged(workload: InferenceWorkload, files: _Files) -> Iterator[Problem]:
    """Raises `Invalid` with what the operator would refuse."""
    name, profiles = workload.spec.profile, files.profiles[workload.namespace]
    if not name or name in profiles:
        merged = resolve(workload.name, workload.spec, profiles)
        yield from advise_merged(merged.spec, files.pools.get(merged.pool or ""))
        pools = [pool for pool in files.pools.values() if merged.pool in (None, "", pool.name)]
        yield from advise_model(merged.spec, pools)
        yield from advise_sizes(merged.spec)
        yield from advise_pools(merged.spec, pools)
        files.workloads[workload.namespace][workload.uid] = merged
        yield from _about_templates(merged.spec, files)
        return
    found = files.named[PROFILE.name].get(name)
    if not found:
        cause = f"is not among these files{files.hint(PROFILE.name, name)}"
    else:
        cause = f"is in namespace {found.record.namespace}" if found.record else "is invalid"
    yield Problem("spec.profile", f"{cause}, so the merged settings are not checked")


def _about_templates(spec: WorkloadSpec, files: _Files) -> Iterator[Problem]:
    """Raises `Invalid` if the pool that it names could not run it."""
    if named := files.pools.get(spec.pool or ""):
        if conflicts := list(_conflicts_in(named, spec)):
            raise Invalid(conflicts)
    elif files.pools and not spec.pool:
        for pool in files.pools.values():
            own = set(_conflicts_in(pool, WorkloadSpec()))  # these are said of the pool
            yield from (each for each in _conflicts_in(pool, spec) if each not in own)
    else:
        for each in template_conflicts(spec, PoolSpec()):
            yield Problem(each.field, f"{each.message} (its pool is not among these files)")


def _conflicts_in(pool: GPUPool, spec: WorkloadSpec) -> Iterator[Problem]:
    for each in template_conflicts(spec, pool.spec):
        yield Problem(each.field, f"{each.message} (in pool {pool.name})")
