import difflib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from gpupoold.api import Json
from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import layout, options
from gpupoold.cli.explain_tenant import explain_tenant, tenants
from gpupoold.cli.observer import Observer, run_once, timeout_option
from gpupoold.policy.report.explain import (
    explain_node,
    explain_pool,
    explain_workload,
    workload_names,
)
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from gpupoold.telemetry.logs import configure_logs

_KINDS = ("pool", "node", "workload", "tenant")
_ALIASES = {"gpupool": "pool", "inferenceworkload": "workload", "pod": "tenant"}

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
    """Say why GPUs are or are not lent, or why a tenant waits.

    KIND is pool, node, workload or tenant, and may be left out if only one thing has the name. A
    tenant is a pod or a queued job, as NAMESPACE/NAME or NAME. If the operator's settings add
    cards, give the same --config-dir.

    \b
    Examples:
      gpupoold explain pool night-shift
      gpupoold explain node/gpu-07
      gpupoold explain tenant research/train-0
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
    subjects = _subjects(observer, settings, kind)
    found = _find(subjects, kind, name, observer.namespace)
    return {"kind": found[0], "name": found[1], **subjects[found]()}


def _parse(words: tuple[str, ...]) -> tuple[str | None, str]:
    if not 1 <= len(words) <= 2:
        raise click.UsageError("name one pool, node, workload or tenant")
    first, _, name = "/".join(words).partition("/")
    singular = first.lower().partition(".")[0].removesuffix("s")  # as `kubectl -o name` prints it
    kind = _ALIASES.get(singular, singular)
    if kind in _KINDS and name:
        return kind, name
    if len(words) == 2:
        raise click.UsageError(f"{words[0]!r} is not one of {', '.join(_KINDS)}")
    return None, words[0]


def _subjects(observer: Observer, settings: OperatorSettings, kind: str | None) -> _Subjects:
    view = observer.view()
    subjects: _Subjects = {}
    for name, pool in view.pools.items():
        subjects["pool", name] = partial(explain_pool, view, pool)
    for name, info in view.ledger.nodes.items():
        if info.node:
            subjects["node", name] = partial(explain_node, view, info.node)
    for name in workload_names(view):
        subjects["workload", name] = partial(explain_workload, view, name)
    if kind in ("pool", "node", "workload"):  # pods are many times more
        return subjects
    core, informers = observer.core, observer.informers
    records = (r for each in (informers.pods, *informers.optional) for r in each.records.values())
    for name, tenant in tenants(core, records).items():
        subjects["tenant", name] = partial(explain_tenant, core, name, tenant, settings.reclaim)
    return subjects


def _find(subjects: _Subjects, kind: str | None, name: str, namespace: str) -> tuple[str, str]:
    candidates = [each for each in subjects if kind in (None, each[0])]
    matches = [each for each in candidates if name in (each[1], each[1].rpartition("/")[2])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(" ".join(each) for each in sorted(matches)[:5])
        raise UserError(f"{name!r} is ambiguous: say {choices}")
    where = f" in namespace {namespace}" if kind in ("pool", "workload") else ""
    near = difflib.get_close_matches(name, [each[1] for each in candidates], n=1, cutoff=0.75)
    hint = f" (did you mean {near[0]}?)" if near else ""
    raise UserError(f"{kind or 'pool, node, workload or tenant'} {name!r} not found{where}{hint}")
