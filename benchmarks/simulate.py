"""How fast `gpupoold simulate` is, and whether it agrees with the real control plane.

python -m benchmarks.simulate philly.csv openb_pod_list_default.csv
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import click
import psutil

from benchmarks.common import Figure, report
from benchmarks.replay.arm import NODE, Arm, play
from benchmarks.replay.judge import NEVER
from benchmarks.replay.traces import DAY, Trace, read_day
from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Node
from gpupoold.cli.options import FILE
from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.policy.settings import OperatorSettings
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.simulator.cluster import Delays
from gpupoold.simulator.replay import replay
from gpupoold.telemetry.logs import configure_logs
from tests.support import histories
from tests.support.world import World

NODES, SECONDS = 9, 240


def command(name, *arguments, seconds, megabytes=None):
    """Memory is that of all its processes, with each shared page counted once."""
    line = sys.executable, "-m", "gpupoold", "simulate", "-o", "json", *arguments
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output, psutil.Popen(line, stdout=output) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children()
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.5)
        took = time.monotonic() - began
        output.seek(0)
        result = json.load(output)
    yield Figure(f"{name}: jobs", result["jobs"])
    yield Figure(f"{name}: runs", len(result["runs"]) + bool(result["suggestion"]))
    yield Figure(f"{name}: time", took, "s", at_most=seconds)
    yield Figure(f"{name}: peak memory", peak / 1e6, "MB", at_most=megabytes)


def idle_round(nodes, workloads):
    """The operator's whole round, with every status, when nothing has changed."""
    world = World(**{f"node-{n}": 8 for n in range(nodes)}).pool()
    for n in range(workloads):
        world.workload(f"model-{n}", 8 * nodes // workloads)
    world.settle()
    assert world.lent() == 8 * nodes
    samples = []
    for _ in range(300):
        began = time.process_time()
        world.core._replan()
        world.lend()
        samples.append(time.process_time() - began)
    name = f"A round that changes nothing, {8 * nodes} borrowers of {workloads} workloads"
    return Figure(name, 1000 * median(samples), "ms")


async def agreement(path):
    """The simulator gets the medians of the delays that the real run had, in the trace's time."""
    trace = Trace(read_day(path, 130), NODES)
    real = await play(await find_binaries(), Arm(True, preempts=False), trace, SECONDS)
    judge = real.judge
    pods = [each for each in judge.borrowers if each.created > judge.start]
    start = median(each.ready - each.bound for each in pods if each.ready < NEVER) * real.speed
    drain = median(each.gone - each.deleting for each in judge.drains) * real.speed
    room = {NVIDIA_GPU: NODE[0], "cpu": NODE[1], "memory": NODE[2] << 20, "pods": 110}
    # As in the real run, the jobs that are older than the day, and the borrowers, come first.
    jobs = [
        Job(job.arrives, job.lasts, job.gpus, "", job.cpu, job.memory << 20)
        if job.arrives >= 0
        else Job(-3600, job.lasts + 3600, job.gpus, "", job.cpu, job.memory << 20)
        for job in trace.jobs
    ]
    spans = [NodeSpan(Node(f"node-{n}", room)) for n in range(NODES)]
    with tempfile.TemporaryDirectory() as folder:
        chat = {"replicas": NODE[0] * NODES, "startupTimeout": "1h"}
        workload = histories.objects.workload(**chat)
        scenario = histories.scenario(Path(folder), workload, preemption={"gracePeriod": "5m"})
    history = History(path.name, -3600, DAY, jobs, spans)
    outcome = replay(history, scenario, OperatorSettings(), Delays(start, drain))
    day = [hour for hour in outcome.timeline if hour.start >= 0]
    idle = sum(hour.total - hour.tenant for hour in day)
    held = sum(judge._gpu_time(each, each.bound, each.gone) for each in judge.borrowers)
    draining = sum(judge._gpu_time(each, each.deleting, each.gone) for each in judge.drains)
    shares = {
        "lent": judge.lent_share() * held / (held - draining),
        "serving": judge.lent_share(serving=True),
    }
    figures = [Figure("A start", start, "s"), Figure("A drain", drain, "s")]
    for state, share in shares.items():
        figures += [
            Figure(f"Idle GPU time {state}, real", 100 * share, "%"),
            Figure("simulated", 100 * sum(getattr(hour, state) for hour in day) / idle, "%"),
        ]
    return [
        *figures,
        Figure("Reclaims, real", len(judge.drains)),
        Figure("simulated", outcome.reclaims),
    ]


@click.command(help=__doc__)
@click.argument("philly", type=FILE)
@click.argument("alibaba", type=FILE)
def main(philly: Path, alibaba: Path) -> None:
    configure_logs("error")
    one = "--where", "cluster=ee9e8c", "--nodes", "46x8"
    figures = [
        *(idle_round(nodes, workloads) for workloads in (1, 8) for nodes in (12, 120)),
        *command("Cluster ee9e8c", "--jobs", philly, *one, seconds=20),
        *command("All of Philly", "--jobs", philly, "--nodes", "160x8", seconds=300, megabytes=500),
        *asyncio.run(agreement(alibaba)),
    ]
    sys.exit(not report("simulate", figures))


if __name__ == "__main__":
    main()
