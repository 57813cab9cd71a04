import pytest

from gpupoold.settings.errors import UserError
from gpupoold.simulator.scenario import read_scenarios
from tests.support import workload
from tests.support.histories import history, machine, pool, run, written


def test_each_file_with_a_pool_is_a_scenario_and_the_others_go_into_all(tmp_path):
    paths = [
        written(tmp_path, "a.yaml", pool("a")),
        written(tmp_path, "models.yaml", workload("chat")),
        written(tmp_path, "b.yaml", pool("b"), pool("c"), workload("code")),
    ]
    found = [
        (each.name, [p.name for p in each.pools], [w.name for w in each.workloads])
        for each in read_scenarios(paths, 300)
    ]
    assert found == [
        (str(paths[0]), ["a"], ["chat"]),
        (str(paths[2]), ["b", "c"], ["chat", "code"]),
    ]


@pytest.mark.parametrize(
    ("manifests", "error"),
    [
        ([workload("chat", startupTimeout="4m")], "chat: its spec.startupTimeout would end"),
        ([workload("chat", profile="nowhere")], "InferenceWorkload chat: .*nowhere"),
        ([pool(capacity={"maxGPUs": "many"})], "spec.capacity.maxGPUs"),
    ],
)
def test_what_could_not_run_is_refused_with_its_cause(tmp_path, manifests, error):
    with pytest.raises(UserError, match=error):
        read_scenarios([written(tmp_path, "pool.yaml", *manifests)], 300)


def test_too_many_pool_files_are_refused(tmp_path):
    with pytest.raises(UserError, match="at most 10"):
        read_scenarios([written(tmp_path, f"{n}.yaml", pool()) for n in range(11)], 300)


@pytest.mark.parametrize(
    ("spec", "workloads", "warning"),
    [
        ({"nodeSelector": {"nvidia.com/gpu.product": "H100"}}, [], "is taken to select them all"),
        ({"resourceName": "amd.com/gpu"}, [], None),
        ({"hfTokenSecretRef": {"name": "token", "key": "token"}}, [], None),
        ({"deviceClassName": "gpu.nvidia.com"}, [], "lends devices through DRA"),
        ({}, [workload("chat", 8, autoscaling={"minReplicas": 0})], "the load for all"),
    ],
)
def test_a_real_pool_lends_nodes_of_which_only_the_size_is_known(
    tmp_path, spec, workloads, warning
):
    outcome = run(tmp_path, history(1, [machine("a")]), *workloads, **spec)
    assert outcome.gpu_hours.lent == 8
    assert [warning in each for each in outcome.warnings] == [True] * bool(warning)
