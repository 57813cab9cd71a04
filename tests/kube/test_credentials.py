"""Kubeconfigs and exec plugins, against an API server that takes client certificates."""

import asyncio
import base64
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import structlog
import trustme

from gpupoold.kube import client as module
from gpupoold.kube.client import ApiError, Client
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.settings.errors import UserError
from tests.support import eventually

VERSION = "client.authentication.k8s.io/v1"
AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def server(binaries, tmp_path_factory):
    AUTHORITY.cert_pem.write_to_path(ca := tmp_path_factory.mktemp("clients") / "ca.crt")
    plane = ControlPlane(binaries, apiserver_flags={"client-ca-file": ca})
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(plane.etcd.start())
            runner.run(plane.apiserver.start())
        yield plane
    finally:
        plane.close()


@pytest.fixture
def kubeconfig(server, tmp_path):
    def write(user, **cluster):
        config = json.loads(server.kubeconfig.read_text())
        config["users"][0]["user"] = user
        config["clusters"][0]["cluster"] |= cluster
        return put(tmp_path / "config", json.dumps(config))

    return write


def put(path, text):
    path.with_suffix(".new").write_text(text)
    return path.with_suffix(".new").replace(path)


def certificate(user, days=1):
    now = datetime.now(UTC)
    life = {"not_before": now - timedelta(days=9), "not_after": now + timedelta(days=days)}
    issued = AUTHORITY.issue_cert("client.test", common_name=user, **life)
    return issued.cert_chain_pems[0].bytes().decode(), issued.private_key_pem.bytes().decode()


def printing(**status):
    credential = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
    return f"cat <<'END'\n{json.dumps(credential)}\nEND"


def issuing(user, days=1, **more):
    cert, key = certificate(user, days)
    return printing(clientCertificateData=cert, clientKeyData=key, **more)


@pytest.fixture
def plugin(tmp_path):
    """Sets the plugin's script, and returns the kubeconfig's user that runs it."""

    def write(script):
        path = put(tmp_path / "plugin", script)
        env = [{"name": "PIDS", "value": str(tmp_path / "pids")}]
        return {"exec": {"apiVersion": VERSION, "command": "sh", "args": [str(path)], "env": env}}

    return write


async def users(client):
    """Whom the server takes us for in a read and in a write, which use different connections."""
    found = set()
    for method in ("GET", "POST"):
        with pytest.raises(ApiError) as refused:
            await client.call(method, "/api/v1/nodes")
        named = re.search(r'User "(.*?)"', str(refused.value))
        found.add(named[1] if named else str(refused.value))
    return found


async def refusal(kubeconfig):
    with pytest.raises(UserError, match=r"^cannot load credentials from .*--kubeconfig$") as caught:
        async with Client.connect(kubeconfig):
            pass
    assert "s3cret" not in str(caught.value)
    return str(caught.value)


async def test_a_plugins_expired_certificate_is_renewed_at_the_refusal_and_never_put_on_disk(
    kubeconfig, plugin, tmp_path, monkeypatch
):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    async with Client.connect(kubeconfig(plugin(issuing("old", days=-1)))) as client:
        plugin(issuing("new"))
        assert await users(client) == {"new"}
        assert list(temporary.iterdir()) == []


async def test_a_plugin_is_run_again_when_it_says_that_its_certificate_expires(
    kubeconfig, plugin, monkeypatch
):
    monkeypatch.setattr(module, "_REFRESH", 3600)
    soon = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
    async with Client.connect(
        kubeconfig(plugin(issuing("old", expirationTimestamp=soon)))
    ) as client:
        plugin(issuing("new"))
        await eventually(lambda: users(client), {"new"})


async def test_rotated_files_are_taken_up_once_they_are_a_pair(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_REFRESH", 0.05)
    files = {"client-certificate": "tls.crt", "client-key": "tls.key"}  # beside the kubeconfig
    for name, text in zip(files.values(), certificate("old"), strict=True):
        put(tmp_path / name, text)
    cert, key = certificate("new")
    async with Client.connect(kubeconfig(files)) as client:
        put(tmp_path / "tls.crt", cert)
        with structlog.testing.capture_logs() as logs:
            await eventually(lambda: "cannot renew" in str(logs))
        assert await users(client) == {"old"}
        put(tmp_path / "tls.key", key)
        await eventually(lambda: users(client), {"new"})


async def test_a_rotated_authority_is_trusted(kubeconfig, server, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_REFRESH", 0.05)
    ca = put(tmp_path / "ca.crt", AUTHORITY.cert_pem.bytes().decode())
    encoded = (base64.b64encode(pem.encode()).decode() for pem in certificate("inline"))
    user = dict(zip(("client-certificate-data", "client-key-data"), encoded, strict=True))
    async with Client.connect(kubeconfig(user, **{"certificate-authority": str(ca)})) as client:
        assert "certificate is not trusted" in (await users(client)).pop()
        put(ca, server.ca_file.read_text())
        await eventually(lambda: users(client), {"inline"})


async def test_the_token_of_an_auth_provider_is_sent(kubeconfig, server):
    provider = {"name": "gcp", "config": {"access-token": server.tokens["admin"]}}
    async with Client.connect(kubeconfig({"auth-provider": provider})) as client:
        assert (await client.get("/api/v1/nodes"))["items"] == []


def alive(pids):
    """A zombie has ended, and is its parent's to collect: that must not be us."""
    states = []
    for pid in pids.read_text().split():
        with suppress(FileNotFoundError, ProcessLookupError):
            states.append(Path(f"/proc/{pid}/stat").read_text().split()[2:4])
    return [each for each in states if each[0] != "Z" or each[1] == str(os.getpid())]


@pytest.mark.parametrize(
    "rest", ["wait", "exit 0", "exec >&-; wait", "yes", "yes >&2"], ids=lambda rest: rest
)
async def test_a_plugin_that_does_not_finish_is_ended_with_its_children(
    kubeconfig, plugin, tmp_path, monkeypatch, rest
):
    monkeypatch.setattr(module, "_REFRESH_TIMEOUT", 0.3)
    (pids := tmp_path / "pids").touch()

    async def was_run():
        assert await users(client) == {"Unauthorized"}
        return pids.read_text()

    async with Client.connect(kubeconfig(plugin(issuing("old", days=-1)))) as client:
        plugin(f"trap '' TERM; sleep 90 & echo $$ $! >> $PIDS; {rest}")
        await eventually(was_run)
        await eventually(lambda: alive(pids), [], timeout=30)  # well before the sleep would end


async def test_a_plugin_is_ended_when_we_stop_while_it_runs(kubeconfig, plugin, tmp_path):
    (pids := tmp_path / "pids").touch()
    user = plugin("sleep 90 & echo $$ $! > $PIDS; wait")
    connecting = asyncio.create_task(Client.connect(kubeconfig(user)).__aenter__())
    await eventually(pids.read_text)
    connecting.cancel()
    await eventually(lambda: alive(pids), [], timeout=30)  # well before the sleep would end


@pytest.mark.parametrize("words", [("status",), ("explain", "a")], ids=" ".join)
async def test_a_plugin_is_ended_with_a_command_that_is_terminated(
    kubeconfig, plugin, tmp_path, words
):
    (pids := tmp_path / "pids").touch()
    config = kubeconfig(plugin("sleep 90 & echo $$ $! > $PIDS; wait"))
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "gpupoold", *words, "--kubeconfig", config, stdin=subprocess.DEVNULL
    )
    await eventually(pids.read_text, timeout=30)
    command.terminate()
    assert await command.wait() == 143
    await eventually(lambda: alive(pids), [], timeout=30)


RUBBISH = {
    "printed more than 1 MiB": "yes s3cret",
    "exited with status 3": "echo s3cret; echo s3cret >&2; exit 3",
    "printed no ExecCredential": "echo s3cret",
    "ExecCredential: Expected `str": printing(token=["s3cret"]),
    "did not print the apiVersion": printing(token="s3cret").replace(VERSION, "s3cret"),
    "neither a token nor a certificate": printing(),
    "the token must be one line": printing(token="s3cret\r\nX: y"),
    "the certificates cannot be used": printing(clientCertificateData="x", clientKeyData="s3cret"),
}


@pytest.mark.parametrize("cause", RUBBISH)
async def test_a_plugins_rubbish_is_named_and_not_quoted(kubeconfig, plugin, cause, capfd, caplog):
    assert cause in await refusal(kubeconfig(plugin(RUBBISH[cause])))
    assert "s3cret" not in f"{capfd.readouterr()}{caplog.text}"


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({"token": "s3cret", "exec": {"command": "x"}}, {}, "field `apiVersion`"),
        ({"exec": {"apiVersion": VERSION, "command": "./absent"}}, {}, "No such file"),
        ({"token": "s3cret", "auth-provider": {"name": "oidc", "config": {}}}, {}, "auth-provider"),
        ({"token": {"s3cret": 1}}, {}, "$.token"),
        ({"tokenFile": "absent"}, {}, "absent: cannot be read"),
        ({"tokenFile": "a\0"}, {}, "cannot be read"),
        ({"client-key-data": "s3cret"}, {}, "client-key-data is not base64"),
        ({}, {"certificate-authority": os.devnull}, "is empty"),
        ({}, {"server": "https://me:s3cret@127.0.0.1:x"}, "server must be"),
        ({}, {"server": "https://127..1"}, "server must be"),
        ({}, {"tls-server-name": ".a"}, "tls-server-name must be"),
    ],
)
async def test_a_fault_in_a_kubeconfig_is_named_and_not_quoted(kubeconfig, user, cluster, cause):
    assert cause in await refusal(kubeconfig(user, **cluster))


async def test_a_misspelt_entry_is_not_quoted(kubeconfig):
    path = kubeconfig({"token": "s3cret"})
    path.write_text(path.read_text().replace('"user": {', '"usr": {'))
    assert "has no user" in await refusal(path)


async def test_a_kubeconfig_has_the_limits_of_any_other_file(tmp_path):
    links = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(6))
    path = put(tmp_path / "config", f"a0: &a0 x\n{links}users: [{{name: a, user: *a6}}]")
    assert "aliases stand for more than" in await refusal(path)


async def test_a_daemon_runs_a_plugin_too(cluster, plugin, tmp_path):
    config = json.loads(cluster.plane.kubeconfig.read_text())
    config["users"][0]["user"] = plugin(printing(token=cluster.plane.tokens["gpupoold"]))
    await cluster.operator(kubeconfig=put(tmp_path / "config", json.dumps(config)))


@pytest.mark.parametrize("proxy", ["http://me:s3cret@{}", "http://me:s3cret@{}x", "me:s3cret@{}"])
async def test_an_error_does_not_quote_a_proxys_password(kubeconfig, proxy):
    async def deny(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(deny, "127.0.0.1") as denying:
        address = f"127.0.0.1:{denying.sockets[0].getsockname()[1]}"
        async with Client.connect(kubeconfig({}, **{"proxy-url": proxy.format(address)})) as client:
            (error,) = await users(client)
    assert "proxy" in error and "s3cret" not in error
