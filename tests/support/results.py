"""Made-up results of `simulate` and `report`."""

import math
from datetime import datetime

import attrs

from gpupoold.reports.records import (
    GPUHours,
    Hour,
    Outcome,
    Report,
    Simulation,
    Suggestion,
    Use,
    Waits,
)


def at(text):
    return datetime.fromisoformat(text).timestamp()


MONDAY = at("2027-03-01T00:00Z")


def timeline(hours, start=MONDAY, total=64):
    """Busy by day. Three quarters of what is idle is lent, and most of that serves."""
    found = []
    for n in range(hours):
        tenant = total * (0.5 - 0.3 * math.cos(n * math.tau / 24))
        lent = 0.75 * (total - tenant)
        found.append(Hour(start + n * 3600, total, tenant, lent, 0.9 * lent))
    return found


def outcome(name="pool.yaml", **changes):
    made = Outcome(
        name,
        GPUHours(total=10752, tenant=5376, idle=5376, lent=4032, serving=3628.8),
        unlent={"cooldown": 344, "closed": 1000, "reserve": 0},
        starts=900,
        reclaims=84,
        added_wait=Waits(tenants=31, mean=4.25, p99=9, max=150),
        timeline=timeline(168),
    )
    return attrs.evolve(made, **changes)


def suggestion(**changes):
    days = ["mon", "tue", "wed", "thu", "fri"]
    windows = [
        {"days": days, "start": "18:00", "end": "07:00"},
        {"days": days, "start": "12:00", "end": "13:00"},
    ]
    made = Suggestion(
        {"schedule": {"mode": "scheduled", "windows": windows}, "preemption": {"cooldown": "5m"}},
        ["GPUs are idle at night and at lunch.", "Most tenants come back within 5m."],
        outcome("suggested", reclaims=14, unlent={"closed": 900, "reserve": 444}),
        confirmed=True,
        verdict="A run confirms it: 2 reclaims a day in place of 12.",
    )
    return attrs.evolve(made, **changes)


def simulation(*outcomes, **changes):
    made = Simulation(
        "jobs.csv",
        MONDAY,
        MONDAY + 168 * 3600,
        "UTC",
        nodes=8,
        jobs=1200,
        start_time=300,
        drain_time=7,
        gpu_hour_price=2.5,
        outcomes=outcomes or [outcome()],
        suggestion=None,
    )
    return attrs.evolve(made, **changes)


def report(**changes):
    run = outcome()
    made = Report(
        "http://prometheus.example:9090",
        MONDAY,
        MONDAY + 168 * 3600,
        "UTC",
        gpu_hour_price=2.5,
        gpu_hours=run.gpu_hours,
        reclaims=84,
        added_wait=Waits(tenants=31, mean=4.25, p99=9, max=None),
        timeline=run.timeline,
        models=[
            Use("embed", 628.8, 950_000, 40_000_000, 0),
            Use("Qwen/Qwen3-32B-FP8", 3000, 2_400_000, 3_100_000_000, 820_000_000),
        ],
        teams=[Use("search", 3628.8, 3_350_000, 3_140_000_000, 820_000_000)],
    )
    return attrs.evolve(made, **changes)
