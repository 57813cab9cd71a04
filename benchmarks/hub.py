"""One real `gpupoold hub` under a fleet of simulated clusters, each syncing on its own schedule.

Every sync opens its own TLS connection, as an operator's does, and is timed from when it was due.
Tenants come and go, /metrics is scraped, and the hub starts knowing nothing.
"""

import asyncio
import gc
import json
import random
import ssl
import tempfile
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import click
import msgspec
import psutil
import trustme
import uvloop

from benchmarks.common import Figure, percentile, plot, report
from benchmarks.reporting_cluster import CARDS, ReportingCluster
from gpupoold.api.names import DrainReason
from gpupoold.api.sync import SYNC_PATH
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.processes import ProcessGroup

WANTED = 0.4  # of the fleet's GPUs
TENANTS = 0.7  # the most of a cluster that they take
CHURN = 0.2  # the chance, at each sync, that a cluster's tenants have changed


def token_of(cluster):
    return f"the-token-of-cluster-{cluster.name}"


def prepare(folder, clusters, workloads):
    """Writes the hub's files. Returns its flags, and a context that trusts it."""
    replicas = min(100_000, int(WANTED * sum(c.gpus for c in clusters) / workloads))
    section = {
        "clusters": {cluster.name: {"tokens": [token_of(cluster)]} for cluster in clusters},
        "workloads": {
            f"model-{i}": {"model": f"acme/model-{i}", "replicas": replicas}
            for i in range(workloads)
        },
    }
    (folder / "hub.yaml").write_text(json.dumps({"hub": section}))
    ca, pem, tls = trustme.CA(), folder / "tls.pem", ssl.create_default_context()
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    ca.configure_trust(tls)
    flags = ["--config-dir", folder, "--tls-cert-file", pem, "--tls-key-file", pem]
    return [*map(str, flags), "--listen", ANY_PORT, "--http-address", ANY_PORT], tls


class Load:
    def __init__(self, session, rounds):
        self.samples = []  # (seconds into the run, latency in ms, bytes sent)
        self.failures = 0
        self._session = session
        self._rounds = rounds
        self._began = time.monotonic()

    async def drive(self, cluster):
        chance = random.Random(cluster.name)
        due = self._began + 1 + chance.uniform(0, cluster.interval)
        end = self._began + self._rounds * cluster.interval
        # The last three intervals are calm, so that the division can be checked at rest.
        calm, first = end - 3 * cluster.interval, due
        while due < end:
            await asyncio.sleep(due - time.monotonic())
            if due == first or (due < calm and chance.random() < CHURN):
                cluster.tenants_take(chance.randint(0, int(TENANTS * cluster.gpus)))
            await self._sync(cluster, due)
            due += cluster.interval * chance.uniform(0.9, 1.1)

    async def _sync(self, cluster, due):
        body = msgspec.json.encode(cluster.report())
        headers = {"Authorization": f"Bearer {token_of(cluster)}"}
        try:
            async with self._session.post(SYNC_PATH, data=body, headers=headers) as response:
                cluster.apply(msgspec.json.decode(await response.read())["workloads"])
        except (aiohttp.ClientError, TimeoutError):
            self.failures += 1
        self.samples.append((due - self._began, 1000 * (time.monotonic() - due), len(body)))


async def scrape(hub):
    while True:
        await asyncio.sleep(15)
        await hub.get("/metrics")


async def measure(clusters, workloads, rounds):
    with tempfile.TemporaryDirectory() as folder, closing(ProcessGroup()) as processes:
        flags, tls = prepare(Path(folder), clusters, workloads)
        hub = Daemon(processes, "hub", ["hub", *flags])
        await hub.start()
        process = psutil.Process(hub.pid)
        gc.freeze()
        async with aiohttp.ClientSession(
            hub.urls["sync"].replace("http", "https"),
            connector=aiohttp.TCPConnector(ssl=tls, force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(total=10),
            raise_for_status=True,
        ) as session:
            load, cpu = Load(session, rounds), sum(process.cpu_times()[:2])
            scraper = asyncio.create_task(scrape(hub))
            await asyncio.gather(*map(load.drive, clusters))
            scraper.cancel()
        cpu = sum(process.cpu_times()[:2]) - cpu
        wanted = await hub.metric("gpupoold_hub_replicas", state="wanted")
        memory = process.memory_info().rss
        await hub.stop()
    return load, cpu, memory, wanted


@click.command()
@click.option("--clusters", "count", default=1000)
@click.option("--nodes", default=100)
@click.option("--workloads", default=20)
@click.option("--interval", default=30.0, help="Seconds.")
@click.option("--rounds", default=9, help="Intervals that the run lasts.")
def main(count, nodes, workloads, interval, rounds):
    clusters = [ReportingCluster(f"c{i}", nodes * CARDS, interval=interval) for i in range(count)]
    load, cpu, memory, wanted = uvloop.run(measure(clusters, workloads, rounds))
    times, latencies, sizes = zip(*load.samples, strict=True)
    running = sum(cluster.running.total() for cluster in clusters)
    figures = [
        Figure("Clusters", count, at_least=1000),
        Figure("Nodes in each", nodes, at_least=100),
        Figure("Syncs", len(latencies)),
        Figure("Failed syncs", load.failures, at_most=0),
        Figure("Report, median", percentile(sizes, 50) / 1000, "kB"),
        Figure("Sync, p50", percentile(latencies, 50), "ms"),
        Figure("Sync, p99", percentile(latencies, 99), "ms", at_most=100),
        Figure("Sync, slowest", max(latencies), "ms"),
        Figure("Hub CPU for each sync", 1000 * cpu / len(latencies), "ms"),
        Figure("Hub memory at the end", memory / 2**20, "MiB"),
        Figure("Wanted replicas running at the end", 100 * running / wanted, "%", 100, 99),
        *(
            Figure(f"Drains, {reason}", sum(cluster.drains[reason] for cluster in clusters))
            for reason in (DrainReason.TENANT_RECLAIM, DrainReason.SCALE_DOWN)
        ),
    ]
    with plot("hub") as axes:
        axes.plot(times, latencies, ".", markersize=2)
        axes.axhline(100, color="grey", linestyle="--", label="p99 target")
        axes.set(xlabel="seconds since the hub started", ylabel="sync (ms)", yscale="log")
        axes.set_title(f"{count:,} clusters of {nodes} nodes")
        axes.legend()
    details = {"workloads": workloads, "interval": interval, "wanted": wanted}
    raise SystemExit(not report("hub", figures, details))


if __name__ == "__main__":
    main()
