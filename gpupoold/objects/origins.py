"""Reads which job an object belongs to."""

from gpupoold.api.records.origins import Origin, job_names
from gpupoold.kube.wire import Meta

# The API server does not limit an owner reference's length.
_LONGEST_KIND, _LONGEST_NAME = 63, 253


def read_origin(meta: Meta, since: float = 0) -> Origin:
    jobs = job_names(meta.labels)
    if not (owner := meta.controller):
        return Origin("", jobs, since)
    name = owner.name[:_LONGEST_NAME]
    return Origin(f"{owner.kind[:_LONGEST_KIND]}/{name}", (name, *jobs), since)
