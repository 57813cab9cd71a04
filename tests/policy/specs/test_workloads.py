import pytest

from gpupoold.api.names import QoS
from gpupoold.api.resources.workload import InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import Invalid
from gpupoold.policy.specs.workloads import resolve
from tests.support.workloads import resolved

ONE_OR_TWO = [{"gpus": 1, "minVRAM": "43400Mi"}, {"gpus": 2, "minVRAM": "22000Mi"}]
EVERYTHING = {
    "qos": "high",
    "image": "example.org/engine:1",
    "args": ["--max-model-len=8192"],
    "env": [{"name": "A", "value": "b"}],
    "cpu": 4,
    "memory": "32Gi",
    "allocations": ONE_OR_TWO,
    "resources": {"tflops": {"request": 100}, "vram": {"limit": "20Gi"}},
    "gpuModel": "H100",
    "vendor": "nvidia",
}


def test_a_model_alone_is_one_replica_of_medium_qos_in_any_pool():
    workload = resolved()
    assert (workload.replicas, workload.qos, workload.pool) == (1, QoS.MEDIUM, None)
    assert (workload.startup_timeout, workload.enabled_replicas) == (1200, None)


def test_defaults_apply_after_the_profile_and_the_workloads_own_fields_win():
    shared = {"model": "org/shared", "replicas": 5, "qos": "high", "args": ["-a"], "cpu": 8}
    workload = resolved(shared, model=None, replicas=0, args=[])
    assert (workload.model, workload.qos, workload.spec.cpu) == ("org/shared", QoS.HIGH, 8000)
    assert (workload.replicas, workload.spec.args, workload.profile) == (0, (), "shared")


def test_nested_settings_are_merged_field_by_field():
    shared = {"resources": {"tflops": {"request": 100}, "vram": {"request": "10Gi"}}}
    resources = resolved(shared, resources={"vram": {"limit": "20Gi"}}).spec.resources
    assert resources.tflops.request == 100
    assert (resources.vram.request, resources.vram.limit) == (10 << 30, 20 << 30)


def test_a_workloads_allocations_replace_its_profiles_count():
    assert resolved({"gpus": 4}, allocations=ONE_OR_TWO).spec.gpus is None


def test_a_missing_or_invalid_profile_is_named():
    spec = WorkloadSpec(model="org/chat", profile="big")
    with pytest.raises(Invalid, match=r"^spec\.profile: there is no InferenceProfile 'big'$"):
        resolve("chat", spec, {})
    broken = {"big": InferenceProfile("big", problem="spec.cpu: is wrong")}
    with pytest.raises(Invalid, match=r"'big' is invalid: spec\.cpu: is wrong"):
        resolve("chat", spec, broken)


VRAM_LIMIT = {"vram": {"limit": "20Gi"}}


@pytest.mark.parametrize(
    ("shared", "fields", "field"),
    [
        ({"allocations": ONE_OR_TWO}, {"gpus": 1}, "spec.gpus"),
        ({"gpus": 2, "resources": VRAM_LIMIT}, {"gpus": 1}, "spec.resources.vram"),
        ({}, {"model": None}, "spec.model"),
        (
            {"resources": {"tflops": {"request": 10}}},
            {"resources": {"computePercent": {"request": 30}}},
            "spec.resources.computePercent",
        ),
        (
            {"resources": {"vram": {"request": "30Gi"}}},
            {"resources": VRAM_LIMIT},
            "spec.resources.vram",
        ),
        ({"autoscaling": {"minReplicas": 3}}, {"replicas": 2}, "spec.replicas"),
        (None, {"autoscaling": {"minReplicas": 3}}, "spec.autoscaling.minReplicas"),
        (None, {"resources": {"vram": {}}}, "spec.resources.vram"),
        (
            None,
            {"vendor": "AMD", "allocations": [{"gpus": 1, "minComputeCapability": "8.9"}]},
            "spec.allocations[0].minComputeCapability",
        ),
        (None, {"args": ["--port", "9000"]}, "spec.args: --port"),
        (None, {"args": ["--served_model_name=x"]}, "spec.args: --served-model-name"),
        (None, {"args": ["--api-key=x"]}, "spec.args: --api-key"),
        (None, {"gpus": 2, "args": ["-tp", "4"]}, "spec.args: --tensor-parallel-size"),
        (
            None,
            {"allocations": ONE_OR_TWO, "args": ["--tensor-parallel-size=2"]},
            "spec.args: --tensor-parallel-size",
        ),
        (
            None,
            {"resources": VRAM_LIMIT, "args": ["--gpu-memory-utilization=0.5"]},
            "spec.args: --gpu-memory-utilization",
        ),
        (None, {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}, "spec.env"),
    ],
)
def test_a_contradiction_is_refused_with_its_field_named(shared, fields, field):
    with pytest.raises(Invalid) as raised:
        resolved(shared, **fields)
    assert str(raised.value).startswith(field)


@pytest.mark.parametrize(
    "fields",
    [
        {"gpus": 2, "args": ["-tp", "2"]},
        {"gpus": 8, "args": ["-dp", "4", "-tp", "2"]},
        {"args": ["--gpu-memory-utilization=0.5"]},
        {"replicas": 0, "autoscaling": {"minReplicas": 3}},
    ],
)
def test_settings_that_agree_are_accepted(fields):
    assert resolved(**fields).model == "org/chat"


def test_an_upgrade_replaces_no_borrower():
    # If this fails, every borrower of every cluster would be replaced: do not update the values.
    assert (resolved().revision, resolved(**EVERYTHING).revision) == ("862f283cb7", "50993f019c")


@pytest.mark.parametrize("field", [*EVERYTHING, "model", "gpus"])
def test_the_revision_follows_what_a_running_borrower_cannot_change(field):
    value = {**EVERYTHING, "model": "org/other", "gpus": 2}[field]
    assert resolved(**{field: value}).revision != resolved().revision


def test_the_revision_ignores_counts_spelt_out_defaults_and_where_a_setting_is_written():
    harmless = {"replicas": 9, "gpus": 1, "qos": "medium", "args": [], "startupTimeout": "1h"}
    harmless |= {"rollout": {"enabledReplicas": 1}, "autoscaling": {"minReplicas": 2}}
    assert resolved(**harmless).revision == resolved().revision
    merged = resolved(EVERYTHING, pool="night")
    assert merged.revision == resolved(**EVERYTHING).revision
    assert resolve("chat", merged.spec, {}).revision == merged.revision
