"""The flags that put `gpupoold run` under a remote control plane."""

from collections.abc import Callable
from pathlib import Path

from yarl import URL

from gpupoold.api.sync import MAX_INTERVAL, NAME, NAME_RULE
from gpupoold.cli.options import FILE, duration_option, option
from gpupoold.controller.remote.client import SyncClient
from gpupoold.controller.remote.syncer import RemoteOptions
from gpupoold.settings.address import is_host, is_loopback
from gpupoold.settings.errors import UserError
from gpupoold.settings.units import format_duration

_FLAGS = (
    option("--control-plane-url", metavar="URL", help="Take workloads from there, not from here."),
    option("--control-plane-token-file", type=FILE, help="Its token; read again at each sync."),
    option("--control-plane-ca-file", type=FILE, help="Trust this CA, and not the system's."),
    option("--cluster-name", help="What the control plane calls this cluster."),
    option("--allow-model", multiple=True, metavar="GLOB", help="Models that it may name."),
    duration_option("--sync-interval", "30s", "How often to sync."),
    duration_option("--disconnect-timeout", "10m", "Drain after this long without a good sync."),
)


def remote_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def read_remote_flags(
    control_plane_url: str | None,
    control_plane_token_file: Path | None,
    control_plane_ca_file: Path | None,
    cluster_name: str | None,
    allow_model: tuple[str, ...],
    sync_interval: float,
    disconnect_timeout: float,
) -> RemoteOptions | None:
    models = tuple(filter(None, map(str.strip, ",".join(allow_model).split(","))))
    needed = {
        "--control-plane-token-file": control_plane_token_file,
        "--cluster-name": cluster_name,
        "--allow-model": models,
    }
    if not control_plane_url:
        # Ignoring these would let someone believe that an allow-list protects them.
        given = {**needed, "--control-plane-ca-file": control_plane_ca_file}
        if stray := [flag for flag, value in given.items() if value]:
            raise UserError(f"{stray[0]} has no effect without --control-plane-url")
        return None
    address = _address(control_plane_url)
    if not (control_plane_token_file and cluster_name and models):
        missing = ", ".join(flag for flag, value in needed.items() if not value)
        raise UserError(f"--control-plane-url also needs {missing}")
    if not NAME.fullmatch(cluster_name):
        raise UserError(f"--cluster-name {NAME_RULE}")
    if sync_interval > MAX_INTERVAL:
        raise UserError(f"--sync-interval must be at most {format_duration(MAX_INTERVAL)}")
    if disconnect_timeout <= sync_interval:
        raise UserError("--disconnect-timeout must be longer than --sync-interval")
    client = SyncClient(address, control_plane_token_file, control_plane_ca_file)
    client.credentials()  # so that a wrong file is reported now, and not in a status
    return RemoteOptions(client, cluster_name, models, sync_interval, disconnect_timeout)


def _address(text: str) -> URL:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not is_host(url.raw_host or ""):
        raise UserError("--control-plane-url must be a URL such as https://hub.example.com")
    if url.user or url.password or url.query_string or url.fragment:
        raise UserError("--control-plane-url must have no user, password, query or fragment")
    if url.scheme == "http" and not is_loopback(url.host or ""):
        raise UserError("--control-plane-url must use https, unless it is on loopback")
    return url
