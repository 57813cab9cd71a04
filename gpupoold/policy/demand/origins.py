"""The names by which people know the pod or the job behind a demand."""

from gpupoold.api.records import Tenant
from gpupoold.api.records.origins import Origin, job_names
from gpupoold.policy.demand.gangs import Job
from gpupoold.policy.demand.schedulers import membership

_MOST_JOBS = 8  # names. Each pod of a gang can have a controller of its own.


def origin_of(source: Tenant | Job) -> tuple[tuple[str, ...], Origin]:
    """The names of its pods, and whose they are."""
    if isinstance(source, Job):
        pods, gang = tuple(source.members), source.name
        origins = [source.origin, *source.members.values()]
    else:
        member = membership(source)
        pods, gang = (source.name,), member.name if member else ""
        # Only the labels are kept of a pod that is bound.
        labelled = Origin(jobs=job_names(source.shape.labels))
        origins = [source.waiting.origin if source.waiting else labelled]
    names = dict.fromkeys([gang.partition("/")[0], *(n for each in origins for n in each.jobs)])
    controller = next((each.controller for each in origins if each.controller), "")
    return pods, Origin(controller, tuple(filter(None, names))[:_MOST_JOBS])


def waiting_since(source: Tenant | Job) -> float:
    """Unix time, or 0. A job that has pods may be much older than their wait."""
    if isinstance(source, Tenant):
        return source.waiting.origin.since if source.waiting else 0
    first = next(iter(source.unbound.values()), None)
    return waiting_since(first) if first else source.origin.since
