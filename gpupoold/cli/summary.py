"""Tells people what a dry run found, when it ends."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import click
import structlog

from gpupoold.api import Json
from gpupoold.api.records import Borrower, gpus_of
from gpupoold.api.resources.schedule import zone
from gpupoold.api.resources.status import PoolStatus
from gpupoold.cli import layout
from gpupoold.controller.dry_run.admission import Verdict
from gpupoold.controller.dry_run.driver import DryRun
from gpupoold.controller.dry_run.imaginary import ANY_WORKLOAD, IMAGINARY
from gpupoold.controller.dry_run.tally import Tally
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.state.pool_inventory import PoolInventory
from gpupoold.settings.units import format_duration
from gpupoold.telemetry.logs import configure_logs

log = structlog.get_logger(__name__)

_ROWS, _NAMES = 30, 3  # the most that a table and a cell hold
_TIME = "%a %Y-%m-%d %H:%M"
# Where one of these is False, a tenant may be harmed or the owner's word not kept.
_WARNINGS = ("NodesOwned", "TenantsVisible", "PreemptionSafe")


def print_summary(run: DryRun) -> None:
    text = "\n".join(_summary(run))
    # A container's log holds both streams, and whoever parses a log expects only JSON in it.
    joined = "KUBERNETES_SERVICE_HOST" in os.environ or os.path.sameopenfile(1, 2)
    if os.isatty(1):
        click.echo(f"\n{text}")
    elif joined and not run.once:
        configure_logs("info")
        log.info("summary", text=text)
    else:
        click.echo(text)


def _summary(run: DryRun) -> Iterator[str]:
    core, now = run.core, time.monotonic()
    if core.began is None:
        yield f"The dry run was stopped before it had read {run.server}."
        return
    view = core.view(now, core.wall())
    pools = [
        (pool, status)
        for _, pool in sorted(view.pools.items())
        if isinstance(status := core.statuses.get(pool.record.uid), PoolStatus)
    ]
    lent = gpus_of(view.ledger.live.values())
    core.tally.lent(lent, now)

    length = format_duration(max(round(now - core.began), 1))
    yield f"Dry run of {length} on {run.server}. Nothing was written."
    if run.at:
        yield f"Schedules were judged as of {run.at:{_TIME}} {run.at.tzinfo}, and onward."
    if not pools:
        yield f"Nothing would be lent: there is no pool in namespace {view.resources.namespace}."
        return
    admission = [*_admission(run)]
    faults = any(verdict.is_fault for _, verdict in admission)
    idle, total = sum(p.idle for p, _ in pools), sum(p.allocatable for p, _ in pools)
    proviso = ", but admission would stop borrowers: see below" if faults else ""
    yield f"Would lend {lent} of {idle} idle GPUs, out of {total}{proviso}."
    if not core.settled:
        yield "It was stopped while borrowers were coming or going, so these figures may not last."
    if core.tally.most_lent > lent or core.tally.gpu_seconds >= 360:
        hours = core.tally.gpu_seconds / 3600
        yield f"Over the run: at most {core.tally.most_lent} at once, and {hours:.1f} GPU hours."

    yield from _section("Pools", [_pool(view, *each) for each in pools])
    yield from _section("Workloads", [*_workloads(view)])
    yield from _section("Would lend", [*_placements(view)])
    yield from _section("Would not lend", [row for each in pools for row in _unlent(*each)])
    yield from _section("Would have drained", [*_drains(core.tally)], "nothing")
    rows = [{"result": v.result, **subject, "detail": v.detail} for subject, v in admission]
    yield from _section("Admission", rows, "not asked, since no pod would have been created")
    yield from _section("Warnings", [*_warnings(view, pools)])


def _section(title: str, rows: Sequence[Json], otherwise: str = "") -> Iterator[str]:
    if rows:
        yield from ("", f"{title}:", *(f"  {line}" for line in layout.table(rows[:_ROWS])))
        if len(rows) > _ROWS:
            yield f"  and {len(rows) - _ROWS} more"
    elif otherwise:
        yield from ("", f"{title}: {otherwise}")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = f" and {len(ordered) - _NAMES} more" if len(ordered) > _NAMES else ""
    return ",".join(ordered[:_NAMES]) + more


def _pool(view: Snapshot, pool: PoolInventory, status: PoolStatus) -> Json:
    schedule, availability, turn = pool.spec.schedule, view.availability[pool.name], None
    if availability.next_change:
        at = datetime.fromtimestamp(availability.next_change, zone(schedule.timezone))
        turn = f"{'closes' if availability.closes_at else 'opens'} {at:{_TIME}} {schedule.timezone}"
    counts = {"gpus": pool.allocatable, "idle": pool.idle, "lent": pool.gpus.lent}
    return {"name": pool.name, **counts, "schedule": turn, "note": _obstacle(status)}


def _obstacle(status: PoolStatus) -> str:
    return next(each.message for each in status.conditions if each.type == "Lending")


def _workloads(view: Snapshot) -> Iterator[Json]:
    counts = Counter(each.workload for each in view.ledger.live.values())
    for name, cause in sorted(view.desired.broken.items()):
        yield {"name": name, "model": None, "replicas": counts[name], "note": cause}
    for name, wanted in sorted(view.desired.wanted.items()):
        replicas, note = f"{counts[name]}/{wanted.replicas}", str(view.unplaced.get(name, ""))
        if wanted.workload.spec is ANY_WORKLOAD:
            replicas, note = str(counts[name]), "stands in, since the files hold no workload"
        yield {"name": name, "model": wanted.workload.model, "replicas": replicas, "note": note}


def _placements(view: Snapshot) -> Iterator[Json]:
    groups = defaultdict[tuple[str, str], list[Borrower]](list)
    for each in view.ledger.live.values():
        groups[each.pool, each.workload].append(each)
    for (pool, workload), borrowers in sorted(groups.items()):
        nodes = Counter[str]()
        for each in {each.claim: each for each in borrowers}.values():
            nodes[each.node] += each.gpus
        where = _some(f"{node}({gpus})" for node, gpus in nodes.items())
        yield {"pool": pool, "workload": workload, "gpus": nodes.total(), "nodes": where}


def _unlent(pool: PoolInventory, status: PoolStatus) -> Iterator[Json]:
    """Every idle GPU that is not lent, by cause."""
    found = defaultdict[str, Counter[str]](Counter)
    obstacle = _obstacle(status)
    for name, node in pool.nodes.items():
        gpus = node.gpus
        for cause, count in (
            (f"skipped: {node.skip or 'a borrower was force-deleted there'}", gpus.skipped),
            ("kept for a waiting tenant", gpus.kept),
            (str(node.hold or "in their cooldown"), gpus.cooling),
            ("held by a borrower that is draining", gpus.draining),
            (obstacle, gpus.free),
        ):
            if count:
                found[cause][name] += count
    for cause, nodes in sorted(found.items(), key=lambda each: (-each[1].total(), each[0])):
        yield {"pool": pool.name, "gpus": nodes.total(), "nodes": _some(nodes), "why": cause}


def _drains(tally: Tally) -> Iterator[Json]:
    for reason, count in tally.drains.most_common():
        drain = tally.last[reason]
        last = f"{drain.borrower.workload} on {drain.borrower.node}: {drain.cause}"
        yield {"reason": reason, "borrowers": count, "last": last}


def _admission(run: DryRun) -> Iterator[tuple[Json, Verdict]]:
    """One row for each verdict, with the faults first."""
    groups: dict[Verdict, list[tuple[str, str]]] = {}
    for key, verdict in run.admission.verdicts.items():
        groups.setdefault(verdict, []).append((key.pool, key.workload))
    groups |= {verdict: [] for verdict in run.admission.quota_verdicts()}
    for verdict, keys in sorted(groups.items(), key=lambda each: not each[0].is_fault):
        yield {"pool": _some(k[0] for k in keys), "workload": _some(k[1] for k in keys)}, verdict


def _warnings(view: Snapshot, pools: list[tuple[PoolInventory, PoolStatus]]) -> Iterator[Json]:
    for pool, status in pools:
        for each in status.conditions:
            if each.type in _WARNINGS and each.status == "False":
                yield {"about": f"pool {pool.name}", "message": each.message}
    if real := sum(each.uid not in ("", IMAGINARY) for each in view.ledger.borrowers()):
        yield {"about": "borrowers", "message": f"{real} are real; a dry run deletes none of them"}
    for note in sorted(view.set_aside.notes(), key=lambda note: note.name):
        yield {"about": note.name, "message": f"set aside: {note.cause}"}
