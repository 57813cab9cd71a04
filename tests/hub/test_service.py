"""The real `gpupoold hub`, over TLS."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack, closing

import aiohttp
import msgspec
import pytest
import trustme
from click.testing import CliRunner
from yarl import URL

from benchmarks.reporting_cluster import ReportingCluster
from gpupoold.api.sync import MAX_REPORT_BYTES, Report, decode_reply
from gpupoold.cli.main import main
from gpupoold.controller.remote.client import SyncClient, SyncFailed
from gpupoold.hub import server
from gpupoold.hub.config import Config
from gpupoold.hub.fleet import Fleet
from gpupoold.net.serving import serving
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.processes import ProcessGroup
from gpupoold.settings.address import Address
from gpupoold.telemetry.metrics import Metrics
from tests.hub.protocol import DOCUMENT, check
from tests.support import eventually

TOKEN = "token-of-cluster-a"
CONFIG = f"""
hub:
  clusters: {{a: {{tokens: [{TOKEN}]}}}}
  workloads:
    chat: {{model: acme/chat, replicas: 3, cpu: 2, startupTimeout: 5m, args: [--x]}}
"""


def issue(folder):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")


@pytest.fixture
async def hub(tmp_path):
    issue(tmp_path)
    (tmp_path / "hub.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    flags = ["--config-dir", tmp_path, "--listen", ANY_PORT, "--http-address", ANY_PORT]
    flags += ["--tls-cert-file", tmp_path / "tls.pem", "--tls-key-file", tmp_path / "tls.pem"]
    with closing(ProcessGroup()) as processes:
        daemon = Daemon(processes, "hub", ["hub", *map(str, flags)])
        await daemon.start()
        yield daemon
        assert await daemon.stop() == 0
        assert "Traceback" not in daemon.output and TOKEN not in daemon.output


async def test_the_hub_assigns_refuses_reloads_and_shows_the_fleet(hub, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    url = URL(hub.urls["sync"]).with_scheme("https")
    plane = SyncClient(url, tmp_path / "token", tmp_path / "ca.pem")
    cluster = ReportingCluster("a", 16)

    async def sync():
        try:
            reply = await plane.exchange(cluster.report(), 60)
        except SyncFailed as failure:
            return str(failure)
        check(json.loads(reply), "Reply")
        cluster.apply(decode_reply(reply))
        return cluster.ready["chat"]

    async def fleet(path=""):
        return json.loads((await hub.get(f"/v1/fleet{path}"))[1])

    await eventually(sync, 3)
    await eventually(sync, 3)  # this one reports them ready
    counts = {"wanted": 3, "assigned": 3, "placed": 3, "ready": 3}
    assert (await fleet())["workloads"] == {"chat": {"model": "acme/chat", **counts, "reasons": {}}}
    assert (await fleet("/a"))["workloads"]["chat"]["capacity"] == 16
    assert await hub.metric("gpupoold_hub_gpus", state="lent") == 3
    assert await hub.metric("gpupoold_hub_clusters", state="live") == 1

    tls = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    good = msgspec.json.encode(cluster.report())
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(ssl=tls)) as session:
        for status, token, body in [
            (200, TOKEN, b'{"new": 1, ' + good[1:]),
            (401, "", good),
            (401, "token-of-nobody-at-all", good),
            (403, TOKEN, good.replace(b'"cluster":"a"', b'"cluster":"b"')),
            (400, TOKEN, good[:-9]),
            (400, TOKEN, b'{"new": ' + b"[" * 100_000),
            (400, TOKEN, good.replace(b'"interval":30', b'"interval":NaN')),
            (400, TOKEN, good.replace(b'"interval":30', b'"interval":1e999')),
            (400, TOKEN, good.replace(b'"capacity":16', b'"capacity":-1')),
        ]:
            headers = {"Authorization": f"Bearer {token}".strip()}
            async with session.post("/v1/sync", data=body, headers=headers) as response:
                assert response.status == status
                assert str(status) in DOCUMENT["paths"]["/v1/sync"]["post"]["responses"]
                check(await response.json(), "Reply" if status == 200 else "Error")
        async with session.get("/v1/fleet") as response:
            assert response.status == 404

    (tmp_path / "hub.yaml").write_text(CONFIG.replace("replicas: 3", "replicas: few"))
    await eventually(lambda: hub.metric("gpupoold_hub_config_valid"), 0)
    assert "hub.yaml: hub.workloads.chat.replicas: " in (await fleet())["configError"]
    assert await sync() == 3

    issue(tmp_path)  # from another CA, so only the new certificate is trusted from here on
    (tmp_path / "hub.yaml").write_text(CONFIG.replace("replicas: 3", "replicas: 1"))
    await eventually(sync, 1)
    await eventually(sync, 1)
    state = await fleet()
    assert (state["configError"], state["clusters"]["a"]["drains"]) == ("", {"ScaleDown": 2})


@pytest.fixture
async def announce(monkeypatch):
    """Begins a sync with a hub of the clusters a and b, and gives a task for its status."""
    monkeypatch.setattr(Config, "cluster_of", lambda _, token: token)
    app = server.SyncServer(Fleet(Config({}, ("a", "b"))), Metrics()).app

    async def status(token, body, length):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        head = f"Host: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}"
        with closing(writer):
            writer.write(f"POST /v1/sync HTTP/1.1\r\n{head}\r\n\r\n".encode() + body)
            return int((await reader.readline()).split()[1])

    def begin(token, body=b"", length=None):
        task = asyncio.create_task(status(token, body, length or len(body)))
        stack.callback(task.cancel)
        return task

    async with AsyncExitStack() as stack:
        site = serving(app, Address.parse(ANY_PORT), "sync", lingering_time=0)
        address = await stack.enter_async_context(site)
        yield begin


def empty_report(cluster):
    return msgspec.json.encode(Report(cluster, ()))


async def test_reports_that_are_too_large_too_slow_or_too_many_are_refused(announce, monkeypatch):
    monkeypatch.setattr(server, "_READ_TIMEOUT", 0.01)
    monkeypatch.setattr(server, "_RATE", 0.001)
    monkeypatch.setattr(server, "_BURST", 2.5)
    assert await announce("a", length=MAX_REPORT_BYTES + 1) == 413
    assert await announce("a", length=10) == 408
    assert await announce("a", length=10) == 429
    assert await announce("b", length=10) == 408


async def test_one_cluster_holds_only_a_few_unfinished_reports(announce, monkeypatch):
    monkeypatch.setattr(server, "_READ_TIMEOUT", 600)
    uploads = [announce("a", length=MAX_REPORT_BYTES) for _ in range(10)]
    await eventually(lambda: [each.result() for each in uploads if each.done()], [429] * 6)
    assert await announce("b", empty_report("b")) == 200
    for upload in uploads:
        upload.cancel()
    await eventually(lambda: announce("a", empty_report("a")), 200)


@pytest.mark.parametrize(("body", "status"), [(empty_report("a"), 200), (b"{", 400)])
async def test_a_cluster_pays_for_the_time_that_its_reports_take(
    announce, monkeypatch, body, status
):
    monkeypatch.setattr(server, "_CPU_SHARE", 1e-12)
    together = await asyncio.gather(*(announce("a", body) for _ in range(3)))
    assert (sorted(together), await announce("a", body)) == ([status, 429, 429], 429)
    assert await announce("b", empty_report("b")) == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "would take tokens in clear text"),
        ("--tls-cert-file FILE", "give both"),
        ("--tls-cert-file FILE --tls-key-file FILE", "are not a PEM certificate"),
    ],
)
def test_wrong_flags_end_in_one_line(tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("gpupoold.cli.options.configure_logs", lambda level: None)
    (file := tmp_path / "file").touch()
    flags = [str(file) if flag == "FILE" else flag for flag in flags.split()]
    result = CliRunner().invoke(main, ["hub", "--config-dir", str(tmp_path), *flags])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert message in result.output
