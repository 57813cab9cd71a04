"""`python -m benchmarks.faults`: injects faults in several runs, with a hub and without in turn."""

import asyncio
import itertools
import pickle
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import attrs
import click

from benchmarks.common import Figure, percentile, plot, report
from benchmarks.faults.campaign import calm, clients, draw, judge, reopen, storm
from benchmarks.faults.drills import drill, drills_for
from benchmarks.faults.history import History, Verdict, Violation
from benchmarks.faults.launcher import SABOTAGES
from benchmarks.faults.rig import Rig, assemble
from benchmarks.faults.traps import HARMFUL, JOBS, TIED, spring
from gpupoold.sandbox.binaries import find_binaries
from gpupoold.telemetry.logs import configure_logs

_RUN = 125  # faults after which a run ends, and the next starts on a new cluster
_STORM = 40  # faults that are tried in one
_PATIENCE = 45


@attrs.frozen
class Run:
    history: History
    verdict: Verdict
    stalls: int  # calm spells after which a pool or a workload had no borrower
    crashes: list[str]
    seconds: float


async def campaign(name: str, faults: int, sabotage: str, keep: Path | None) -> Run:
    chance, remote, stalls = Random(name), name.startswith("remote"), 0
    dra = "-dra-" in name
    binaries, broken, began = await find_binaries(), sabotage.split(), time.monotonic()
    async with assemble(
        binaries, remote=remote, patience=_PATIENCE, sabotage=broken, dra=dra
    ) as rig:
        try:
            async with clients(rig):
                for trap in (TIED, JOBS, HARMFUL):
                    stalls += not await reopen(rig)
                    await spring(rig, trap)
                for kind in itertools.cycle(drills_for(rig)):
                    stalls += not await reopen(rig)
                    await calm(rig)
                    hits = sum(fault.hit for fault in rig.history.faults)
                    print(f"{name}: {hits} faults", flush=True)
                    violations = (await judge(rig)).violations if sabotage else []
                    if hits >= faults or _caught(sabotage, violations):
                        break
                    await drill(rig, kind)
                    await calm(rig)
                    await storm(rig, draw(rig, chance, _STORM), chance)
                    await calm(rig)
            verdict = await judge(rig)
            return Run(rig.history, verdict, stalls, rig.crashes(), time.monotonic() - began)
        finally:
            if keep:
                _keep(rig, keep / name)


def _run_once(name: str, faults: int, sabotage: str, keep: Path | None) -> Run:
    """A run that was finished and kept is not made again."""
    saved = keep / name / "run.pickle" if keep and not sabotage else None
    if saved and saved.exists():
        print(f"{name}: read from {saved}")
        return pickle.loads(saved.read_bytes())
    run = asyncio.run(campaign(name, faults, sabotage, keep))
    if saved:
        saved.write_bytes(pickle.dumps(run))
    return run


def _caught(sabotage: str | None, violations: list[Violation]) -> bool:
    return bool(sabotage) and any(each.promise == SABOTAGES[sabotage][0] for each in violations)


def _keep(rig: Rig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for log in rig.cluster.plane.folder.glob("*.log"):
        shutil.copy(log, folder)
    (folder / "history.pickle").write_bytes(pickle.dumps(rig.history))


def _report(runs: list[Run], wanted: int, name: str) -> bool:
    hits = Counter(fault.kind for run in runs for fault in run.history.faults if fault.hit)
    tried = {fault.kind for run in runs for fault in run.history.faults}
    violations = [each for run in runs for each in run.verdict.violations]
    settling = [calm.seconds for run in runs for calm in run.history.calms]
    judged = sum((run.verdict.judged for run in runs), Counter())
    allowances = sum((run.verdict.allowances for run in runs), Counter())
    broken = Counter(violation.promise for violation in violations)
    figures = [
        Figure("Faults that hit", hits.total(), at_least=wanted),
        Figure("Kinds that were tried and never hit", len(tried - hits.keys()), at_most=0),
        *(Figure(f"Violations of promise {n}", broken[n], at_most=0) for n in range(1, 7)),
        Figure("Daemons that logged a traceback", sum(len(r.crashes) for r in runs), at_most=0),
        Figure("Calm spells in which lending stalled", sum(r.stalls for r in runs), at_most=0),
        Figure("Longest time to settle", percentile(settling, 100), "s"),
        *(Figure(f"Judged: {what}", count) for what, count in sorted(judged.items())),
        *(Figure(f"Allowed: {what}", count) for what, count in allowances.most_common()),
        Figure("Length of the runs", sum(run.seconds for run in runs) / 60, "min"),
    ]
    with plot(name, rows=1) as axes:
        kinds, counts = zip(*reversed(hits.most_common()), strict=True)
        axes.bar_label(axes.barh(kinds, counts), padding=2, fontsize=7)
        axes.tick_params(labelsize=7)
        axes.set_title(f"{hits.total()} faults, {len(violations)} violations")
    details = {
        "faults": dict(hits.most_common()),
        "violations": list(map(attrs.asdict, violations)),
    }
    return report(name, figures, details)


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(min=1), default=500, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--plane", "planes", type=click.Choice(("embedded", "remote")), multiple=True)
@click.option("--sabotage", type=click.Choice(list(SABOTAGES)), help="Break the product first.")
@click.option("--keep", type=click.Path(path_type=Path), help="Save each run there, and resume.")
@click.option("--dra", is_flag=True, help="The pools lend devices, and tenants have claims.")
def main(
    faults: int,
    seed: int,
    planes: tuple[str, ...],
    sabotage: str | None,
    keep: Path | None,
    dra: bool,
):
    configure_logs("error")
    runs, left = [], faults
    for number, plane in enumerate(itertools.cycle(planes or ("embedded", "remote")), 1):
        name = f"{plane}{'-dra' * dra}-{seed}-{number}"
        runs.append(_run_once(name, min(left, _RUN), sabotage or "", keep))
        left -= sum(fault.hit for fault in runs[-1].history.faults)
        for violation in runs[-1].verdict.violations:
            print(f"{name}: promise {violation.promise}: {violation.what}", flush=True)
        if (caught := _caught(sabotage, runs[-1].verdict.violations)) or left <= 0:
            break
    if sabotage:  # its figures are not the product's, so they are not saved
        print(f"The checker {'caught' if caught else 'MISSED'} {sabotage}.")
        sys.exit(not caught)
    sys.exit(not _report(runs, faults, "faults_dra" if dra else "faults"))


main()
