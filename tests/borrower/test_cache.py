import attrs

from gpupoold.api.start import Device, Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.scripts import keep_cache
from gpupoold.policy.lending.sizing import Sizer
from tests.support.workloads import node_record, pool_record, resolved


def variables(cache=True, product="NVIDIA H100/80GB", **env):
    workload = resolved(env=[{"name": name, "value": value} for name, value in env.items()])
    pool = pool_record(cache={"enabled": cache})
    size = attrs.evolve(Sizer().size(workload, pool, node_record()), device=Device(product=product))
    start = Start("chat-abc", workload, pool, "node-1", size, None)
    (container,) = borrower_manifest(start, 0)["spec"]["containers"]
    return {each["name"]: each.get("value") for each in container["env"]}


def test_each_card_has_its_compile_caches_where_the_supervisor_expects_them():
    found = variables()
    root = f"{found['HF_HOME']}/{keep_cache.COMPILED}"
    assert found["VLLM_CACHE_ROOT"] == f"{root}/NVIDIA-H100-80GB/vllm"
    assert variables(product="..")["TRITON_CACHE_DIR"] == f"{root}/any/triton"
    assert "VLLM_CACHE_ROOT" not in variables(cache=False)


def test_a_workload_keeps_the_compile_caches_that_it_has_placed_itself():
    found = variables(VLLM_CACHE_ROOT="/baked")
    assert found["VLLM_CACHE_ROOT"] == "/baked"
    assert found["CUDA_CACHE_PATH"].startswith(found["HF_HOME"])
    assert "VLLM_CACHE_ROOT" not in variables(XDG_CACHE_HOME="/baked")
