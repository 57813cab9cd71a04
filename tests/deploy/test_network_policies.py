"""Which flows the rendered policies allow, by the rules of the NetworkPolicy API.

No network plugin here enforces policies, so these tests evaluate them.
"""

import ipaddress

import attrs
import pytest

from tests.borrower.test_manifest import manifest
from tests.support import NAMESPACE
from tests.support.chart import of_kind, selects

DENY_ALL = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}


@attrs.frozen
class Peer:
    namespace: str | None = None  # None: not a pod
    labels: dict = attrs.Factory(dict)
    ports: dict = attrs.Factory(dict)
    address: str = "10.244.0.1"


OTHERS = {
    "dns": Peer("kube-system", {"k8s-app": "kube-dns"}),
    "api": Peer(address="192.0.2.1"),
    "proxy": Peer(address="192.0.2.2"),
    "outside": Peer(address="198.51.100.1"),
    "prometheus": Peer("monitoring", {"app.kubernetes.io/name": "prometheus"}),
    "collector": Peer("monitoring"),
    "ingress": Peer("ingress-nginx"),
    "tenant": Peer("research"),
}


def peer_of(pod):
    ports = {p["name"]: p["containerPort"] for p in pod["spec"]["containers"][0]["ports"]}
    return Peer(NAMESPACE, pod["metadata"]["labels"], ports)


def is_named(entry, peer):
    if block := entry.get("ipBlock"):
        return ipaddress.ip_address(peer.address) in ipaddress.ip_network(block["cidr"])
    home = {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}}
    namespace = {"kubernetes.io/metadata.name": peer.namespace}
    return (
        peer.namespace is not None
        and selects(entry.get("namespaceSelector", home), namespace)
        and selects(entry.get("podSelector", {}), peer.labels)
    )


def passes(policies, direction, pod, other, wanted, named_ports):
    applying = [
        each
        for each in policies
        if pod.namespace == NAMESPACE
        and direction in each["policyTypes"]
        and selects(each["podSelector"], pod.labels)
    ]
    for rule in (rule for each in applying for rule in each.get(direction.lower(), ())):
        peers = rule.get("from") or rule.get("to")
        ports = {
            f"{named_ports.get(each['port'], each['port'])}/{each.get('protocol', 'TCP')}"
            for each in rule.get("ports", ())
        }
        if (not peers or any(is_named(p, other) for p in peers)) and (not ports or wanted in ports):
            return True
    return not applying


@pytest.fixture
def allowed(render):
    def run(values, flows, others=(DENY_ALL,)):
        """Those of the flows, each "SOURCE DESTINATION PORT", that get through."""
        manifests = render({"hub": {"enabled": True}, "batch": {"enabled": True}, **values})
        policies = [*others, *(p["spec"] for p in of_kind(manifests, "NetworkPolicy").values())]
        peers = OTHERS | {"borrower": peer_of(manifest())}
        for name, each in of_kind(manifests, "Deployment").items():
            peers[name.removeprefix("gpupoold-")] = peer_of(each["spec"]["template"])

        def gets_through(flow):
            source, target, port = flow.split()
            source, target = peers[source], peers[target]
            port = (port if "/" in port else f"{port}/TCP"), target.ports
            leaves = passes(policies, "Egress", source, target, *port)
            return leaves and passes(policies, "Ingress", target, source, *port)

        return set(filter(gets_through, flows))

    return run


ALWAYS = {
    *(
        f"{who} dns 53/{how}"
        for who in ("operator", "gateway", "batch", "borrower")
        for how in ("UDP", "TCP")
    ),
    *(f"{who} api 6443" for who in ("operator", "gateway")),
    *(f"{who} borrower 8000" for who in ("operator", "gateway", "prometheus")),
    *(f"prometheus {whom} 8080" for whom in ("operator", "gateway", "hub", "batch")),
    "operator hub 8443",
    "operator gateway 8080",
    "ingress gateway 8000",
    "gateway batch 8000",
    "batch gateway 8000",
}
BY_DEFAULT = {
    *(f"{who} outside 443" for who in ("operator", "gateway", "batch", "borrower")),
    "tenant gateway 8000",
    "outside hub 8443",
}
NEVER = {
    *(f"{who} borrower 8000" for who in ("tenant", "ingress", "borrower", "hub", "batch")),
    *(f"{who} batch 8000" for who in ("tenant", "ingress", "borrower", "operator")),
    *(f"tenant {whom} 8080" for whom in ("operator", "gateway", "hub", "batch")),
    "borrower gateway 8000",
    "borrower api 6443",
    "batch api 6443",
    "borrower tenant 22",
    "hub outside 443",
}
EVERY_FLOW = ALWAYS | BY_DEFAULT | NEVER


def test_default_deny_allows_what_is_needed_and_no_more(allowed):
    assert allowed({}, EVERY_FLOW) == {"prometheus borrower 8000"}
    assert allowed({"networkPolicy": {"defaultDeny": True}}, EVERY_FLOW) == ALWAYS | BY_DEFAULT


def test_without_it_only_calls_to_borrowers_are_limited(allowed):
    blocked = EVERY_FLOW - allowed({}, EVERY_FLOW, others=())
    assert blocked == {flow for flow in NEVER if " borrower " in flow}


@pytest.mark.parametrize(
    ("redis", "port"),
    [
        ({"url": "redis://valkey"}, 6379),
        ({"url": "rediss://valkey:6380/2"}, 6380),
        ({"secret": "valkey", "port": 6381}, 6381),
        ({}, None),
    ],
)
def test_only_the_gateway_may_reach_the_port_of_its_redis(allowed, redis, port):
    values = {"networkPolicy": {"defaultDeny": True}, "gateway": {"redis": redis}}
    callers = ("gateway", "batch", "borrower")
    flows = {f"{who} outside {n}" for who in callers for n in (6379, 6380, 6381)}
    assert allowed(values, flows) == ({f"gateway outside {port}"} if port else set())


def test_the_ports_of_the_urls_in_the_values_are_opened_for_whoever_calls_them(allowed):
    fallbacks = [{"url": "http://fallback.example.com/v1"}]
    gateway = {"oidc": {"issuer": "https://id.example.com:9443"}}
    traces = {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://otel.monitoring.svc:4318"}
    hub = {"url": "https://hub.example.com:7443", "clusterName": "a", "tokenSecret": "a"}
    values = {
        "networkPolicy": {"defaultDeny": True},
        "proxy": {"httpsProxy": "http://proxy.example.com:3128"},
        "settings": {"gateway": gateway | {"models": {"chat": {"fallbacks": fallbacks}}}},
        "operator": {"extraEnv": [traces], "controlPlane": hub | {"allowModels": ["*"]}},
    }
    needed = {f"{who} proxy 3128" for who in ("operator", "gateway", "batch", "borrower")}
    needed |= {"gateway outside 80", "gateway outside 9443", "batch outside 9443"}
    needed |= {"operator outside 7443", "operator collector 4318"}
    others = {"borrower outside 80", "batch outside 80", "gateway collector 4318"}
    assert allowed(values, needed | others) == needed


def test_each_default_can_be_narrowed(allowed):
    def namespace(name):
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    def address(name):
        return {"ipBlock": {"cidr": f"{OTHERS[name].address}/32"}}

    policy = {
        "defaultDeny": True,
        "clients": [namespace("ingress-nginx")],
        "hubClients": [address("proxy")],
        "egress": {
            "dns": [{"to": [namespace("kube-system")]}],
            "apiServer": [{"to": [address("api")]}],
            "operator": [],
            "gateway": [],
            "batch": [],
            "borrowers": [{"to": [address("proxy")], "ports": [{"port": 3128}]}],
        },
    }
    needed = ALWAYS | {"borrower proxy 3128", "proxy hub 8443"}
    flows = EVERY_FLOW | needed | {"borrower outside 53/UDP"}
    assert allowed({"networkPolicy": policy, "proxy": {"secret": "proxy"}}, flows) == needed
