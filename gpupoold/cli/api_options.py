"""Flags of the commands that serve or call OpenAI's API."""

from pathlib import Path

import click

from gpupoold.cli.options import option
from gpupoold.gateway.settings import Settings, plain_url
from gpupoold.settings.address import Address, is_loopback
from gpupoold.settings.errors import UserError

api_keys_file = option(
    "--api-keys-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A line is KEY or NAME:KEY. Read again on change.",
)
allow_anonymous = option("--allow-anonymous", is_flag=True, help="Serve anyone, even off loopback.")


def base_url(text: str) -> str:
    """The text is not quoted, since it may hold a password."""
    url = plain_url(text)
    if not url or url.query_string or not url.path.rstrip("/").endswith("/v1"):
        raise ValueError("must be an http(s) URL that ends in /v1, with no password")
    return str(url).rstrip("/")


def check_access(listen: Address, keys: Path | None, settings: Settings, anonymous: bool) -> None:
    authenticated = bool(keys or settings.oidc)
    if authenticated and anonymous:
        raise UserError("--allow-anonymous contradicts --api-keys-file and gateway.oidc: drop one")
    if not (authenticated or anonymous or is_loopback(listen.host)):
        raise UserError(
            f"--listen {listen} is not loopback: "
            "give --api-keys-file, set gateway.oidc, or pass --allow-anonymous"
        )
