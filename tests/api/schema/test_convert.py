import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.resources.pool import Cache, PoolSpec
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure, unstructure
from gpupoold.kube.wire import Meta
from gpupoold.objects.resources import CustomObject, read_pool, read_workload

POOL = {
    "nodeSelector": {"nvidia.com/gpu.product": "H100"},
    "nodeExpressions": [{"key": "team", "operator": "NotIn", "values": ["vision"]}],
    "precedence": -1,
    "resourceName": "nvidia.com/gpu",
    "tolerations": [{"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"}],
    "capacity": {"maxGPUs": 24, "maxUtilizationPct": 75, "reserveGPUs": 2},
    "schedule": {
        "mode": "scheduled",
        "timezone": "Europe/Oslo",
        "windows": [{"days": ["fri"], "start": "19:30", "end": "24:00"}, {"days": ["sat"]}],
        "blackouts": [{"start": "2027-03-01T00:00", "end": "2027-03-04T12:00"}],
    },
    "prefetch": {"enabled": True, "leadTime": "45m", "parallelism": 2},
    "preemption": {
        "gracePeriod": "1m30s",
        "priority": "tenant",
        "cooldown": "0s",
        "forceDelete": False,
        "allowKueueEvictions": True,
        "minCandidateNodesPercentage": 100,
    },
    "cache": {"enabled": True, "capacity": "500Gi", "claimName": "models"},
    "hfTokenSecretRef": {"name": "hf", "key": "token"},
    "workloads": {"inference": True},
}
WORKLOAD = {
    "model": "org/model",
    "replicas": 4,
    "qos": "high",
    "allocations": [{"gpus": 2, "minVRAM": "22000Mi", "maxVRAM": "1Ti"}],
    "resources": {"tflops": {"request": "62.5", "limit": "100"}, "vram": {"limit": "4Gi"}},
    "args": ["--seed=1"],
    "env": [{"name": "A", "value": ""}],
    "cpu": "1500m",
    "startupTimeout": "20m",
    "autoscaling": {"mode": "recommend", "minReplicas": 2},
}


@pytest.mark.parametrize(("data", "cls"), [(POOL, PoolSpec), (WORKLOAD, WorkloadSpec)])
def test_a_spec_is_written_back_as_it_was_read(data, cls):
    assert json.dumps(unstructure(structure(data, cls)), sort_keys=True) == json.dumps(
        data, sort_keys=True
    )


def test_units_become_seconds_bytes_and_millicores():
    spec = structure(WORKLOAD, WorkloadSpec)
    assert (spec.startup_timeout, spec.cpu, spec.resources.vram.limit) == (1200, 1500, 4 << 30)
    assert spec.resources.tflops.request == 62.5


def test_an_empty_pool_has_the_documented_defaults_and_a_workload_has_none():
    assert unstructure(structure({}, WorkloadSpec)) == {}
    assert unstructure(structure({}, PoolSpec)) == {
        "nodeSelector": {},
        "nodeExpressions": [],
        "precedence": 0,
        "tolerations": [],
        "capacity": {"maxUtilizationPct": 100, "reserveGPUs": 0},
        "schedule": {"mode": "always", "timezone": "UTC", "windows": [], "blackouts": []},
        "preemption": {
            "gracePeriod": "30s",
            "priority": "tenant",
            "cooldown": "1m",
            "forceDelete": True,
            "allowKueueEvictions": False,
            "minCandidateNodesPercentage": 10,
        },
        "cache": {"enabled": False},
        "prefetch": {"leadTime": "30m", "parallelism": 4},
        "workloads": {"inference": False},
    }
    assert structure({"enabled": True}, Cache).host_path == "/var/lib/gpupoold"


def test_every_fault_is_named_at_once_with_its_cause():
    data = {"replica": 1, "gpus": "2", "args": "abc", "env": [{"value": 1}], "x\ny": 0}
    with pytest.raises(Invalid) as raised:
        structure(data, WorkloadSpec, where="spec")
    assert str(raised.value).split("; ") == [
        "spec.replica: unknown field (did you mean replicas?)",
        "spec.x\\ny: unknown field",
        'spec.gpus: must be a whole number, not "2"',
        "spec.args: must be a list, not a string",
        "spec.env[0].name: is required",
        "spec.env[0].value: must be a string, not 1: put it in quotes",
    ]


def test_a_flood_of_faults_still_makes_a_short_line():
    with pytest.raises(Invalid, match=r"; and 980 more$") as raised:
        structure({f"{n}{'x' * 999}": 1 for n in range(1000)}, PoolSpec)
    assert len(str(raised.value)) < 2000


def test_unknown_fields_can_be_ignored_at_any_depth():
    data = {"new": 1, "rollout": {"enabledReplicas": 1, "new": 1}}
    assert structure(data, WorkloadSpec, ignore_unknown=True).rollout.enabled_replicas == 1


@pytest.mark.parametrize("name", ["Mars/Base", "", "europe/berlin", "Europe", "../x", "/", "a\0"])
def test_a_pool_with_an_unknown_zone_has_a_problem_and_keeps_its_other_settings(name):
    pool = read_pool(CustomObject(Meta(name="p"), POOL | {"schedule": {"timezone": name}}))
    assert pool.problem.startswith("spec.schedule.timezone: unknown time zone")
    assert pool.spec.node_selector == POOL["nodeSelector"]
    assert pool.spec.preemption.force_delete is False


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.just(10**400),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@pytest.mark.parametrize(("good", "read"), [(POOL, read_pool), (WORKLOAD, read_workload)])
@settings(max_examples=150)
@given(data=st.data())
def test_junk_anywhere_is_a_problem_in_plain_words_or_a_spec_that_round_trips(good, read, data):
    document = {"spec": copy.deepcopy(good)}
    parent, key = data.draw(st.sampled_from(list(slots(document))))
    parent[key] = data.draw(JUNK)

    record = read(CustomObject(Meta(name="x"), document["spec"]))

    if record.problem:
        assert record.problem.startswith("spec") and record.problem.isprintable()
        assert not any(word in record.problem for word in ("NoneType", "object", "convert"))
    else:
        assert structure(unstructure(record.spec), type(record.spec)) == record.spec
