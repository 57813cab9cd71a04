"""The registry, pull secrets, proxy and certificate authorities, from the values to the pods."""

import pytest
import yaml

from gpupoold.api.schema.convert import structure
from gpupoold.policy.settings import OperatorSettings
from tests.support import eventually, node, pool, workload
from tests.support.chart import CHART, GATEWAY, OPERATOR, of_kind, pod_of

MIRROR = "mirror.example.com:5000/copies"
PROXY = "http://proxy.example.com:3128"
DIGEST = "sha256:" + "0" * 64
LOCKED_DOWN = {
    "global": {"imageRegistry": f"{MIRROR}/", "imagePullSecrets": ["one", {"name": "two"}]},
    "image": {"pullSecrets": ["two", "own"]},
    "proxy": {"secret": "proxy", "noProxy": ["10.0.0.0/8"]},
    "caBundle": {"configMap": "authorities", "key": "bundle.pem"},
}


def settings_of(manifests):
    text = of_kind(manifests, "ConfigMap")["gpupoold-settings"]["data"]["00-chart.yaml"]
    return yaml.safe_load(text)


def container_of(manifests, name):
    return pod_of(of_kind(manifests, "Deployment")[name])["containers"][0]


def variables(container):
    found = {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}
    assert len(found) == len(container["env"])  # server-side apply refuses a name twice
    return found


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ({}, f"{MIRROR}/gpupoold:1"),
        ({"repository": "team/gpupoold"}, f"{MIRROR}/team/gpupoold:1"),
        ({"repository": "ghcr.io/team/gpupoold"}, f"{MIRROR}/team/gpupoold:1"),
        ({"repository": "localhost/gpupoold"}, f"{MIRROR}/gpupoold:1"),
        ({"repository": "build:5000/gpupoold", "digest": DIGEST}, f"{MIRROR}/gpupoold@{DIGEST}"),
        ({"repository": "mirror.example.com:5000/a/b"}, "mirror.example.com:5000/a/b:1"),
    ],
)
def test_every_component_is_pulled_from_the_registry(render, image, expected):
    values = {"global": {"imageRegistry": MIRROR}, "image": image | {"tag": "1"}}
    manifests = render(values | {"hub": {"enabled": True}})
    names = of_kind(manifests, "Deployment")
    assert [container_of(manifests, name)["image"] for name in names] == [expected] * 3


def test_a_parent_charts_globals_apply_and_its_other_keys_are_let_be(render, tmp_path):
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: parent, version: 1.0.0}")
    (tmp_path / "charts").mkdir()
    (tmp_path / "charts/gpupoold").symlink_to(CHART)
    shared = {"imageRegistry": MIRROR, "imagePullSecrets": None, "storageClass": "fast"}
    manifests = render({"global": shared}, chart=tmp_path)
    assert container_of(manifests, GATEWAY)["image"].startswith(f"{MIRROR}/gpupoold:")
    assert settings_of(manifests) == {"operator": {"borrowers": {"imageRegistry": MIRROR}}}


def test_the_components_that_call_out_get_the_proxy_and_the_authorities(render):
    manifests = render(LOCKED_DOWN | {"hub": {"enabled": True}, "batch": {"enabled": True}})
    assert "env" not in container_of(manifests, "gpupoold-hub")
    for name in (OPERATOR, GATEWAY, "gpupoold-batch"):
        pod = pod_of(of_kind(manifests, "Deployment")[name])
        env = variables(container_of(manifests, name))
        assert [each["name"] for each in pod["imagePullSecrets"]] == ["one", "two", "own"]
        assert env["HTTPS_PROXY"] == {"secretKeyRef": {"name": "proxy", "key": "HTTPS_PROXY"}}
        assert env["NO_PROXY"].endswith(",$(KUBERNETES_SERVICE_HOST),10.0.0.0/8")
        assert all(env[v] == env[v.lower()] for v in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"))
        volume, mount = pod["volumes"][1], pod["containers"][0]["volumeMounts"][1]
        (item,) = volume["configMap"]["items"]
        assert (volume["name"], item["key"]) == (mount["name"], "bundle.pem")
        assert env["SSL_CERT_FILE"] == f"{mount['mountPath']}/{item['path']}"


def test_no_proxy_may_be_written_as_the_variable_is(render):
    def with_no_proxy(written):
        return render({"proxy": {"httpsProxy": "http://proxy.example.com", "noProxy": written}})

    assert with_no_proxy(".corp, 10.0.0.0/8,") == with_no_proxy([".corp", "10.0.0.0/8"])


def test_a_components_own_variable_wins_in_both_cases(render):
    own = {"extraEnv": [{"name": "HTTPS_PROXY", "value": "http://other.example.com"}]}
    manifests = render({"proxy": {"httpProxy": PROXY, "httpsProxy": PROXY}, "gateway": own})
    env = variables(container_of(manifests, GATEWAY))
    assert (env["HTTPS_PROXY"], env["http_proxy"]) == ("http://other.example.com", PROXY)
    assert "https_proxy" not in env


def test_a_password_in_the_values_is_refused_and_not_repeated(helm):
    result = helm("template", values={"proxy": {"httpsProxy": "http://me:hunter2@example.com"}})
    assert "proxy.secret" in result.stderr and "hunter2" not in result.stderr + result.stdout


def test_the_settings_win_over_what_follows_from_other_values(render):
    own = {"borrowers": {"imageRegistry": "engines.example.com"}, "nodes": {"patience": "1m"}}
    settings = settings_of(render(LOCKED_DOWN | {"settings": {"operator": own}}))
    read = structure(settings["operator"], OperatorSettings)
    assert (read.borrowers.image_registry, read.nodes.patience) == ("engines.example.com", 60)
    assert read.borrowers.image_pull_secrets == ("one", "two")


def test_a_change_restarts_the_operator(render):
    def checksum(values):
        template = of_kind(render(values), "Deployment")[OPERATOR]["spec"]["template"]
        return template["metadata"]["annotations"]["checksum/settings"]

    assert checksum({"global": {"imagePullSecrets": ["one"]}}) != checksum({})


async def test_they_reach_new_borrowers_and_replace_no_running_one(cluster, render):
    await cluster.create(node("a", 2), pool(), workload())
    operator = await cluster.operator()
    (old,) = await cluster.lent(1)
    await operator.kill()
    await cluster.patch(workload(), spec={"replicas": 2})
    await cluster.operator(overlay=settings_of(render(LOCKED_DOWN)))
    (new,) = [p for p in await cluster.lent(2) if p["metadata"]["uid"] != old["metadata"]["uid"]]
    (engine,) = new["spec"]["containers"]
    assert engine["image"] == f"{MIRROR}/{old['spec']['containers'][0]['image']}"
    assert new["spec"]["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]
    assert {"https_proxy", "NO_PROXY", "AWS_CA_BUNDLE"} <= variables(engine).keys()
    assert not cluster.drains()


async def test_a_dry_run_shows_them_to_admission(cluster, render):
    await cluster.create(node("a", 2), pool(), workload())
    await cluster.operator("--dry-run", overlay=settings_of(render(LOCKED_DOWN)))
    asked, *_ = await eventually(lambda: cluster.operator_writes(resource="pods"))
    assert asked.request["spec"]["containers"][0]["image"].startswith(f"{MIRROR}/")
