import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from gpupoold.api.records import Node
from gpupoold.api.resources.schedule import zone
from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import options, prometheus_options, result_options, table_options
from gpupoold.cli.progress import showing_progress
from gpupoold.history import example
from gpupoold.history.kube_state import read_history
from gpupoold.history.layout import Layout
from gpupoold.history.nodes import read_nodes
from gpupoold.history.prometheus import Prometheus
from gpupoold.history.records import History
from gpupoold.history.table import read_jobs
from gpupoold.history.whole_table import history_of
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.state.selection import requirements
from gpupoold.reports.render import Form
from gpupoold.settings.files import name_of
from gpupoold.settings.overlay import load_overlay
from gpupoold.settings.units import parse_duration
from gpupoold.simulator.cluster import Delays
from gpupoold.simulator.scenario import Scenario, read_scenarios
from gpupoold.simulator.simulation import simulate

_PATH = click.Path(exists=True, allow_dash=True, path_type=Path)
_PLENTY = {"cpu": 1 << 40, "memory": 1 << 60, "pods": 1 << 20}


def _delay(text: str) -> float:
    if (seconds := parse_duration(text)) > 24 * 3600:
        raise ValueError("must be at most 24h")
    return seconds


@click.command("simulate")
@options.option(
    "--filename",
    "-f",
    type=_PATH,
    multiple=True,
    help="Pools, workloads and profiles. Files with pools are compared."
    " Default: a pool that is always open.",
)
@options.option("--example", "use_example", is_flag=True, help="Replay a made-up history.")
@prometheus_options.flags
@options.option("--jobs", type=_PATH, help="Replay this table of jobs.")
@options.option(
    "--nodes",
    metavar="COUNTxGPUS|FILE",
    help="The nodes for --jobs: such as 46x8, or what `kubectl get nodes -o json` prints.",
)
@table_options.flags
@options.option(
    "--start-time",
    type=_delay,
    default="5m",
    metavar="DURATION",
    help="How long a borrower takes until it serves.",
)
@options.option(
    "--drain-time",
    type=_delay,
    default="3s",
    metavar="DURATION",
    help="How long a borrower takes to leave, within its pool's grace period.",
)
@result_options.gpu_hour_price
@result_options.timezone
@options.config_dir
@result_options.output
def command(
    filename: tuple[Path, ...],
    use_example: bool,
    prometheus: str | None,
    since: float,
    prometheus_token_file: Path | None,
    prometheus_ca_file: Path | None,
    prometheus_selector: str | None,
    jobs: Path | None,
    nodes: str | None,
    layout: Layout,
    start_time: float,
    drain_time: float,
    gpu_hour_price: float | None,
    timezone: str | None,
    config_dir: Path | None,
    output: Form,
) -> None:
    """Replay a cluster's history, and show what lending would have given.

    It runs the operator's own decisions on virtual time, and needs no cluster. Local times, in a
    table and in the result, are those of --timezone or else of the first pool's schedule.

    \b
    Examples:
      gpupoold simulate --example
      gpupoold simulate -f pool.yaml --prometheus http://localhost:9090 --since 30d
      gpupoold simulate -f nights.yaml -f always.yaml --jobs jobs.csv --nodes 46x8 -o html
    """
    if sum(map(bool, (use_example, prometheus, jobs))) != 1:
        raise click.UsageError("give one history: --prometheus URL, --jobs FILE or --example")
    if jobs and not nodes:
        raise click.UsageError("--jobs needs --nodes, such as 46x8 for 46 nodes with 8 GPUs each")
    if not jobs and (nodes or layout != Layout()):
        raise click.UsageError("--nodes, --where, --date-order and the columns are for --jobs")
    given = click.get_current_context().get_parameter_source("since")
    if given is ParameterSource.COMMANDLINE and not prometheus:
        raise click.UsageError("--since is for --prometheus; other histories are replayed whole")
    settings = read_settings(load_overlay(config_dir), "operator", OperatorSettings)
    scenarios = read_scenarios(filename, start_time)
    first = scenarios[0].pools[0].spec
    timezone = timezone or first.schedule.timezone
    like = Node("", {**_PLENTY, first.resource: 1})
    with showing_progress() as progress:
        if prometheus:
            source = Prometheus(
                prometheus, prometheus_token_file, prometheus_ca_file, prometheus_selector
            )
            history = asyncio.run(_read(source, since, scenarios, progress))
        elif jobs and nodes:
            machines = read_nodes(nodes, like)
            history = history_of(name_of(jobs), *read_jobs(jobs, layout, zone(timezone)), machines)
        else:
            history = example.history(like)
        result = simulate(
            history,
            scenarios,
            settings,
            Delays(start_time, drain_time),
            timezone=timezone,
            gpu_hour_price=gpu_hour_price,
            progress=lambda done: progress("Replaying", done),
        )
    result_options.show(result, output)


async def _read(
    source: Prometheus,
    since: float,
    scenarios: Sequence[Scenario],
    progress: Callable[[str, float], None],
) -> History:
    pools = [pool.spec for each in scenarios for pool in each.pools]
    resources = {each.resource for each in pools}
    keys = {asked.key for each in pools for asked in requirements(each)}
    async with source:
        return await read_history(
            source, since, resources, lambda done: progress("Reading", done), keys
        )
