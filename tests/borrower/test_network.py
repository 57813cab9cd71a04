import attrs
import pytest

from gpupoold.api.borrower_settings import BorrowerSettings
from gpupoold.api.schema.convert import Invalid, structure
from gpupoold.borrower.manifest import borrower_manifest
from tests.borrower.test_manifest import NOW, start_of, variables
from tests.support.workloads import pool_record, resolved

MIRROR = "mirror.example.com/copies"
PROXY = "http://proxy.example.com:3128"
DIGEST = "@sha256:" + "0" * 64


def spec(settings, workload=None, pool=None):
    start = attrs.evolve(start_of(workload, pool), settings=structure(settings, BorrowerSettings))
    return borrower_manifest(start, NOW)["spec"]


def engine(*arguments):
    return spec(*arguments)["containers"][0]


@pytest.mark.parametrize(
    ("image", "mirrored"),
    [
        ("busybox", True),
        ("engine:1.0", True),
        (f"team/engine{DIGEST}", True),
        (f"engine{DIGEST}", True),
        ("docker.io/team/engine", False),
        ("build:5000/engine", False),
        ("localhost/engine", False),
        (f"{MIRROR}/team/engine", False),
    ],
)
def test_an_image_that_names_no_registry_comes_from_the_mirror(image, mirrored):
    pulled = engine({"imageRegistry": MIRROR}, resolved(image=image))["image"]
    assert pulled == (f"{MIRROR}/{image}" if mirrored else image)


def test_every_container_gets_the_mirror_the_proxy_and_the_authorities():
    settings = {
        "imageRegistry": MIRROR,
        "imagePullSecrets": ["pull"],
        "proxy": {"httpsProxy": PROXY, "noProxy": [".example.com"]},
        "caBundle": {"configMap": "authorities", "key": "bundle.pem"},
    }
    pod = spec(settings, None, pool_record(cache={"enabled": True}))
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    (volume,) = [each for each in pod["volumes"] if "configMap" in each]
    (item,) = volume["configMap"]["items"]
    assert (volume["configMap"]["name"], item["key"]) == ("authorities", "bundle.pem")
    for container in (*pod["initContainers"], *pod["containers"]):
        env = variables(container)
        (mount,) = [each for each in container["volumeMounts"] if each["name"] == volume["name"]]
        assert container["image"].startswith(f"{MIRROR}/vllm/vllm-openai:")
        assert env["HTTPS_PROXY"] == env["https_proxy"] == PROXY and "HTTP_PROXY" not in env
        assert env["NO_PROXY"] == env["no_proxy"]
        assert {"127.0.0.1", ".svc", ".example.com"} <= {*env["NO_PROXY"].split(",")}
        assert ("$(POD_IP)" in env["NO_PROXY"]) == ("POD_IP" in env)
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"):
            assert env[name] == f"{mount['mountPath']}/{item['path']}"


def test_a_proxy_from_a_secret_is_only_referred_to():
    env = variables(engine({"proxy": {"secret": "proxy"}}))
    assert env["https_proxy"] == {"secretKeyRef": {"name": "proxy", "key": "HTTPS_PROXY"}}
    assert env["HTTP_PROXY"]["secretKeyRef"]["optional"]


def test_the_workloads_variable_wins_in_both_cases():
    own = [{"name": "HTTPS_PROXY", "value": ""}, {"name": "AWS_CA_BUNDLE", "value": "/own"}]
    settings = {"proxy": {"httpProxy": PROXY, "httpsProxy": PROXY}, "caBundle": {"configMap": "a"}}
    env = variables(engine(settings, resolved(env=own)))
    assert (env["HTTPS_PROXY"], env["AWS_CA_BUNDLE"], env["http_proxy"]) == ("", "/own", PROXY)
    assert "https_proxy" not in env


def test_what_a_template_adds_gets_them_and_what_it_sets_wins():
    sidecar = {"name": "a", "image": "tools:1", "env": [{"name": "no_proxy", "value": "*"}]}
    template = {
        "imagePullSecrets": [{"name": "own"}, {"name": "pull"}],
        "initContainers": [sidecar],
        "volumes": [{"name": "weights", "image": {"reference": "team/weights:1"}}],
    }
    settings = {"imageRegistry": MIRROR, "imagePullSecrets": ["pull"]}
    workload = resolved(podTemplate={"spec": template})
    pod = spec(settings | {"proxy": {"httpsProxy": PROXY}}, workload)
    (added,), (volume,) = pod["initContainers"], pod["volumes"]
    env = variables(added)
    assert pod["imagePullSecrets"] == template["imagePullSecrets"]
    assert added["image"] == f"{MIRROR}/tools:1"
    assert volume["image"]["reference"] == f"{MIRROR}/team/weights:1"
    assert (env["HTTPS_PROXY"], env["no_proxy"], env.get("NO_PROXY")) == (PROXY, "*", None)
    assert MIRROR not in str(spec({}, workload))  # the template itself is as it was


def test_no_proxy_alone_adds_nothing():
    assert spec({"proxy": {"noProxy": [".example.com"]}}) == spec({})


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"proxy": {"httpsProxy": "http://me:hunter2@example.com"}}, "proxy.httpsProxy: must be"),
        ({"proxy": {"httpProxy": PROXY, "secret": "a"}}, "proxy.httpProxy: cannot be set"),
        ({"proxy": {"noProxy": ["$(HF_TOKEN)"]}}, "proxy.noProxy[0]: must be one host"),
        ({"imageRegistry": "https://me:hunter2@example.com"}, "imageRegistry: must be a host"),
        ({"imageRegistry": "harbor/mirror"}, "imageRegistry: must be a host with a dot"),
        ({"caBundle": {"key": "ca.crt"}}, "caBundle.configMap: is required"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is_repeated(settings, error):
    with pytest.raises(Invalid) as caught:
        structure(settings, BorrowerSettings)
    assert error in str(caught.value) and "hunter2" not in str(caught.value)
