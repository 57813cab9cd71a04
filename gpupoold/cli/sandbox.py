import asyncio
import json
import shlex
from pathlib import Path

import click

from gpupoold.cli import daemon, options, ui
from gpupoold.sandbox import demo_cluster, devices
from gpupoold.sandbox.binaries import VARIABLE, find_binaries
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.telemetry.logs import configure_logs

bin_dir = click.option(
    "--bin-dir",
    type=options.FOLDER,
    envvar=VARIABLE,
    show_envvar=True,
    help="Holds etcd, kube-apiserver and kube-scheduler. Default: fetch them once.",
)


@click.command("sandbox")
@bin_dir
@options.option("--dra", is_flag=True, help="Hand out the GPUs through ResourceClaims.")
def command(bin_dir: Path | None, dra: bool) -> None:
    """Run the demo's cluster on this machine until Ctrl-C, to try things out."""
    configure_logs("error")
    daemon.run_until_stopped(_run(bin_dir, dra))


async def _run(bin_dir: Path | None, dra: bool) -> None:
    binaries = await find_binaries(bin_dir)
    if dra and not (binaries / "kube-controller-manager").exists():
        raise UserError(f"--dra needs kube-controller-manager, which {binaries} lacks")
    click.echo("Starting a Kubernetes control plane, the operator and the gateway...", err=True)
    async with (
        demo_cluster.running(binaries, dra=dra) as demo,
        ui.serving_page(Address.parse(ANY_PORT), demo.cluster.plane.kubeconfig) as page,
    ):
        await demo.cluster.create(demo_cluster.WORKLOAD)
        while not (await demo.cluster.status(demo_cluster.WORKLOAD)).get("readyReplicas"):
            demo.check()
            await asyncio.sleep(0.1)
        click.echo(_instructions(demo, page, dra))
        while True:
            demo.check()
            await asyncio.sleep(1)


def _instructions(demo: demo_cluster.DemoCluster, page: str, dra: bool) -> str:
    plane = demo.cluster.plane
    tenant = plane.folder / "tenant.json"
    pod = demo_cluster.SECOND_TENANT
    tenant.write_text(json.dumps(next(devices.with_claims(pod)) if dra else pod, indent=2))
    messages = [{"role": "user", "content": "Hello"}]
    question = {"model": demo_cluster.MODEL, "messages": messages, "stream": True}
    return f"""
The sandbox has {len(demo_cluster.NODES)} simulated GPU nodes, and is lending.

Watch it in a browser: {page}

In another terminal:

  export KUBECONFIG={_quoted(plane.kubeconfig)}
  export PATH="$PATH":{_quoted(plane.binaries)}
  kubectl get gpupools,inferenceworkloads,pods{",resourceclaims" * dra} -A

Ask the simulated model:

  curl -N {demo.chat_url} -H 'Content-Type: application/json' -d {_quoted(json.dumps(question))}

Take a node back, and see why its borrowers left:

  kubectl create -f {_quoted(tenant)}
  kubectl events --for gpupool/night-shift

Metrics: {demo.operator.urls["probes"]}/metrics
Logs: {plane.folder}
Ctrl-C ends the sandbox and removes its files."""


def _quoted(value: object) -> str:
    return shlex.quote(str(value))
