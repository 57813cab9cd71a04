import json
import re
from datetime import UTC, datetime

import attrs
import msgspec
import pytest

from gpupoold.api.start import Start
from gpupoold.borrower.cache import cache_directory
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.record import as_borrower
from gpupoold.borrower.scripts import keep_cache
from gpupoold.engines.vllm import VLLM
from gpupoold.kube.client import ApiError
from gpupoold.objects.pods import Pod, read_borrower
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.sandbox import objects
from gpupoold.sandbox.cluster import collection_of
from gpupoold.sandbox.devices import CLASS, with_claims
from tests.support import eventually
from tests.support.dra import DraWorld
from tests.support.workloads import node_record, pool_record, resolved, shipped_profile

NOW = 1_800_000_000.25
GEMMA = shipped_profile("gemma")["spec"]
TOKEN = {"hfTokenSecretRef": {"name": "hf"}}


def start_of(workload=None, pool=None, node=None, closes_at=None):
    workload, pool, node = workload or resolved(), pool or pool_record(), node or node_record()
    size = Sizer().size(workload, pool, node)
    return Start("chat-abc", workload, pool, node.name, size, closes_at)


def manifest(*arguments, **options):
    return borrower_manifest(start_of(*arguments, **options), NOW)


def engine(*arguments, **options):
    return manifest(*arguments, **options)["spec"]["containers"][0]


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


@pytest.mark.parametrize("cache", [{}, {"enabled": True}])
@pytest.mark.parametrize("cpu", ["1500m", 0])
def test_the_pod_reads_back_as_the_borrower_that_was_decided(cache, cpu):
    tolerations = [{"key": "team", "value": "ml", "effect": "NoSchedule"}]
    pool = pool_record(tolerations=tolerations, preemption={"gracePeriod": "2500ms"}, cache=cache)
    start = start_of(resolved(gpus=2, cpu=cpu), pool, closes_at=1_800_003_600.0)
    pod = msgspec.json.decode(json.dumps(borrower_manifest(start, NOW)), type=Pod)
    planned = as_borrower(start, NOW)
    # The API server fills in these two.
    pod.spec.priority = start.workload.qos.priority
    pod.metadata.creation_timestamp = datetime.fromtimestamp(int(NOW), UTC)
    borrower = read_borrower(pod, "lilac-system")
    unpinned = attrs.evolve(borrower.shape, node_affinity=())
    assert attrs.evolve(borrower, shape=unpinned) == planned
    assert planned.shape == start.size.shape
    assert (planned.node, planned.bound, planned.gpus) == ("node-1", False, 2)
    assert (planned.model, planned.revision) == ("org/chat", start.workload.revision)
    assert (planned.grace, planned.closes_at) == (3, start.closes_at)

    pod.spec.termination_grace_period_seconds = 60  # as an admission webhook might
    borrower = read_borrower(pod, "lilac-system")
    assert (borrower.grace, borrower.asked_grace) == (60, 3)


@pytest.mark.parametrize("template", [None, {"spec": {"nodeSelector": {"a": "b"}}}])
def test_in_a_dra_pool_it_has_a_claim_in_place_of_a_request(template):
    world = DraWorld(a=2).pool(deviceClassName=CLASS, podTemplate=template)
    world.put(next(with_claims(objects.node("a", 0, labels={"a": "b"}))))
    (start,) = world.workload("chat", 1, gpus=2).settle().starts
    pod = borrower_manifest(start, NOW)
    assert "deviceclass" not in json.dumps(pod["spec"])
    (container,), (source,) = pod["spec"]["containers"], pod["spec"]["resourceClaims"]
    assert container["resources"]["claims"] == [{"name": source["name"]}]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]
    borrower = read_borrower(msgspec.json.decode(json.dumps(pod), type=Pod), "ours")
    assert (borrower.gpus, borrower.shape.requests) == (2, start.size.shape.requests)


@pytest.mark.parametrize(
    ("cpu", "asked"), [(None, "4000m"), (0, "0m"), ("0.0", "0m"), (1, "1000m")]
)
def test_only_an_unset_cpu_gets_the_default(cpu, asked):
    assert engine(resolved(gpus=2, cpu=cpu))["resources"]["requests"]["cpu"] == asked


def test_the_deadline_ends_a_borrower_at_the_close():
    def deadline(closes_at):
        return manifest(closes_at=closes_at)["spec"].get("activeDeadlineSeconds")

    assert [deadline(at) for at in (None, NOW + 3600, NOW - 5)] == [None, 3600, 1]


def test_the_engines_arguments_follow_the_size():
    workload = resolved(GEMMA, resources={"vram": {"limit": "11517Mi"}})
    assert engine(workload, node=node_record("NVIDIA-L4"))["args"] == [
        "org/chat",
        "--served-model-name=org/chat",
        "--port=8000",
        "--tensor-parallel-size=2",
        "--gpu-memory-utilization=0.5",
        "--scheduling-policy=priority",
        "--max-model-len=8192",
    ]


@pytest.mark.parametrize("flag", ["--data-parallel-size", "--pipeline_parallel_size", "-pcp"])
def test_a_workload_may_split_its_cards_another_way(flag):
    arguments = engine(resolved(gpus=4, args=[flag, "4"]))["args"]
    assert not [each for each in arguments if "tensor" in each]


def test_the_image_is_pinned_and_suits_the_vendor():
    amd = pool_record(resourceName="amd.com/gpu"), node_record(resource="amd.com/gpu")
    assert engine()["image"] == "vllm/vllm-openai:v0.35.0"
    assert engine(None, *amd)["image"] == "vllm/vllm-openai-rocm:v0.35.0"
    own = engine(resolved(image="example.org/own:v0.20.1"))
    assert own == {**engine(), "image": "example.org/own:v0.20.1"}


def test_a_borrower_shows_its_effective_configuration():
    workload = resolved(GEMMA, qos="high", resources={"vram": {"limit": "23034Mi"}})
    pod = manifest(workload, node=node_record("NVIDIA-L40S"))
    shown = {k.removeprefix("gpupoold.dev/"): v for k, v in pod["metadata"]["annotations"].items()}
    assert json.loads(shown["allocation"]) == GEMMA["allocations"][0]
    assert json.loads(shown["resources"]) == {"vram": {"limit": "23034Mi"}}
    keys = ("profile", "qos", "card", "card-vram", "card-tflops", "memory-fraction")
    assert [shown[k] for k in keys] == ["shared", "high", "NVIDIA-L40S", "46068Mi", "365", "0.5"]
    assert pod["spec"]["priorityClassName"] == "gpupoold-high"


@pytest.mark.parametrize("text", ["$(HF_TOKEN)", "$$(HF_TOKEN)", "a$$b$", "; rm -r /", "é\n"])
def test_users_text_reaches_the_engine_as_written(text):
    def expanded(template):  # as the kubelet does
        return re.sub(r"\$(\$|\(\w+\))", lambda m: "$" if m[1] == "$" else "SECRET", template)

    workload = resolved(args=[text], env=[{"name": "NOTE", "value": text}])
    container = engine(workload, pool_record(**TOKEN, cache={"enabled": True}))
    assert expanded(container["args"][-1]) == expanded(variables(container)["NOTE"]) == text
    assert "$" not in json.dumps([container[key] for key in ("command", "startupProbe")])


def test_the_hook_waits_on_the_engines_load_gauges():
    hook = engine()["lifecycle"]["preStop"]["exec"]["command"]
    assert hook[-4:] == ["8000", "28", *VLLM.load_gauges]


def test_the_token_comes_from_its_secret():
    reference = {"secretKeyRef": {"name": "hf", "key": "token"}}
    assert variables(engine(pool=pool_record(**TOKEN)))["HF_TOKEN"] == reference


def test_a_borrower_asks_for_no_disk_and_is_limited_to_what_its_weights_can_take():
    uncached = engine(node=node_record("NVIDIA-L4"))["resources"]
    cached = engine(pool=pool_record(cache={"enabled": True}))["resources"]
    assert uncached["requests"]["ephemeral-storage"] == "0"
    assert uncached["limits"]["ephemeral-storage"] == f"{20480 + 23034}Mi"
    assert cached["limits"]["ephemeral-storage"] == "20480Mi"


def test_the_cache_is_kept_where_the_engine_downloads():
    pod = manifest(
        pool=pool_record(cache={"enabled": True, "capacity": "1Gi", "hostPath": "/mnt/"})
    )
    (container,), (volume,) = pod["spec"]["containers"], pod["spec"]["volumes"]
    home = variables(container)["HF_HOME"]
    assert container["command"][-5:] == [home, str(1 << 30), "0.2", "vllm", "serve"]
    assert home == f"{container['volumeMounts'][0]['mountPath']}/{cache_directory('org/chat')}"
    assert volume["hostPath"]["path"] == "/mnt/model-cache"


def test_each_model_has_a_directory_of_its_own_that_the_pruner_knows():
    models = ["org/a", "org-a", "org/A", "a/../../etc", "/", "x" * 253, "x" * 252]
    directories = {cache_directory(model) for model in models}
    assert len({each.lower() for each in directories}) == len(models)
    assert all(
        keep_cache.LOCK.fullmatch(f"{each}.lock") and len(each) < 100 for each in directories
    )


async def test_pod_security_restricted_admits_every_borrower_but_one_with_a_per_node_cache(cluster):
    async def admitted(**pool):
        pod = manifest(resolved(gpus=2), pool_record(**TOKEN, **pool), closes_at=NOW + 60)
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            await cluster.client.call("POST", collection_of(pod), pod, query=query)
        except ApiError as error:
            if "violates PodSecurity" not in str(error):
                raise
            return False
        return True

    await eventually(lambda: admitted(cache={"enabled": True}))
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch(objects.namespace("lilac-system"), metadata={"labels": level})
    await eventually(lambda: admitted(cache={"enabled": True}), False)
    assert await admitted()
    assert await admitted(cache={"enabled": True, "claimName": "models"})
