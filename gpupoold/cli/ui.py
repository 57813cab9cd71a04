import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import click

from gpupoold.api.schema.convert import read_settings
from gpupoold.cli import daemon, options
from gpupoold.cli.explain import facts_about
from gpupoold.cli.observer import Observer
from gpupoold.cli.week import open_hours
from gpupoold.net.serving import serving
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.address import Address, is_loopback
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from gpupoold.telemetry.logs import configure_logs
from gpupoold.ui.drains import RecentDrains
from gpupoold.ui.frame import frame_of
from gpupoold.ui.latest import Latest
from gpupoold.ui.server import page_app

_BETWEEN_FRAMES = 0.25
_REST = 4  # times as long as a frame took, so that a large cluster leaves time for its watches
_LONGEST_SLEEP = 5  # a Lease runs out without any event, and a browser takes silence for our end


@click.command("ui")
@options.address_option("--listen", "127.0.0.1:8090", "Serves the page. Loopback only.")
@options.kubeconfig
@options.context
@options.namespace
@options.config_dir
def command(
    listen: Address,
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    config_dir: Path | None,
) -> None:
    """Serve a live page of what is lent and why, until Ctrl-C.

    It only reads, with your own credentials. If the operator's settings add cards, give the same
    --config-dir.
    """
    if not is_loopback(listen.host):
        raise UserError(
            f"--listen {listen} would show the cluster to anyone who can reach it: give a loopback "
            f"address such as 127.0.0.1:{listen.port}, and forward that port with ssh -L"
        )
    configure_logs("error")
    settings = read_settings(load_overlay(config_dir), "operator", OperatorSettings)

    async def serve() -> None:
        async with serving_page(listen, kubeconfig, context, namespace, settings) as url:
            click.echo(f"Open {url} in a browser. Ctrl-C ends it.")
            await asyncio.Event().wait()

    daemon.run_until_stopped(serve())


@asynccontextmanager
async def serving_page(
    listen: Address,
    kubeconfig: Path | None,
    context: str | None = None,
    namespace: str | None = None,
    settings: OperatorSettings | None = None,
) -> AsyncIterator[str]:
    """Yields the page's URL, whether or not the cluster can be reached."""
    settings = settings or OperatorSettings()
    async with Observer.watch(kubeconfig, context, namespace, settings) as observer:
        latest = Latest(observer.client.server, observer.namespace)
        drains = RecentDrains(observer.client, observer.namespace, observer.changed.set)
        app = page_app(latest, partial(facts_about, observer, settings))
        async with (
            serving(app, listen, "the page", handler_cancellation=True, shutdown_timeout=0.1) as at,
            asyncio.TaskGroup() as tasks,
        ):
            running = [*map(tasks.create_task, (drains.run(), _follow(observer, drains, latest)))]
            yield f"http://{at}/"
            for task in running:
                task.cancel()


async def _follow(observer: Observer, drains: RecentDrains, latest: Latest) -> None:
    while True:
        await observer.next_change(_LONGEST_SLEEP)
        took = 0.0
        if observer.stale:
            latest.mark_old(observer.problem())
        else:
            warnings, began = await observer.warnings(), time.monotonic()
            demands = observer.core.observed.demands.current.values()
            latest.replace(frame_of(observer.view(), demands, drains, warnings, open_hours))
            took = time.monotonic() - began
        await asyncio.sleep(max(_BETWEEN_FRAMES, _REST * took))
