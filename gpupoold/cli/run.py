from pathlib import Path
from typing import Any

import attrs
import click

from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceWorkload, WorkloadSpec
from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import daemon, options, remote_options
from gpupoold.controller.operator import Operator, Options
from gpupoold.kube.client import Client
from gpupoold.kube.credentials import own_namespace
from gpupoold.objects.files import read_declared
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay

# What a dry run lends to when its files name no workload: anything that fits one card.
_ANY_WORKLOAD = WorkloadSpec(model="any", replicas=100_000)


@click.command("run")
@options.kubeconfig
@options.context
@options.namespace
@options.http_address
@options.config_dir
@options.log_level
@options.option("--no-leader-elect", is_flag=True, help="Act at once. Only for a single replica.")
@options.duration_option("--lease-duration", "15s", "How long a standby waits for a dead leader.")
@options.option("--dry-run", is_flag=True, help="Write nothing, and log what would be lent.")
@options.option(
    "--filename",
    "-f",
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
    multiple=True,
    help="With --dry-run: take pools, workloads and profiles from here. No CRD is needed.",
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
    **flags: Any,
) -> None:
    """Run the operator."""
    remote = remote_options.read_remote_flags(**flags)
    if filename and not dry_run:
        raise UserError("--filename needs --dry-run")
    if remote and dry_run:
        raise UserError("--dry-run cannot sync: the control plane would count on its GPUs")
    namespace = namespace or own_namespace()
    chosen = Options(
        namespace,
        http_address,
        read_settings(load_overlay(config_dir), "operator", OperatorSettings),
        None if no_leader_elect or dry_run else lease_duration,
        dry_run,
        _given(filename, namespace) if filename else (),
        remote,
    )

    async def operate() -> None:
        async with Client.connect(kubeconfig, context) as client:
            await Operator(client, chosen).run()

    daemon.run_until_stopped(operate())


def _given(paths: tuple[Path, ...], namespace: str) -> tuple[CustomResource, ...]:
    declared = read_declared(paths, namespace)
    if not any(isinstance(each, GPUPool) for each in declared):
        raise UserError("--filename names no GPUPool")
    if not any(isinstance(each, InferenceWorkload) for each in declared):
        declared.append(InferenceWorkload("any", uid="any", spec=_ANY_WORKLOAD))
    return tuple(attrs.evolve(each, namespace=namespace) for each in declared)
