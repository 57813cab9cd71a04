from pathlib import Path

import click

from gpupoold.cli import daemon, options
from gpupoold.hub.service import run_hub
from gpupoold.hub.tls import Certificate
from gpupoold.settings.address import Address, is_loopback
from gpupoold.settings.errors import UserError


@click.command("hub")
@options.config_dir
@options.address_option("--listen", ":8443", "Serves /v1/sync to the clusters.")
@options.http_address
@options.option("--tls-cert-file", type=options.FILE, help="Read again when it changes.")
@options.option("--tls-key-file", type=options.FILE, help="The certificate's key.")
@options.option("--plain-http", is_flag=True, help="A proxy in front of the hub ends TLS.")
@options.log_level
def command(
    config_dir: Path | None,
    listen: Address,
    http_address: Address,
    tls_cert_file: Path | None,
    tls_key_file: Path | None,
    plain_http: bool,
) -> None:
    """Divide workloads among many clusters.

    The fleet's state is at /v1/fleet on --http-address.
    """
    if not config_dir:
        raise UserError("--config-dir is required: it holds the workloads and the clusters' tokens")
    certificate = None
    if tls_cert_file or tls_key_file:
        if plain_http or not (tls_cert_file and tls_key_file):
            raise UserError("give both --tls-cert-file and --tls-key-file, or else --plain-http")
        certificate = Certificate(tls_cert_file, tls_key_file)
    elif not (plain_http or is_loopback(listen.host)):
        raise UserError(
            f"--listen {listen} would take tokens in clear text: give --tls-cert-file and "
            "--tls-key-file, or --plain-http if a proxy in front ends TLS"
        )
    daemon.run_until_stopped(run_hub(config_dir, listen, http_address, certificate))
