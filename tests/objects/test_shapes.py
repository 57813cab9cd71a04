import msgspec
import pytest

from gpupoold.api.records import HostPort, Node, Shape
from gpupoold.objects.shapes import PodSpec, read_shape
from gpupoold.policy.selectors import picks
from tests.support.ledgers import admits

GPU = "nvidia.com/gpu"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def shape(labels=(), **spec):
    return read_shape(msgspec.convert(spec, PodSpec), "team", dict(labels))


def asks(cpu, **more):
    return {"resources": {"requests": {"cpu": cpu}}, **more}


def sidecar(cpu):
    return asks(cpu, restartPolicy="Always")


REQUESTS = {
    "containers add up": ({"containers": [asks("1"), asks("500m"), {}]}, {"cpu": 1500}),
    "a limit stands in for a missing request": (
        {"containers": [{"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 4, GPU: "2"}}}]},
        {"cpu": 1000, GPU: 2},
    ),
    "a request of zero overrides its limit": (
        {"containers": [{"resources": {"requests": {"cpu": "0"}, "limits": {"cpu": 4}}}]},
        {},
    ),
    "the largest init container, if it is larger": (
        {"initContainers": [asks(3), asks(2)], "containers": [asks(1)]},
        {"cpu": 3000},
    ),
    "an init container's GPU": (
        {"initContainers": [{"resources": {"limits": {GPU: 8}}}], "containers": [asks(1)]},
        {"cpu": 1000, GPU: 8},
    ),
    "a sidecar stays": ({"initContainers": [sidecar(1)], "containers": [asks(2)]}, {"cpu": 3000}),
    "an init container runs beside earlier sidecars only": (
        {"initContainers": [sidecar(1), asks(5), sidecar(2)], "containers": [asks(1)]},
        {"cpu": 6000},
    ),
    "overhead comes on top": (
        {"initContainers": [asks(2)], "containers": [asks(1)], "overhead": {"cpu": "250m"}},
        {"cpu": 2250},
    ),
    "the pod's own request wins": (
        {"containers": [asks(1)], "resources": {"requests": {"cpu": 4}, "limits": {"cpu": 8}}},
        {"cpu": 4000},
    ),
    "the pod's own limit stands in only where nothing is requested": (
        {"containers": [asks(1)], "resources": {"limits": {"cpu": 8, "memory": "1Ki"}}},
        {"cpu": 1000, "memory": 1024},
    ),
    "quantities round up": (
        {"containers": [{"resources": {"requests": {"cpu": "100u", "memory": "1500m"}}}]},
        {"cpu": 1, "memory": 2},
    ),
}


@pytest.mark.parametrize(("spec", "expected"), REQUESTS.values(), ids=REQUESTS)
def test_requests_are_counted_as_the_scheduler_does(spec, expected):
    assert shape(**spec).requests == {"pods": 1, **expected}


def test_host_ports_are_those_held_for_the_pods_whole_life():
    def ports(*ports, **more):
        return {"ports": list(ports), **more}

    spec = {
        "containers": [ports({"containerPort": 80}, {"hostPort": 81, "hostIP": "0.0.0.0"})],
        "initContainers": [
            ports({"hostPort": 82}),
            ports(
                {"hostPort": 83, "protocol": "UDP", "hostIP": "10.0.0.1"}, restartPolicy="Always"
            ),
        ],
    }
    held = (HostPort(81), HostPort(83, "UDP", "10.0.0.1"))
    assert shape(**spec).host_ports == held
    assert shape(**spec, hostNetwork=True).host_ports == (HostPort(80), *held)


def test_an_empty_node_term_matches_no_node_and_a_field_matches_its_name():
    def lets_on(name, *terms):
        affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}
        return admits(Node(name, {}), shape(affinity=affinity))

    named = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
    assert not lets_on("a", {})
    assert lets_on("a", {}, named)
    assert not lets_on("b", {}, named)


def by_name(**operators):
    key = "kubernetes.io/metadata.name"
    wanted = [{"key": key, "operator": op, "values": names} for op, names in operators.items()]
    return {"labelSelector": {}, "namespaceSelector": {"matchExpressions": wanted}}


@pytest.mark.parametrize(
    ("term", "picked"),
    [
        ({}, set()),
        ({"labelSelector": {}}, {"team"}),
        ({"labelSelector": {}, "namespaces": ["other"]}, {"other"}),
        ({"labelSelector": {}, "namespaceSelector": {}}, {"team", "other"}),
        (
            {
                "labelSelector": {},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "other"}},
            },
            {"other"},
        ),
        (by_name(NotIn=["other"]), {"team"}),
        (by_name(In=["team", "other"], NotIn=["team"]), {"other"}),
        (by_name(NotIn=["team", "other"]) | {"namespaces": ["other"]}, {"other"}),
    ],
)
def test_a_pod_term_looks_in_the_right_namespaces(term, picked):
    [read] = shape(affinity={"podAntiAffinity": {REQUIRED: [term]}}).anti_affinity
    known = {name: {"kubernetes.io/metadata.name": name} for name in ("team", "other")}
    for namespaces in (known, {}):
        assert {name for name in known if picks(read, Shape({}, name), namespaces)} == picked


@pytest.mark.parametrize(
    ("namespaces", "picked"),
    [({"other": {"tier": "gold"}}, True), ({"other": {"tier": "free"}}, False), ({}, True)],
)
def test_a_namespace_is_selected_by_its_labels_if_they_are_known(namespaces, picked):
    term = {"labelSelector": {}, "namespaceSelector": {"matchLabels": {"tier": "gold"}}}
    [read] = shape(affinity={"podAntiAffinity": {REQUIRED: [term]}}).anti_affinity
    assert picks(read, Shape({}, "other"), namespaces) is picked


def test_bound_replicas_share_one_record_and_others_do_not():
    def bound(app, cpu, node):
        return shape({"app": app}, containers=[asks(cpu)], nodeName=node, nodeSelector={"n": node})

    first = bound("web", 1, "a")
    assert bound("web", 1, "b") is first
    assert bound("db", 1, "a").labels == {"app": "db"}
    assert bound("web", 2, "a").requests["cpu"] == 2000
