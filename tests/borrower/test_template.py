import copy

import attrs
import pytest

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.template import apply_template
from gpupoold.objects.pods import read_admitted
from tests.borrower.test_manifest import NOW, manifest, start_of, variables
from tests.support.templates import (
    FROM_SECRET,
    OF_POOL,
    OF_WORKLOAD,
    RDMA,
    REQUIRED,
    affinity,
    init,
    limits,
    mounts,
    sidecar,
    template,
)
from tests.support.workloads import pool_record, resolved

GI = 1 << 30
CACHE = {"enabled": True}


def spec_of(workload=None, pool=None, profile=None, *, cache=None, **fields):
    shared = {"podTemplate": profile} if profile else None
    ours = pool_record(podTemplate=pool, cache=cache)
    return manifest(resolved(shared, podTemplate=workload, **fields), ours)["spec"]


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


def test_the_pools_the_profiles_and_the_workloads_template_apply_in_that_order():
    def layer(name, *overridden):
        engine = env(**dict.fromkeys(overridden, name))
        engine["envFrom"] = [{"secretRef": {"name": name, "optional": True}}]
        return template(
            engine,
            imagePullSecrets=[{"name": name}, {"name": "all"}],
            initContainers=[init("fetch", **env(**dict.fromkeys(overridden, name)))],
        )

    spec = spec_of(layer("w", "C"), layer("p", "HOME", "A", "B", "C"), layer("s", "B", "C"))
    (engine,), (fetch,) = spec["containers"], spec["initContainers"]
    for container in (engine, fetch):
        assert [variables(container)[name] for name in ("HOME", "A", "B", "C")] == list("ppsw")
    assert [each["secretRef"]["name"] for each in engine["envFrom"]] == ["p", "s", "w"]
    assert [each["name"] for each in spec["imagePullSecrets"]] == ["p", "all", "s", "w"]
    assert "POD_IP" in variables(engine)


def test_a_later_template_replaces_a_choice_and_keeps_the_rest():
    first = template(
        {**env(A="a"), "volumeMounts": [{"name": "a", "mountPath": "/a", "subPath": "x"}]},
        volumes=[{"name": "a", "emptyDir": {}}, {"name": "b", "configMap": {"name": "b"}}],
    )
    second = template(
        {"env": [{"name": "A", "valueFrom": FROM_SECRET}], **mounts(b="/a/", a="/dev/shm")},
        volumes=[{"name": "a", "secret": {"secretName": "a"}}],
    )
    for spec in (spec_of(second, first, gpus=2), spec_of(second, profile=first, gpus=2)):
        assert spec["volumes"][1:] == [*second["spec"]["volumes"], first["spec"]["volumes"][1]]
        (engine,) = spec["containers"]
        assert engine["volumeMounts"] == mounts(a="/dev/shm", b="/a/")["volumeMounts"]
        assert engine["env"][-1] == {"name": "A", "valueFrom": FROM_SECRET}


def test_every_term_of_an_affinity_keeps_the_pin_and_what_the_pool_asks_for():
    spec = spec_of(
        template(affinity=affinity("rack", "1", "2")), template(affinity=affinity("zone", "a"))
    )
    terms = spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    asked = [
        [(e["key"], *e["values"]) for kind in sorted(term) for e in term[kind]] for term in terms
    ]
    assert asked == [[("zone", "a"), ("rack", n), ("metadata.name", "node-1")] for n in "12"]


@pytest.mark.parametrize(
    ("written", "cpu", "memory"),
    [
        (template(limits(cpu=8)), 2000, 12 * GI),
        (template(limits(cpu=0.5, memory="20Gi")), 500, 20 * GI),
        (template({"resources": {"requests": {"cpu": 3, "memory": "1Gi"}}}), 3000, GI),
        (template(initContainers=[init("a")]), 2000, 12 * GI),
        (template(initContainers=[sidecar("a")]), 2000, 12.25 * GI),
        (template(initContainers=[sidecar("a", **limits(cpu=1, memory="1Gi"))]), 3000, 13 * GI),
        (
            template(initContainers=[sidecar("a", **limits(cpu=1)), init("b", **limits(cpu=5))]),
            6000,
            12.25 * GI,
        ),
        (
            template(initContainers=[init("b", **limits(cpu=5)), sidecar("a", **limits(cpu=1))]),
            5000,
            12.25 * GI,
        ),
    ],
)
@pytest.mark.parametrize("cache", [{}, CACHE])
def test_what_a_template_adds_is_planned_as_the_scheduler_counts_it(written, cpu, memory, cache):
    start = start_of(resolved(podTemplate=written), pool_record(cache=cache))
    seen = read_admitted(borrower_manifest(start, NOW), "lilac-system").shape
    expected = {"pods": 1, NVIDIA_GPU: 1, "cpu": cpu, "memory": memory}
    assert start.size.shape.requests == seen.requests == expected


def test_the_pod_of_a_full_template_reads_back_as_planned_and_rendering_changes_no_template():
    start = start_of(resolved(podTemplate=OF_WORKLOAD), pool_record(podTemplate=OF_POOL))
    pod = borrower_manifest(start, NOW)
    seen = read_admitted(pod, "lilac-system").shape
    unpinned = tuple(term[:-1] for term in seen.node_affinity)
    assert attrs.evolve(seen, node_affinity=unpinned) == start.size.shape
    assert (seen.requests[RDMA], seen.labels["team"]) == (1, "search")
    before = copy.deepcopy(pod)
    for each in pod["spec"]["initContainers"]:
        each["volumeMounts" if "volumeMounts" in each else "env"].clear()
    assert borrower_manifest(start, NOW) == before


def test_an_added_container_is_confined_sees_no_gpu_and_can_fill_neither_memory_nor_disk():
    spec = spec_of(template(initContainers=[init("a"), sidecar("b")]))
    for each, memory in zip(spec["initContainers"], ("12288Mi", "256Mi"), strict=True):
        assert variables(each) == {"NVIDIA_VISIBLE_DEVICES": "void"}
        assert each["securityContext"] == spec["containers"][0]["securityContext"]
        assert each["resources"]["requests"]["ephemeral-storage"] == "0"
        assert each["resources"]["limits"] == {"memory": memory, "ephemeral-storage": "1Gi"}


def test_a_pools_privileges_displace_the_defaults_that_would_contradict_them():
    root = sidecar("a", securityContext={"privileged": True, "runAsUser": 0})
    context = spec_of(pool=template(initContainers=[root]))["initContainers"][0]["securityContext"]
    assert (context["allowPrivilegeEscalation"], context["runAsNonRoot"]) == (True, False)


def test_an_empty_dir_on_disk_raises_the_limit_and_not_the_request():
    volumes = [
        {"name": "disk", "emptyDir": {"sizeLimit": "100Gi"}},
        {"name": "ram", "emptyDir": {"sizeLimit": "8Gi", "medium": "Memory"}},
    ]
    resources = spec_of(template(volumes=volumes), cache=CACHE)["containers"][0]["resources"]
    assert [resources[kind]["ephemeral-storage"] for kind in resources] == ["0", f"{120 << 10}Mi"]


def test_the_engine_downloads_into_the_cache_whatever_a_template_says():
    def home(**cache):
        spec = spec_of(template(env(HF_HOME="/models")), cache=cache)
        return variables(spec["containers"][0])["HF_HOME"]

    assert home() == "/models"
    assert home(enabled=True).startswith("/cache/")


def test_a_probes_timings_change_and_the_time_to_start_does_not():
    timings = {"periodSeconds": 10, "timeoutSeconds": 120}
    spec = spec_of(
        template({"startupProbe": timings, "readinessProbe": timings}), startupTimeout="10m"
    )
    (engine,) = spec["containers"]
    assert engine["startupProbe"]["failureThreshold"] == 61
    assert "119" in engine["startupProbe"]["exec"]["command"]
    assert engine["readinessProbe"] == {"httpGet": {"path": "/health", "port": "http"}, **timings}


def test_a_pod_that_holds_no_gpu_takes_no_device_memory_or_probe_from_a_template():
    pod = manifest()
    (engine,) = pod["spec"]["containers"]
    del engine["startupProbe"]
    engine["resources"] = {"requests": {"cpu": "100m"}, "limits": {"memory": "1Gi"}}
    written = template(
        {"startupProbe": {"periodSeconds": 9}, **limits(cpu=4, memory="99Gi", **{RDMA: 1})}
    )
    (engine,) = apply_template(pod, resolved(podTemplate=written), pool_record())["spec"][
        "containers"
    ]
    assert "startupProbe" not in engine
    assert engine["resources"] == {
        "requests": {"cpu": "100m"},
        "limits": {"memory": "1Gi", "cpu": "4"},
    }


@pytest.mark.parametrize(
    ("written", "owner"),
    [
        (template(securityContext={"fsGroup": 5}), "2000:0"),
        (template(securityContext={"runAsUser": 1001}), "1001:0"),
        (template({"securityContext": {"runAsUser": 0}}, securityContext={"runAsUser": 1}), "0:0"),
    ],
)
def test_the_cache_is_given_to_the_user_that_the_engine_runs_as(written, owner):
    (own,) = spec_of(pool=written, cache=CACHE)["initContainers"]
    assert own["command"] == ["chown", owner, "/cache"]


def test_our_init_container_pulls_the_engines_image_as_the_engine_does():
    spec = spec_of(template({"imagePullPolicy": "Never"}), cache=CACHE, image="vllm:latest")
    assert spec["initContainers"][0]["imagePullPolicy"] == "Never"
