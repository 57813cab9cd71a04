"""The alerts, the dashboard and the docs' queries, in a real Prometheus that scrapes gpupoold."""

import json
import re
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import yaml

from gpupoold.sandbox.control_plane import Server
from gpupoold.sandbox.daemon import ANY_PORT
from gpupoold.sandbox.kubelets import default_engine
from tests.batch.rig import User, requests
from tests.gateway.rig import client_of
from tests.support import eventually, node, pool, tenant
from tests.support.chart import CHART
from tests.system.images import ROOT, fetched

ALERTS = CHART / "files" / "alerts.yaml"
CASES = Path(__file__).with_name("alerts_test.yaml")
DASHBOARD = CHART / "files" / "dashboard.json"
GUIDE = ROOT / "docs" / "monitoring.md"
METRICS = ROOT / "docs" / "reference" / "metrics.md"
TOKEN = "a-token-for-the-system-tests"


def rules():
    return [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]


def shown_queries():
    """The dashboard's, with its variables filled in, and the guide's."""
    text = DASHBOARD.read_text().replace("$pool", ".*")
    panels = json.loads(re.sub(r"\$__(range|rate_interval)", "5m", text))["panels"]
    blocks = re.findall(r"```promql\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    return [
        *(target["expr"] for panel in panels for target in panel["targets"]),
        *(query for block in blocks for query in block.split("\n\n")),
    ]


def test_each_alert_fires_when_it_should_and_has_advice():
    subprocess.run([fetched("prometheus") / "usr/bin/promtool", "test", "rules", CASES], check=True)
    cases = [
        c for test in yaml.safe_load(CASES.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    tried = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tried == {(rule["alert"], fires) for rule in rules() for fires in (True, False)}
    assert [rule["alert"] for rule in rules() if rule["alert"] not in GUIDE.read_text()] == []


async def test_every_metric_and_label_that_we_use_exists(cluster, tmp_path):
    daemons = await start_everything(cluster, tmp_path)
    await cluster.lent(2)
    await ask_for_a_stream(daemons[-1])
    await cluster.running(await cluster.create(tenant("train", preempts=False)))
    await leave_a_batch_running(daemons[-2], daemons[-1])
    async with prometheus(cluster, daemons, tmp_path) as query:
        await check_that_all_we_ask_has_data(query)
        exported = await query('{__name__=~"gpupoold_.+"}')
    names = {re.sub(r"_(bucket|count|sum)$", "", each["metric"]["__name__"]) for each in exported}
    assert sorted(name for name in names if f"`{name}`" not in METRICS.read_text()) == []


async def check_that_all_we_ask_has_data(query):
    used = " ".join([*shown_queries(), *(rule["expr"] for rule in rules()), METRICS.read_text()])
    selectors = set(re.findall(r"gpupoold_\w+(?:\{[^}]*\})?", used))
    selectors.discard("gpupoold_gateway_replica_hung_seconds")  # only while an engine hangs
    selectors.discard("gpupoold_gateway_model_requests_in_flight")  # and while one is open
    selectors.add('gpupoold_drains_total{reason="TenantReclaim"} > 0')

    # A histogram has no series under its own name.
    asked = [f"{each} or {each}_count" if each.isidentifier() else each for each in selectors]

    async def without_data():
        return [text for text in (*asked, *shown_queries()) if not await query(text)]

    await eventually(without_data, [])
    for shown in shown_queries():
        if grouped := re.match(r"(?:#.*\n)*\w+ by \((.*?)\)", shown):
            labels = set(grouped[1].split(", "))
            assert all(each["metric"].keys() == labels for each in await query(shown)), shown


async def start_everything(cluster, folder):
    """A hub, an operator under it, a batch service and a gateway."""
    cluster.kubelets.engines = default_engine
    await cluster.create(node("a", 2), pool())
    names = ["sandbox/chat", "sandbox/alias"]
    fleet = {
        "workloads": {"chat": {"model": names[0], "servedNames": names, "replicas": 2}},
        "clusters": {"here": {"tokens": [TOKEN]}},
    }
    hub = await cluster.start("hub", "--listen", ANY_PORT, overlay={"hub": fleet})
    (folder / "token").write_text(TOKEN)
    operator = await cluster.operator(
        f"--control-plane-url={hub.urls['sync']}",
        f"--control-plane-token-file={folder / 'token'}",
        "--cluster-name=here",
        "--allow-model=sandbox/*",
        "--sync-interval=2s",
        overlay={"operator": {"remote": {"allowFields": ["servedNames"]}}},
    )
    nowhere = f"--redis-url=redis://127.0.0.1:{cluster.plane.processes.reserve_port('127.0.0.1')}"
    gateway = await cluster.gateway(nowhere, overlay={"gateway": {"teams": {"a": {}}}})
    flags = f"--data-dir={folder / 'batch'}", f"--gateway-url={gateway.urls['gateway']}/v1"
    return [
        hub,
        operator,
        await cluster.start("batch serve", "--listen", ANY_PORT, *flags),
        gateway,
    ]


async def leave_a_batch_running(service, gateway):
    async with client_of(f"{service.urls['batch']}/v1") as client:
        await User(client).submit(requests(5000))
    await eventually(lambda: gateway.metric("gpupoold_gateway_batch_backlog"))


async def ask_for_a_stream(gateway):
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas"))
    url = f"{gateway.urls['gateway']}/v1/completions"
    body = {"model": "sandbox/chat", "prompt": "Hello", "max_tokens": 2, "stream": True}
    async with aiohttp.request("POST", url, json=body) as response:
        assert b"[DONE]" in await response.read()


@asynccontextmanager
async def prometheus(cluster, daemons, folder):
    """Yields a function from a query to its series."""
    processes = cluster.plane.processes
    address = f"127.0.0.1:{processes.reserve_port('127.0.0.1')}"
    targets = [daemon.urls["probes"].removeprefix("http://") for daemon in daemons]
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "gpupoold", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = {
        "config.file": folder / "prometheus.yaml",
        "storage.tsdb.path": folder / "data",
        "web.listen-address": address,
    }
    program = fetched("prometheus") / "usr/bin/prometheus"
    server = Server(processes, program, flags, f"http://{address}/-/ready")

    async def query(text):
        url = f"http://{address}/api/v1/query"
        async with aiohttp.request("GET", url, params={"query": text}) as response:
            reply = await response.json()
        assert reply["status"] == "success", f"{text}: {reply['error']}"
        return reply["data"]["result"]

    await server.start()
    try:
        yield query
    finally:
        await server.kill()
