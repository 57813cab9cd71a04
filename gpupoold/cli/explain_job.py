"""Why a job waits or waited: the records of its pods, and what is done for any that wait."""

from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.api.records import Tenant
from gpupoold.api.records.demand import Demand
from gpupoold.api.records.kueue import Workload
from gpupoold.cli.explain_tenant import Subject, demand_of, explain_tenant
from gpupoold.cli.explain_waits import Records
from gpupoold.policy.core import Core
from gpupoold.policy.demand.gangs import Job
from gpupoold.policy.demand.origins import origin_of
from gpupoold.policy.reclaim.settings import ReclaimSettings

_MOST_EXPLAINED = 5  # of its waiting pods, for each of which every waiting tenant is decided for

Members = Mapping[str, Subject]  # pods and queued jobs, by NAMESPACE/NAME


def jobs(core: Core, tenants: Members, records: Records, name: str) -> dict[str, Members]:
    """The jobs of that name, with or without a namespace, and what is left of each."""
    namespace, _, short = name.rpartition("/")
    found: dict[str, dict[str, Subject]] = {
        each: {} for each in records.by_job if name in (each, each.partition("/")[2])
    }
    for member, tenant in tenants.items():
        its = member.partition("/")[0]
        if namespace in ("", its) and short in _job_names(core, tenant):
            found.setdefault(f"{its}/{short}", {})[member] = tenant
    return dict(found)


def _job_names(core: Core, tenant: Subject) -> tuple[str, ...]:
    if isinstance(tenant, Workload):
        return tenant.name, *(tenant.origin.jobs if tenant.origin else ())
    source = core.observed.demands.source(tenant.key) if isinstance(tenant, Demand) else tenant
    if not isinstance(source, Tenant | Job):
        return ()
    pods, origin = origin_of(source)
    return origin.jobs or pods


def explain_job(
    core: Core, name: str, members: Members, records: Records, settings: ReclaimSettings
) -> Json:
    waits = records.by_job.get(name, [])
    past = records.summary(name, waits)
    if not (members or waits):
        similar = records.similar_job(name)
        past = f"nothing of that name waits, and {past}"
        past += f"; did you mean {similar}?" if similar else ""
    waiting = _still_waiting(core, members)
    explained = {
        each: explain_tenant(core, each, members[each], settings)
        for each in waiting[:_MOST_EXPLAINED]
    }
    facts: Json = {"summary": past}
    if waiting:
        first = explained[waiting[0]]
        now = f"{waiting[0]} still waits: {first['summary']}"
        pods = sum(bool(each.waiting) for each in members.values() if isinstance(each, Tenant))
        summary = f"{now}; earlier, {past}" if waits else now
        facts = first | {"summary": summary, "waitingPods": pods}
    rows = [{"name": each, "summary": its["summary"]} for each, its in explained.items()]
    return facts | {"stillWaiting": rows} | records.facts(name, waits)


def _still_waiting(core: Core, members: Members) -> list[str]:
    """One name for each that waits by itself, and one for each gang."""
    names: dict[str, str] = {}
    for name, each in sorted(members.items()):
        if isinstance(each, Tenant) and not each.waiting:
            continue
        demand = demand_of(core, each) if isinstance(each, Tenant) else each
        names.setdefault(demand.key if isinstance(demand, Demand) else name, name)
    return list(names.values())
