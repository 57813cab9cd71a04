import difflib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from gpupoold.api import Json
from gpupoold.api.records import Tenant
from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import layout, options
from gpupoold.cli.explain_job import Members, explain_job, jobs
from gpupoold.cli.explain_tenant import explain_tenant, tenants
from gpupoold.cli.explain_waits import Records
from gpupoold.cli.observer import Observer, run_once, timeout_option
from gpupoold.policy.core import Core
from gpupoold.policy.lending.snapshot import Snapshot
from gpupoold.policy.report.explain import (
    explain_node,
    explain_pool,
    explain_workload,
    workload_names,
    workloads_of_model,
)
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from gpupoold.telemetry.logs import configure_logs

_KINDS = ("pool", "node", "workload", "tenant", "job")
_ALIASES = {"gpupool": "pool", "inferenceworkload": "workload", "pod": "tenant"}
_JOB_OR_NAMESPACE = re.compile(r"jobs?/([^/]+)")  # a pod in such a namespace comes first

_Subjects = dict[tuple[str, str], Callable[[], Json]]  # by kind and name


@click.command("explain")
@click.argument("subject", metavar="[KIND] NAME", nargs=-1)
@options.kubeconfig
@options.context
@options.namespace
@options.output
@options.config_dir
@timeout_option
def command(
    subject: tuple[str, ...],
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    output: str,
    config_dir: Path | None,
    timeout: float,
) -> None:
    """Say why GPUs are or are not lent, or why a tenant waits or waited.

    KIND is pool, node, workload, tenant or job, and may be left out if only one thing has the name.
    A tenant is a pod or a queued job, and a job is all the pods of a Job or the like, each as
    NAMESPACE/NAME or NAME. A workload may be named by its model. If the operator's settings add
    cards, give the same --config-dir.

    \b
    Examples:
      gpupoold explain pool night-shift
      gpupoold explain node/gpu-07
      gpupoold explain tenant research/train-0
      gpupoold explain job default/bert
      gpupoold explain workload Qwen/Qwen3-32B
    """
    kind, name = _parse(subject)
    configure_logs("error")
    settings = read_settings(load_overlay(config_dir), "operator", OperatorSettings)

    async def explain() -> Json:
        async with Observer.open(kubeconfig, context, namespace, timeout, settings) as observer:
            facts = await facts_about(observer, settings, kind, name)
            return facts | {"warnings": await observer.warnings()}

    facts = run_once(explain())
    if output == "json":
        click.echo(json.dumps(facts, indent=2))
    else:
        warnings = facts.pop("warnings")
        click.echo("\n".join(layout.describe(facts)))
        layout.print_warnings(warnings)


async def facts_about(
    observer: Observer, settings: OperatorSettings, kind: str | None, name: str
) -> Json:
    """`gpupoold ui` calls this too, with one observer, at every update of its page."""
    about_tenants = kind in (None, "tenant", "job")
    records = await Records.fetch(observer) if about_tenants else None
    view = observer.view()  # from here on nothing awaits, so the cluster cannot change
    subjects = _subjects(view)
    present = _present(observer) if records else {}  # pods are many times more than the rest
    if records:
        explain = partial(_explain_tenant, observer.core, present, records, settings)
        subjects |= {("tenant", n): partial(explain, n) for n in (*present, *records.by_tenant)}
    candidates = [each for each in subjects if kind in (None, each[0])]
    matches = [each for each in candidates if name in (each[1], each[1].rpartition("/")[2])]
    # A pod that is only in the records makes no other name ambiguous.
    matches = [each for each in matches if each[0] != "tenant" or each[1] in present] or matches
    if not (matches or kind) and (as_job := _JOB_OR_NAMESPACE.fullmatch(name)):
        kind, name = "job", as_job[1]
    if not matches and kind in (None, "workload"):
        matches = [("workload", each) for each in workloads_of_model(view, name)]
    if not matches and records and kind != "tenant":
        # Even of a job that has left no trace, it can be said that it met no borrower.
        found = jobs(observer.core, present, records, name) or ({name: {}} if kind else {})
        for job, members in found.items():
            matches.append(("job", job))
            subjects["job", job] = partial(
                explain_job, observer.core, job, members, records, settings.reclaim
            )
    if not matches:
        raise _not_found(candidates, kind, name, observer.namespace, records)
    if len(matches) > 1:
        choices = " or ".join(" ".join(each) for each in sorted(matches)[:5])
        raise UserError(f"{name!r} is ambiguous: say {choices}")
    return {"kind": matches[0][0], "name": matches[0][1], **subjects[matches[0]]()}


def _parse(words: tuple[str, ...]) -> tuple[str | None, str]:
    if not 1 <= len(words) <= 2:
        raise click.UsageError("name one pool, node, workload, tenant or job")
    if len(words) == 1 and _JOB_OR_NAMESPACE.fullmatch(words[0]):
        return None, words[0]
    first, _, name = "/".join(words).partition("/")
    singular = first.lower().partition(".")[0].removesuffix("s")  # as `kubectl -o name` prints it
    kind = _ALIASES.get(singular, singular)
    if kind in _KINDS and name:
        return kind, name
    if len(words) == 2:
        raise click.UsageError(f"{words[0]!r} is not one of {', '.join(_KINDS)}")
    return None, words[0]


def _subjects(view: Snapshot) -> _Subjects:
    subjects: _Subjects = {}
    for name, pool in view.pools.items():
        subjects["pool", name] = partial(explain_pool, view, pool)
    for name, info in view.ledger.nodes.items():
        if info.node:
            subjects["node", name] = partial(explain_node, view, info.node)
    for name in workload_names(view):
        subjects["workload", name] = partial(explain_workload, view, name)
    return subjects


def _present(observer: Observer) -> Members:
    watches = observer.informers.pods, *observer.informers.optional
    return tenants(observer.core, (record for each in watches for record in each.records.values()))


def _explain_tenant(
    core: Core, present: Members, records: Records, settings: OperatorSettings, name: str
) -> Json:
    tenant = present.get(name)
    waits = records.of_tenant(name, tenant)
    facts: Json = {"summary": "it no longer waits or runs"}
    if tenant:
        facts = explain_tenant(core, name, tenant, settings.reclaim)
    if waits or (isinstance(tenant, Tenant) and not tenant.waiting):
        facts["summary"] += f"; {records.summary(name, waits)}"
    return facts | records.facts(name, waits)


def _not_found(
    candidates: list[tuple[str, str]],
    kind: str | None,
    name: str,
    namespace: str,
    records: Records | None,
) -> UserError:
    where = f" in namespace {namespace}" if kind in ("pool", "workload") else ""
    near = difflib.get_close_matches(name, [each[1] for each in candidates], n=1, cutoff=0.75)
    hint = f" (did you mean {near[0]}?)" if near else ""
    past = f"; {records.summary(name, [])}" if records and kind else ""
    what = kind or "pool, node, workload, tenant or job"
    return UserError(f"{what} {name!r} not found{where}{hint}{past}")
