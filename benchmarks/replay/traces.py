"""Reads Alibaba's cluster-trace-gpu-v2023 and Microsoft's Philly trace."""

import csv
import math
from datetime import datetime
from pathlib import Path

import attrs

DAY = 86400
NODE_GPUS = 8
_CPU, _MEMORY = 8000, 64 * 1024  # for each GPU of a job whose trace does not say


@attrs.frozen
class Job:
    name: str
    gpus: int  # of each pod; a share of a card takes the whole card
    cpu: int  # millicores
    memory: int  # MiB
    arrives: float  # seconds from the start; negative if it was running by then
    lasts: float  # from when its last pod is bound, or from the start
    pods: int = 1
    urgent: bool = False  # of a higher priority than the others


@attrs.frozen
class Trace:
    jobs: list[Job]  # in order of arrival
    nodes: int
    span: float = DAY


def job_of(name: str, gpus: int, arrives: float, lasts: float, *, urgent: bool = False) -> Job:
    """One that needs more than a node is a gang of pods that take a node each."""
    each, pods = min(gpus, NODE_GPUS), math.ceil(gpus / NODE_GPUS)
    return Job(name, each, each * _CPU, each * _MEMORY, arrives, lasts, pods, urgent)


def read_day(path: Path, day: int) -> list[Job]:
    """Alibaba's pods that ran on a GPU that day."""
    midnight, jobs = day * DAY, []
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            if not (int(row["num_gpu"]) and row["scheduled_time"]):
                continue
            created, scheduled, deleted = (
                int(row[f"{event}_time"]) - midnight
                for event in ("creation", "scheduled", "deletion")
            )
            if created < DAY and deleted > 0:
                size = (int(row[column]) for column in ("num_gpu", "cpu_milli", "memory_mib"))
                jobs.append(Job(row["name"], *size, created, deleted - max(scheduled, 0)))
    return sorted(jobs, key=lambda job: job.arrives)


def read_philly(path: Path, start: datetime, days: int, layers: int = 1) -> list[Job]:
    """The jobs of cluster ee9e8c that ran in those days, and in as many days after for each
    further layer, as if it had all happened at once."""
    span, jobs = days * DAY, []
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["cluster"] == "ee9e8c"]
    for number, row in enumerate(rows):
        for layer in range(layers):
            since = datetime.fromisoformat(row["timestamp"]) - start
            arrives = since.total_seconds() - layer * span
            lasts = float(row["duration"]) + min(arrives, 0)
            if arrives < span and lasts > 0:
                jobs.append(job_of(f"job-{layer}-{number}", int(row["num_gpus"]), arrives, lasts))
    return sorted(jobs, key=lambda job: job.arrives)
