"""Reads a table of jobs."""

import csv
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from gpupoold.history.layout import Layout
from gpupoold.history.records import Job
from gpupoold.settings.files import read_text


def read_jobs(path: Path, layout: Layout, zone: ZoneInfo) -> tuple[list[Job], list[str]]:
    jobs = [
        Job(
            datetime.fromisoformat(row["timestamp"]).replace(tzinfo=zone).timestamp(),
            float(row["duration"]),
            int(row["num_gpus"]),
        )
        for row in csv.DictReader(read_text(path).splitlines())
        if all(row[column] == value for column, value in layout.where)
    ]
    return sorted(jobs), []
