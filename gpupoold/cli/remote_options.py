"""The flags that put `gpupoold run` under a remote control plane."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yarl import URL

from gpupoold.api.sync import MAX_INTERVAL, NAME, NAME_RULE
from gpupoold.cli.options import FILE, duration_option, option
from gpupoold.controller.remote.client import ControlPlane
from gpupoold.controller.remote.syncer import RemoteOptions
from gpupoold.settings.address import is_loopback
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
    """Adds the flags, and hands them to the command as `remote: RemoteOptions | None`."""

    @functools.wraps(command)
    def with_remote(**flags: Any) -> None:
        remote = _read(
            flags.pop("control_plane_url"),
            flags.pop("control_plane_token_file"),
            flags.pop("control_plane_ca_file"),
            flags.pop("cluster_name"),
            flags.pop("allow_model"),
            flags.pop("sync_interval"),
            flags.pop("disconnect_timeout"),
        )
        command(remote=remote, **flags)

    decorated: Callable[..., None] = with_remote
    for flag in reversed(_FLAGS):
        decorated = flag(decorated)
    return decorated


def _read(
    url: str | None,
    token_file: Path | None,
    ca_file: Path | None,
    cluster: str | None,
    models: tuple[str, ...],
    interval: float,
    timeout: float,
) -> RemoteOptions | None:
    models = tuple(glob.strip() for text in models for glob in text.split(",") if glob.strip())
    needed = {
        "--control-plane-token-file": token_file,
        "--cluster-name": cluster,
        "--allow-model": models,
    }
    if not url:
        # Ignoring these would let someone believe that an allow-list protects them.
        given = {**needed, "--control-plane-ca-file": ca_file}
        if stray := [flag for flag, value in given.items() if value]:
            raise UserError(f"{stray[0]} has no effect without --control-plane-url")
        return None
    address = _address(url)
    if not (token_file and cluster and models):
        missing = ", ".join(flag for flag, value in needed.items() if not value)
        raise UserError(f"--control-plane-url also needs {missing}")
    if not NAME.fullmatch(cluster):
        raise UserError(f"--cluster-name {NAME_RULE}")
    if interval > MAX_INTERVAL:
        raise UserError(f"--sync-interval must be at most {format_duration(MAX_INTERVAL)}")
    if timeout <= interval:
        raise UserError("--disconnect-timeout must be longer than --sync-interval")
    plane = ControlPlane(address, token_file, ca_file)
    plane.credentials()  # a wrong file is told now, not in status
    return RemoteOptions(plane, cluster, models, interval, timeout)


def _address(text: str) -> URL:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("--control-plane-url must be a URL such as https://hub.example.com")
    if url.user or url.password or url.query_string or url.fragment:
        raise UserError("--control-plane-url must have no user, password, query or fragment")
    if url.scheme == "http" and not is_loopback(url.host):
        raise UserError("--control-plane-url must use https, unless it is on loopback")
    return url
