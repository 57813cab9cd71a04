from pathlib import Path
from typing import Any

import attrs
import click

from gpupoold.api.moment import Moment
from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload
from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import daemon, options, remote_options
from gpupoold.cli.summary import print_summary
from gpupoold.controller.dry_run.driver import DryRun
from gpupoold.controller.dry_run.imaginary import ANY_WORKLOAD
from gpupoold.controller.operator import Operator, Options
from gpupoold.kube.client import Client
from gpupoold.kube.credentials import own_namespace
from gpupoold.objects.files import read_declared
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay


@click.command("run")
@options.kubeconfig
@options.context
@options.namespace
@options.http_address
@options.config_dir
@options.log_level
@options.option("--no-leader-elect", is_flag=True, help="Act at once. Only for a single replica.")
@options.duration_option("--lease-duration", "15s", "How long a standby waits for a dead leader.")
@options.option(
    "--dry-run", is_flag=True, help="Write nothing: log what would be lent, and sum it up."
)
@options.option(
    "--filename",
    "-f",
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
    multiple=True,
    help="With --dry-run: take pools, workloads and profiles from here. No CRD is needed.",
)
@options.option(
    "--at",
    type=Moment.parse,
    metavar="TIME",
    help='With --dry-run: judge schedules as of a time such as "sat 22:00" or 2027-03-01T22:00Z.'
    " One without a zone is in the zone of the pools' schedules.",
)
@options.option("--once", is_flag=True, help="With --dry-run: end as soon as all is placed.")
@options.option(
    "--gateway-metrics",
    type=Address.parse,
    multiple=True,
    metavar="HOST:PORT",
    help="A gateway's --http-address. Every address of the name is read.",
)
@remote_options.remote_flags
def command(
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    http_address: Address,
    config_dir: Path | None,
    no_leader_elect: bool,
    lease_duration: float,
    dry_run: bool,
    filename: tuple[Path, ...],
    at: Moment | None,
    once: bool,
    gateway_metrics: tuple[Address, ...],
    **flags: Any,
) -> None:
    """Run the operator."""
    remote = remote_options.read_remote_flags(**flags)
    for flag, value in (("--filename", filename), ("--at", at), ("--once", once)):
        if value and not dry_run:
            raise UserError(f"{flag} needs --dry-run")
    if remote and dry_run:
        raise UserError("--dry-run cannot sync: the control plane would count on its GPUs")
    namespace = namespace or own_namespace()
    chosen = Options(
        namespace,
        http_address,
        read_settings(load_overlay(config_dir), "operator", OperatorSettings),
        None if no_leader_elect or dry_run else lease_duration,
        given=_given(filename, namespace) if filename else (),
        remote=remote,
        gateways=gateway_metrics,
    )

    async def operate() -> None:
        nonlocal chosen
        async with Client.connect(kubeconfig, context) as client:
            if dry_run:
                run = DryRun(client, namespace, chosen.settings, at=at, once=once)
                chosen = attrs.evolve(chosen, dry_run=run)
            await Operator(client, chosen).run()

    daemon.run_until_stopped(operate())
    if chosen.dry_run:
        print_summary(chosen.dry_run)


def _given(paths: tuple[Path, ...], namespace: str) -> tuple[CustomResource, ...]:
    declared = read_declared(paths, namespace)
    if not any(isinstance(each, GPUPool) for each in declared):
        raise UserError("--filename names no GPUPool")
    if not any(isinstance(each, InferenceWorkload) for each in declared):
        declared.append(InferenceWorkload("any", uid="any", spec=ANY_WORKLOAD))
    return tuple(attrs.evolve(each, namespace=namespace) for each in declared)
