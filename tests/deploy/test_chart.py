"""What the chart renders, judged by the real API server and the real commands."""

import json
import subprocess
import tomllib

import click
import pytest
import yaml

from gpupoold.api.names import MANAGED_BY, MANAGER
from gpupoold.api.resources.crds import cluster_manifests
from gpupoold.cli.main import main
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.sandbox.cluster import collection_of
from tests.support import NAMESPACE, eventually, namespace, node, pool, workload
from tests.support.chart import CHART, GATEWAY, OPERATOR

REMOTE = {
    "url": "https://hub.example.com",
    "clusterName": "eu-1",
    "tokenSecret": "hub-token",
    "caConfigMap": "hub-ca",
    "allowModels": ["Qwen/*", "*: #text"],
}
EVERYTHING = {
    "image": {"digest": "sha256:" + "0" * 64, "pullSecrets": ["pull"]},
    "settings": {"gateway": {"shutdownTimeout": "1m"}},
    "overlays": ["sign-on"],
    "operator": {
        "controlPlane": REMOTE,
        "nodeSelector": {"role": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "podLabels": {"team": "1"},
        "podAnnotations": {"note": "true"},
        "extraEnv": [{"name": "HTTPS_PROXY", "value": "http://proxy.example.com"}],
    },
    "gateway": {
        "extraVolumes": [{"name": "fallback", "secret": {"secretName": "fallback"}}],
        "extraVolumeMounts": [{"name": "fallback", "mountPath": "/etc/fallback"}],
    },
    "hub": {"enabled": True, "service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None},
    "monitoring": {"dashboard": {"enabled": True}},
}
OPPOSITES = {
    "operator": {"dryRun": True},
    "gateway": {"allowAnonymous": True},
    "hub": {"enabled": True, "tlsSecret": ""},
}
each_variant = pytest.mark.parametrize(
    "values", [{}, EVERYTHING, OPPOSITES], ids=["defaults", "everything", "opposites"]
)


@pytest.fixture
def helm(binaries):
    def run(*arguments, values):
        command = [binaries / "helm", *arguments, CHART, "--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return run


@pytest.fixture
def render(helm):
    def run(values, into=NAMESPACE):
        result = helm("template", f"--namespace={into}", values=values)
        assert result.returncode == 0, result.stderr
        return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each]

    return run


def of_kind(manifests, *kinds):
    return {each["metadata"]["name"]: each for each in manifests if each["kind"] in kinds}


def rights(manifests, kind, account):
    """(group, resource, verb) of an account's Role or ClusterRole."""
    rules = of_kind(manifests, kind).get(account, {}).get("rules", ())
    return {
        (group, resource, verb)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def writes(granted):
    return {
        (resource, verb) for _, resource, verb in granted if verb not in ("get", "list", "watch")
    }


@each_variant
async def test_the_api_server_takes_it_all_under_restricted_pod_security(cluster, render, values):
    home = await cluster.get(namespace("chart")) or await cluster.create(namespace("chart"))
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch(home, metadata={"labels": labels})
    manifests = render(values, into="chart")
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"], "spec": pod_of(each)}
        for each in of_kind(manifests, "Deployment").values()
    ]
    trial = {"dryRun": "All", "fieldValidation": "Strict"}
    for manifest in (*manifests, *pods):
        if "namespace" in manifest["metadata"]:  # the fixture has created the others
            await cluster.client.call("POST", collection_of(manifest), manifest, query=trial)


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


@each_variant
def test_the_commands_know_every_flag_and_every_file_is_mounted(render, values):
    for deployment in of_kind(render(values), "Deployment").values():
        (container,) = pod_of(deployment)["containers"]
        name, *arguments = container["args"]
        command = main.get_command(click.Context(main), name)
        known = {flag for parameter in command.params for flag in parameter.opts}
        mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
        for flag, _, value in (argument.partition("=") for argument in arguments):
            assert flag in known
            assert value.startswith(mounts) or not flag.endswith(("-file", "-dir"))
        assert pod_of(deployment)["enableServiceLinks"] is False


def test_it_renders_the_same_each_time_so_argo_cd_sees_no_drift(render):
    assert render(EVERYTHING) == render(EVERYTHING)


def test_it_lints_and_has_the_packages_version(helm):
    assert helm("lint", "--strict", values={}).returncode == 0
    version = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_it_installs_what_gpupoold_manifests_prints_and_keeps_the_crds(render):
    kinds = ("CustomResourceDefinition", "PriorityClass")
    rendered = of_kind(render({}), *kinds)
    for crd in of_kind(rendered.values(), kinds[0]).values():
        assert crd["metadata"].pop("annotations")["helm.sh/resource-policy"] == "keep"
    assert rendered == of_kind(cluster_manifests(), *kinds)
    neither = {"crds": {"install": False}, "priorityClasses": {"install": False}}
    assert not of_kind(render(neither), *kinds)


def test_pods_are_writable_only_in_its_own_namespace_and_nodes_nowhere(render):
    manifests = render({})
    assert writes(rights(manifests, "ClusterRole", OPERATOR)) == {
        ("gpupools/status", "patch"),
        ("inferenceworkloads/status", "patch"),
    }
    assert writes(rights(manifests, "Role", OPERATOR)) == {
        ("pods", "create"),
        ("pods", "delete"),
        ("events", "create"),
        ("leases", "create"),
        ("leases", "update"),
    }
    assert not writes(rights(manifests, "Role", GATEWAY))
    assert list(of_kind(manifests, "ClusterRoleBinding")) == [OPERATOR]


async def test_a_dry_run_works_under_roles_that_can_write_nothing(cluster, render):
    manifests = render({"operator": {"dryRun": True}})
    assert of_kind(manifests, "Deployment")[OPERATOR]["spec"]["replicas"] == 1
    for kind in ("ClusterRole", "Role"):
        assert not writes(rights(manifests, kind, OPERATOR))
        role = of_kind(manifests, kind)[OPERATOR]
        await cluster.patch(role, rules=role["rules"])
    await cluster.create(node("a", 8), pool(), workload(replicas=2))
    operator = await cluster.operator("--dry-run", elect=True)
    await eventually(lambda: operator.metric("gpupoold_gpus", state="lent"), 2)


def test_the_operator_may_watch_every_schedulers_objects(render):
    needed = {(each.group, each.resource, verb) for each in SOURCES for verb in ("list", "watch")}
    assert needed <= rights(render({}), "ClusterRole", OPERATOR)


def test_only_the_operator_the_gateway_and_the_scraper_reach_borrowers(render):
    manifests = render(EVERYTHING)
    (policy,) = (each["spec"] for each in of_kind(manifests, "NetworkPolicy").values())
    (rule,) = policy["ingress"]
    *ours, scraper = rule["from"]

    def selected(selector):
        return [
            name
            for name, each in of_kind(manifests, "Deployment").items()
            if selector["matchLabels"].items()
            <= each["spec"]["template"]["metadata"]["labels"].items()
        ]

    assert policy["podSelector"] == {"matchLabels": {MANAGED_BY: MANAGER}}
    assert not selected(policy["podSelector"])
    assert [selected(peer["podSelector"]) for peer in ours] == [[GATEWAY], [OPERATOR]]
    assert scraper.keys() == {"namespaceSelector", "podSelector"}


def test_the_prometheus_operator_is_given_every_component_and_the_rules(render):
    wanted = {"enabled": True, "labels": {"release": "prometheus"}}
    monitoring = dict.fromkeys(("serviceMonitor", "prometheusRule", "dashboard"), wanted)
    manifests = render({"hub": {"enabled": True}, "monitoring": monitoring})
    monitor, rules, dashboard = (
        of_kind(manifests, kind)["gpupoold-monitoring"]
        for kind in ("ServiceMonitor", "PrometheusRule", "ConfigMap")
    )
    scraped = {
        service["spec"]["selector"]["app.kubernetes.io/component"]
        for service in of_kind(manifests, "Service").values()
        if monitor["spec"]["selector"]["matchLabels"].items()
        <= service["metadata"]["labels"].items()
        and service["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]
    }
    assert scraped == {"operator", "gateway", "hub"}
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert dashboard["data"]["gpupoold.json"] == (CHART / "files/dashboard.json").read_text()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operator": {"replica": 2}}, "replica"),
        ({"operator": {"leaseDuration": 15}}, "leaseDuration"),
        ({"operator": {"controlPlane": {**REMOTE, "allowModels": []}}}, "allowModels"),
        ({"operator": {"controlPlane": {**REMOTE, "tokenSecret": ""}}}, "tokenSecret"),
        ({"operator": {"controlPlane": {**REMOTE, "url": "http://hub.example.com"}}}, "url"),
        ({"operator": {"controlPlane": REMOTE, "dryRun": True}}, "dryRun"),
        ({"gateway": {"podLabels": {MANAGED_BY: MANAGER}}}, MANAGED_BY),
        ({"hub": {"replicas": 2}}, "replicas"),
        ({"networkPolicy": {"scrapers": [{}]}}, "scrapers"),
        ({"settings": {"gatewya": {}}}, "gatewya"),
    ],
)
def test_a_wrong_value_is_refused_by_name(helm, values, named):
    result = helm("template", values=values)
    assert result.returncode != 0
    assert named in result.stderr
