"""What the chart renders, judged by the real API server and the real commands."""

import tomllib

import click
import pytest
import yaml

from gpupoold.api.names import MANAGED_BY, MANAGER
from gpupoold.api.resources.crds import cluster_manifests
from gpupoold.cli.main import main
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.sandbox.cluster import collection_of
from tests.support import eventually, namespace, node, pool, workload
from tests.support.chart import CHART, GATEWAY, OPERATOR, of_kind, pod_of, selects

REMOTE = {
    "url": "https://hub.example.com",
    "clusterName": "eu-1",
    "tokenSecret": "hub-token",
    "caConfigMap": "hub-ca",
    "allowModels": ["Qwen/*", "*: #text"],
}
EVERYTHING = {
    "global": {"imageRegistry": "mirror.example.com", "imagePullSecrets": ["mirror"]},
    "proxy": {"httpsProxy": "http://proxy.example.com:3128", "noProxy": [".example.com"]},
    "caBundle": {"configMap": "authorities"},
    "commonLabels": {"cost-centre": 20260101},
    "networkPolicy": {"defaultDeny": True},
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
        "ingress": {"enabled": True, "hosts": ["llm.example.com"], "tlsSecret": "llm"},
        "serviceAccount": {"annotations": {"role": "gateway"}},
        "podDisruptionBudget": {"maxUnavailable": "50%"},
        "extraVolumes": [{"name": "fallback", "secret": {"secretName": "fallback"}}],
        "extraVolumeMounts": [{"name": "fallback", "mountPath": "/etc/fallback"}],
    },
    "batch": {"enabled": True, "persistence": {"size": "1.5Ti", "storageClassName": "fast"}},
    "hub": {"enabled": True, "service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None},
    "monitoring": {"dashboard": {"enabled": True}},
}
OPPOSITES = {
    "proxy": {"secret": "proxy"},
    "networkPolicy": {
        "defaultDeny": True,
        "scrapers": [],
        "clients": [{"podSelector": {}}],
        "hubClients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
        "egress": {
            name: [] for name in ("dns", "apiServer", "operator", "gateway", "batch", "borrowers")
        },
    },
    "operator": {"dryRun": True},
    "gateway": {"allowAnonymous": True},
    "batch": {"enabled": True, "persistence": {"existingClaim": "mine"}},
    "hub": {"enabled": True, "tlsSecret": ""},
}
SELECTING = ("Deployment", "Service", "NetworkPolicy", "PodDisruptionBudget", "ServiceMonitor")
each_variant = pytest.mark.parametrize(
    "values", [{}, EVERYTHING, OPPOSITES], ids=["defaults", "everything", "opposites"]
)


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


@each_variant
def test_the_commands_know_every_flag_and_every_file_is_mounted(render, values):
    for deployment in of_kind(render(values), "Deployment").values():
        (container,) = pod_of(deployment)["containers"]
        command, arguments = main, container["args"]
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), arguments.pop(0))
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
        *(("resourceclaims", verb) for verb in ("create", "patch", "delete")),
        ("pods", "create"),
        ("pods", "delete"),
        ("events", "create"),
        ("configmaps", "create"),
        ("configmaps", "update"),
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
    policy = of_kind(manifests, "NetworkPolicy")["gpupoold-borrowers"]["spec"]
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
    manifests = render(
        {"hub": {"enabled": True}, "batch": {"enabled": True}, "monitoring": monitoring}
    )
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
    assert scraped == {"operator", "gateway", "hub", "batch"}
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert dashboard["data"]["gpupoold.json"] == (CHART / "files/dashboard.json").read_text()


def test_common_labels_are_on_every_object_and_pod_and_in_no_selector(render):
    route = {"enabled": True, "parentRefs": [{"name": "public"}]}
    monitoring = {name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule")}
    labels = {"team": "ml", "app.kubernetes.io/component": "theirs"}
    values = EVERYTHING | {"commonLabels": labels, "monitoring": monitoring}
    values["gateway"] = values["gateway"] | {"httpRoute": route}
    manifests = render(values)
    pods = {name: d["spec"].pop("template") for name, d in of_kind(manifests, "Deployment").items()}
    assert {each["metadata"]["labels"]["team"] for each in manifests} == {"ml"}
    assert "team" not in str([each.get("spec") for each in manifests if each["kind"] in SELECTING])
    assert pods[GATEWAY]["metadata"]["labels"]["team"] == "ml"
    assert pods[GATEWAY]["metadata"]["labels"]["app.kubernetes.io/component"] == "gateway"
    assert pods[OPERATOR]["metadata"]["labels"]["team"] == "1"  # its podLabels


def test_service_accounts_take_annotations(render):
    accounts = of_kind(render(EVERYTHING), "ServiceAccount")
    assert accounts[GATEWAY]["metadata"]["annotations"] == {"role": "gateway"}
    assert "annotations" not in accounts[OPERATOR]["metadata"]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ({}, [GATEWAY, OPERATOR]),
        ({"replicas": 1}, [GATEWAY]),
        ({"dryRun": True}, [GATEWAY]),
        ({"podDisruptionBudget": {"enabled": False}}, [GATEWAY]),
    ],
)
def test_a_budget_covers_only_a_component_with_a_replica_to_spare(render, operator, expected):
    manifests = render({"operator": operator})
    budgets = of_kind(manifests, "PodDisruptionBudget")
    assert sorted(budgets) == expected
    for name, budget in budgets.items():
        labels = of_kind(manifests, "Deployment")[name]["spec"]["template"]["metadata"]["labels"]
        assert budget["spec"]["maxUnavailable"] == 1
        assert selects(budget["spec"]["selector"], labels)
        assert not selects(budget["spec"]["selector"], labels | {MANAGED_BY: MANAGER})


def test_the_ingress_and_the_route_are_set_up_for_streams(render):
    nginx, hosts = "nginx.ingress.kubernetes.io/proxy-", ["llm.example.com"]
    ingress = {"enabled": True, "className": "nginx", "hosts": hosts, "tlsSecret": "llm"}
    ingress["annotations"] = {f"{nginx}read-timeout": 7200}
    route = {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": hosts}
    gateway = {"ingress": ingress, "httpRoute": route, "service": {"port": 81}}
    manifests = render({"gateway": gateway})
    ingress, route, service = (
        of_kind(manifests, kind)[GATEWAY] for kind in ("Ingress", "HTTPRoute", "Service")
    )
    assert ingress["metadata"]["annotations"] == {
        f"{nginx}buffering": "off",
        f"{nginx}request-buffering": "off",
        f"{nginx}read-timeout": "7200",
        f"{nginx}send-timeout": "3600",
        f"{nginx}body-size": "0",
    }
    assert ingress["spec"]["tls"] == [{"secretName": "llm", "hosts": hosts}]
    (port,), (rule,) = service["spec"]["ports"], route["spec"]["rules"]
    (path,) = ingress["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": GATEWAY, "port": {"name": port["name"]}}
    assert [(each["name"], each["port"]) for each in rule["backendRefs"]] == [(GATEWAY, 81)]
    assert rule["timeouts"] == {"request": "0s"}
    untimed = render({"gateway": gateway}, "--set=gateway.httpRoute.timeout=")
    assert "timeouts" not in of_kind(untimed, "HTTPRoute")[GATEWAY]["spec"]["rules"][0]


@pytest.mark.parametrize("flag", ["--set", "--set-json"], ids=["as an integer", "as a float"])
def test_a_whole_number_is_taken_as_its_digits(render, flag):
    names = ["image.tag", "commonLabels.a", "operator.controlPlane.clusterName"]
    names += [f"operator.{each}.b" for each in ("podLabels", "podAnnotations", "nodeSelector")]
    names += [f"operator.{each}[0].value" for each in ("extraEnv", "tolerations")]
    names += ["gateway.service.annotations.b", "monitoring.dashboard.labels.b"]
    manifests = render(EVERYTHING, "--set=image.digest=", *(f"{flag}={n}=20260101" for n in names))
    template = of_kind(manifests, "Deployment")[OPERATOR]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert container["image"] == "mirror.example.com/gpupoold:20260101"
    assert "--cluster-name=20260101" in container["args"]
    assert {
        template["metadata"]["labels"]["a"],
        template["metadata"]["labels"]["b"],
        template["metadata"]["annotations"]["b"],
        template["spec"]["nodeSelector"]["b"],
        template["spec"]["tolerations"][0]["value"],
        container["env"][0]["value"],
        of_kind(manifests, "Service")[GATEWAY]["metadata"]["annotations"]["b"],
        of_kind(manifests, "ConfigMap")["gpupoold-monitoring"]["metadata"]["labels"]["b"],
    } == {"20260101"}


def test_it_renders_without_the_defaults_that_reuse_values_leaves_out(render):
    newer = ["global", "proxy", "caBundle", "commonLabels", "gateway.ingress", "gateway.httpRoute"]
    newer += [f"networkPolicy.{each}" for each in ("defaultDeny", "clients", "egress")]
    for component in ("operator", "gateway"):
        newer += [f"{component}.podDisruptionBudget", f"{component}.serviceAccount"]
    manifests = render({}, *(f"--set={name}=null" for name in newer))
    assert of_kind(manifests, "Deployment") == of_kind(render({}), "Deployment")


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
        ({"batch": {"replicas": 2}}, "replicas"),
        ({"batch": {"persistence": {"size": "20GB"}}}, "size"),
        ({"batch": {"enabled": True}, "gateway": {"enabled": False}}, "needs gateway.enabled"),
        ({"networkPolicy": {"scrapers": [{}]}}, "scrapers"),
        ({"networkPolicy": {"defaultDeny": True, "enabled": False}}, "networkPolicy.enabled"),
        ({"networkPolicy": {"egress": {"borrowers": [{"too": []}]}}}, "too"),
        ({"networkPolicy": {"defaultDeny": True}, "proxy": {"secret": "a"}}, "egress.operator"),
        ({"global": {"imageRegistry": "https://mirror.example.com"}}, "imageRegistry"),
        ({"global": {"imageRegistry": "harbor/mirror"}}, "harbor/mirror on Docker Hub"),
        ({"proxy": {"noProxy": "a.example.com;b"}}, "noProxy"),
        ({"proxy": {"secret": "a", "httpProxy": "http://proxy.example.com"}}, "proxy.httpProxy"),
        ({"commonLabels": {MANAGED_BY: MANAGER}}, "managed-by"),
        ({"gateway": {"podDisruptionBudget": {"maxUnavailable": 0}}}, "maxUnavailable"),
        ({"gateway": {"podDisruptionBudget": {"maxUnavailable": "0%"}}}, "maxUnavailable"),
        ({"gateway": {"ingress": {"enabled": True}}}, "gateway.ingress.hosts"),
        ({"gateway": {"httpRoute": {"enabled": True}}}, "gateway.httpRoute.parentRefs"),
        ({"gateway": {"ingress": {"annotations": {"buffering": False}}}}, "buffering"),
        ({"image": {"tag": 1.10}}, "image.tag was read as 1.1"),
        ({"image": {"tag": 1234e56}}, "image.tag was read as"),  # the start of a commit's hash
        ({"commonLabels": {"version": 1.10}}, "commonLabels.version was read as 1.1"),
        ({"gateway": {"extraEnv": [{"name": "A", "value": False}]}}, "gateway.extraEnv[0].value"),
        ({"settings": {"gatewya": {}}}, "gatewya"),
    ],
)
def test_a_wrong_value_is_refused_by_name(helm, values, named):
    result = helm("template", values=values)
    assert result.returncode != 0
    assert named in result.stderr
