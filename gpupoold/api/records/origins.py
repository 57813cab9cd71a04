"""Which job a waiting pod or a queued job belongs to."""

from collections.abc import Mapping

import attrs

# The labels in which controllers give a pod the name of its job.
_JOB_LABELS = (
    "batch.kubernetes.io/job-name",
    "job-name",
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/name",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
    "ray.io/originated-from-cr-name",
    "volcano.sh/job-name",
)


@attrs.frozen
class Origin:
    """No decision reads it. It is for the record of a wait."""

    controller: str = ""  # KIND/NAME
    jobs: tuple[str, ...] = ()  # the controller's name, and those in its labels
    since: float = 0  # Unix time at which it began to wait, if that is known


def job_names(labels: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(name for key in _JOB_LABELS if (name := labels.get(key)))
