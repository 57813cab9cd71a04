import asyncio
import json
import sys
from pathlib import Path

import click

from gpupoold.api import Json
from gpupoold.cli import daemon, layout, options
from gpupoold.cli.observer import Observer, run_once, timeout_option
from gpupoold.policy.report.overview import node_facts, pool_facts
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.errors import UserError

_BETWEEN_FRAMES = 0.5
_LONGEST_SLEEP = 10  # a Lease runs out without any event


@click.command("status")
@click.argument("pools", metavar="[POOL]...", nargs=-1)
@options.kubeconfig
@options.context
@options.namespace
@options.output
@options.option("--watch", "-w", is_flag=True, help="Show each change until interrupted.")
@timeout_option
def command(
    pools: tuple[str, ...],
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    output: str,
    watch: bool,
    timeout: float,
) -> None:
    """Show the pools, and a map of each node's GPUs.

    \b
    Examples:
      gpupoold status
      gpupoold status night-shift --watch
    """

    async def show() -> None:
        async with Observer.open(
            kubeconfig, context, namespace, timeout, OperatorSettings()
        ) as observer:
            known, last = observer.view().pools, None
            if missing := [name for name in pools if name not in known]:
                raise UserError(f"pool {missing[0]!r} not found in namespace {observer.namespace}")
            while True:
                if (report := await _report(observer, pools)) != last:
                    _print(last := report, output, watch)
                if not watch:
                    return
                await asyncio.sleep(_BETWEEN_FRAMES)
                await observer.next_change(_LONGEST_SLEEP)

    # Interrupting a watch is how it ends. Interrupting anything else is a failure.
    (daemon.run_until_stopped if watch else run_once)(show())


async def _report(observer: Observer, only: tuple[str, ...]) -> Json:
    pools = observer.view().pools
    shown = [pools[name] for name in sorted(pools) if name in only or not only]
    return {
        "namespace": observer.namespace,
        "pools": [pool_facts(pool) for pool in shown],
        "nodes": [node_facts(p, p.nodes[name]) for p in shown for name in sorted(p.nodes)],
        "warnings": await observer.warnings(),
    }


def _print(report: Json, output: str, watch: bool) -> None:
    if output == "json":
        click.echo(json.dumps(report, indent=None if watch else 2))
        return
    if watch:
        click.clear()  # on a terminal only
    if report["pools"]:
        click.echo("\n".join(layout.table([_brief(pool) for pool in report["pools"]])))
    else:
        click.echo(f"No pools found in namespace {report['namespace']}.", err=True)
    if report["nodes"]:
        nodes = [{"node": node["name"], **node, "name": None} for node in report["nodes"]]
        click.echo("\n".join(["", *layout.table(nodes), "", layout.LEGEND]))
    layout.print_warnings(report["warnings"])
    if watch and not sys.stdout.isatty():
        click.echo("---")


def _brief(pool: Json) -> Json:
    """What is the same everywhere, or too long for a row, is left to `explain`."""
    connection = None if pool["connection"] == "Connected" else pool["connection"]
    return pool | {
        "pending": pool["pending"] or None,
        "connection": connection,
        "nextScheduleChange": None,
    }
