"""--context, for each command that uses a cluster."""

import json

import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from gpupoold.kube.client import Client
from tests.support import node, pool
from tests.support.proxy import Proxy

WITH_A_CLUSTER = [["run"], ["gateway"], ["status"], ["explain", "pool", "a"], ["ui"]]
WITHOUT = sorted({*main.list_commands(None)} - {each[0] for each in WITH_A_CLUSTER})


@pytest.fixture
def kubeconfig(tmp_path):
    """Its current context names no cluster, so whatever uses that fails."""

    def write(source=None, user=None, name="prod"):
        config = json.loads(source.read_text()) if source else {"contexts": [{"context": {}}]}
        config["contexts"][0]["name"] = name
        config["contexts"].append({"name": "dev", "context": {"cluster": "none"}})
        if user:
            config["users"][0]["user"] = user
        (tmp_path / "config").write_text(json.dumps(config | {"current-context": "dev"}))
        return tmp_path / "config"

    return write


async def test_the_named_context_is_used_in_place_of_the_current_one(cluster, kubeconfig):
    await cluster.create(node("a", 2), pool())
    file = kubeconfig(cluster.plane.kubeconfig, name=2027)
    result = await cluster.cli("status", "--kubeconfig", file, "--context", "2027", "-o", "json")
    assert json.loads(result.stdout)["pools"][0]["gpus"] == 2


async def test_the_named_contexts_plugin_renews_the_credentials(cluster, kubeconfig, tmp_path):
    version, issued = "client.authentication.k8s.io/v1", tmp_path / "issued"
    plugin = {"exec": {"apiVersion": version, "command": "cat", "args": [str(issued)]}}
    admin = cluster.plane.tokens["admin"]
    issued.write_text(json.dumps({"apiVersion": version, "status": {"token": "expired"}}))
    async with (
        Proxy(cluster.plane) as proxy,
        Client.connect(kubeconfig(proxy.kubeconfig(), plugin), "prod") as client,
    ):
        issued.write_text(issued.read_text().replace("expired", admin))
        await client.get("/api/v1/nodes")
    assert [call.token for call in proxy.calls] == ["expired", admin]


@pytest.mark.parametrize("command", WITH_A_CLUSTER, ids=lambda each: each[0])
async def test_an_unknown_context_is_an_error_that_lists_the_known(cluster, kubeconfig, command):
    result = await cluster.cli(*command, "--kubeconfig", kubeconfig(), "--context", "prd")
    assert result.returncode == 1
    assert "there is no context 'prd' (the contexts are 'dev', 'prod')" in result.stderr


async def test_in_a_pod_a_context_needs_a_kubeconfig(cluster):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "GPUPOOLD_CONTEXT": "prod"}
    operator = await cluster.start("run", env=env, wait=False)
    cluster.daemons.remove(operator)
    assert await operator.exited() == 1
    assert operator.output.startswith("error: --context needs --kubeconfig in a pod")


@pytest.mark.parametrize("command", WITHOUT)
def test_a_command_with_no_cluster_says_why_it_takes_no_context(command):
    result = CliRunner().invoke(main, [command, "--context", "prod"])
    assert result.exit_code == 2
    assert f"{command} uses no cluster of yours, so it takes no --context" in result.stderr
