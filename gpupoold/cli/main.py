"""The `gpupoold` command."""

import gc
import importlib

import click

from gpupoold.settings.errors import UserError

# Each is `command` in the module of its name, imported on use so that none pays for the others.
_NAMES = (
    "run",
    "gateway",
    "batch",
    "hub",
    "manifests",
    "status",
    "explain",
    "ui",
    "report",
    "validate",
    "simulate",
    "demo",
    "sandbox",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _NAMES:
            return None
        # What is imported stays for good, so no collection need walk it, now or in a daemon's life.
        gc.disable()
        command: click.Command = importlib.import_module(f"gpupoold.cli.{cmd_name}").command
        gc.freeze()
        gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except click.NoSuchOption as unknown:
            # Ignored, `manifests --context prod | kubectl apply -f -` would go to another cluster.
            if unknown.option_name in ("--context", "--kubeconfig"):
                cause = f"{ctx.invoked_subcommand} uses no cluster of yours, so it takes no"
                raise click.UsageError(f"{cause} {unknown.option_name}", unknown.ctx) from None
            raise
        except (UserError, ExceptionGroup) as raised:
            error: Exception = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, UserError):
                raise
            click.echo(f"error: {error}", err=True)
            raise SystemExit(1) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpupoold")
def main() -> None:
    """Lend a cluster's idle GPUs to LLM inference, and give them back on demand."""
