"""The batch service's pod and volume, and how it and the gateway find each other."""

from pathlib import PurePath

import pytest
from yarl import URL

from tests.support.chart import GATEWAY, of_kind, pod_of

BATCH = "gpupoold-batch"


@pytest.fixture
def with_batch(render):
    def run(*flags, **values):
        return render(values, "--set=batch.enabled=true", *flags, into="home")

    return run


def pod(manifests, name=BATCH):
    return pod_of(of_kind(manifests, "Deployment")[name])


def flags_of(manifests, name=BATCH):
    return dict(each.partition("=")[::2] for each in pod(manifests, name)["containers"][0]["args"])


def volume(manifests, name):
    return next((each for each in pod(manifests)["volumes"] if each["name"] == name), None)


def test_it_is_off_by_default_and_when_reuse_values_leaves_it_out(render):
    values = {"networkPolicy": {"defaultDeny": True, "clients": [{"podSelector": {}}]}}
    manifests = render(values)
    assert BATCH not in str(manifests)
    assert render(values, "--set=batch=null") == manifests


def test_it_has_the_same_defaults_when_reuse_values_leaves_them_out(with_batch):
    assert with_batch("--set=batch.persistence=null,batch.resources=null") == with_batch()


@pytest.mark.parametrize(
    ("caller", "flag", "called"),
    [(GATEWAY, "--batch-url", BATCH), (BATCH, "--gateway-url", GATEWAY)],
)
def test_each_calls_the_others_service_and_not_through_the_proxy(with_batch, caller, flag, called):
    manifests = with_batch(gateway={"service": {"port": 81}}, proxy={"secret": "proxy"})
    (port,) = of_kind(manifests, "Service")[called]["spec"]["ports"]
    url = flags_of(manifests, caller)[flag]
    assert url == f"http://{called}.home.svc:{port['port']}/v1"
    ports = {
        p["name"]: p["containerPort"] for p in pod(manifests, called)["containers"][0]["ports"]
    }
    assert flags_of(manifests, called)["--listen"] == f":{ports[port['targetPort']]}"
    env = {each["name"]: each for each in pod(manifests, caller)["containers"][0]["env"]}
    assert URL(url).host.endswith(tuple(env["NO_PROXY"]["value"].split(",")))


def test_it_lets_in_whom_the_gateway_does(with_batch):
    keyed = with_batch(gateway={"keysSecret": "mine"})
    assert volume(keyed, "keys")["secret"] == {"secretName": "mine", "optional": True}
    assert flags_of(keyed)["--api-keys-file"] == flags_of(keyed, GATEWAY)["--api-keys-file"]
    assert "--allow-anonymous" not in flags_of(keyed)
    anonymous = with_batch(gateway={"allowAnonymous": True})
    assert "--allow-anonymous" in flags_of(anonymous)
    assert "--api-keys-file" not in flags_of(anonymous) and not volume(anonymous, "keys")


def test_of_the_gateways_settings_only_sign_on_restarts_it(with_batch):
    def deployment(**gateway):
        return of_kind(with_batch(settings={"gateway": gateway}), "Deployment")[BATCH]

    assert deployment() == deployment(teams={"research": {}}, maxMoves=1)
    assert deployment() != deployment(oidc={"issuer": "https://id.example.com"})


def test_one_process_with_no_token_keeps_its_data_on_a_claim_that_outlives_it(with_batch):
    manifests = with_batch(batch={"persistence": {"storageClassName": "fast"}})
    spec = of_kind(manifests, "Deployment")[BATCH]["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    assert pod(manifests)["automountServiceAccountToken"] is False
    mounts = {each["mountPath"]: each for each in pod(manifests)["containers"][0]["volumeMounts"]}
    mount = mounts[str(PurePath(flags_of(manifests)["--data-dir"]).parent)]
    name = volume(manifests, mount["name"])["persistentVolumeClaim"]["claimName"]
    claim = of_kind(manifests, "PersistentVolumeClaim")[name]
    assert claim["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert claim["spec"]["storageClassName"] == "fast"


def test_an_existing_claim_takes_the_place_of_the_charts(with_batch):
    manifests = with_batch(batch={"persistence": {"existingClaim": "mine"}})
    assert volume(manifests, "data")["persistentVolumeClaim"] == {"claimName": "mine"}
    assert not of_kind(manifests, "PersistentVolumeClaim")


@pytest.mark.parametrize(
    ("size", "in_bytes"),
    [("20Gi", 20 << 30), ("500Mi", 500 << 20), ("2.5Ti", 5 << 39), ("100G", 100 * 10**9)],
)
def test_it_stores_nine_tenths_of_the_volume(with_batch, size, in_bytes):
    manifests = with_batch(batch={"persistence": {"size": size}})
    claim = of_kind(manifests, "PersistentVolumeClaim")[BATCH]["spec"]
    assert claim == {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    assert int(flags_of(manifests)["--max-size"]) == in_bytes * 9 // 10


@pytest.mark.parametrize(
    ("given", "group"),
    [
        ({}, 65532),
        ({"runAsUser": 1000680000}, 1000680000),
        ({"fsGroup": 0}, 0),
        ({"runAsUser": None, "runAsGroup": None}, None),
    ],
)
def test_the_volume_is_given_to_the_pod_unless_the_platform_does_that(with_batch, given, group):
    manifests = with_batch(podSecurityContext=given)
    assert pod(manifests)["securityContext"].get("fsGroup") == group
    assert pod(manifests, GATEWAY)["securityContext"].get("fsGroup") == given.get("fsGroup")
