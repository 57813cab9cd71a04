"""What a borrower is made from: a reply, engine arguments, a model's name, a node's labels."""

import json
import math

from hypothesis import example, given
from hypothesis import strategies as st

from gpupoold.api.records import Requirement
from gpupoold.api.schema.convert import Invalid
from gpupoold.api.start import Size, Start
from gpupoold.api.sync import MAX_REASON, Malformed, decode_reply
from gpupoold.borrower.cache import cache_directory
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.scripts.keep_cache import LOCK
from gpupoold.engines.choice import engine_of
from gpupoold.engines.vllm import VLLM
from gpupoold.objects.served_names import read_served_names
from gpupoold.policy.cards import CARDS, identify, product_of
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.selectors import IS_MODEL, matches
from gpupoold.policy.specs.allowlist import Allowlist, RemoteSettings
from gpupoold.policy.specs.arguments import argument_doubts
from gpupoold.policy.specs.workloads import resolve_share
from tests.support.fuzz import damaged, edited, edited_text, encoded
from tests.support.workloads import node_record, pool_record, resolved

NODE, POOL = node_record(), pool_record()
ALLOWED = Allowlist(("org/*",), RemoteSettings(("ok/*",), ("--seed", "-tp", "--mode=a*"), ("A_*",)))
ENTRY = {
    "name": "chat",
    "model": "org/chat",
    "replicas": 2,
    "totalReplicas": 4,
    "gpus": 2,
    "image": "ok/engine:1",
    "args": ["--seed", "1", "-tp", "2", "--mode=auto"],
    "env": [{"name": "A_B", "value": "c"}],
    "autoscaling": {"minReplicas": 1},
    "rollout": {"enabledReplicas": 1},
}
WORDS = st.sampled_from(
    [*ENTRY["args"], "--mode", "all", "--port", "--api_key=a", "--", "-", "=", "@file", "$(A)"]
) | edited_text(["--seed=1"])
REPLIES = encoded({"workloads": [ENTRY, {"name": "b", "model": "org/b"}]}) | st.builds(
    lambda args, model: json.dumps(
        {"workloads": [ENTRY | {"args": args, "model": model}]}
    ).encode(),
    st.lists(WORDS, max_size=4),
    st.just("org/chat") | edited_text(["org/chat"]),
)


@given(REPLIES)
def test_a_hubs_reply_starts_only_what_the_cluster_allows(body):
    try:
        entries = decode_reply(body)
    except Malformed:
        return
    assignment = ALLOWED.judge(entries)
    assert sorted([*assignment.specs, *assignment.refused]) == sorted({e["name"] for e in entries})
    assert all(0 < len(reason) <= MAX_REASON for reason in assignment.refused.values())
    for name, spec in assignment.specs.items():
        assert spec.model.startswith("org/") and spec.model.count("/") == 1
        flags = VLLM.flags.flags_in(spec.args)
        assert flags.keys() <= {"--seed", VLLM.flags.tensor_parallel_flag, "--mode"}
        assert flags.get("--mode", "a").startswith("a")
        assert not any(word.startswith("@") or "$(" in word for word in spec.args or ())
        try:
            workload = resolve_share(name, spec, {})
        except Invalid:
            continue
        if isinstance(size := Sizer().size(workload, POOL, NODE), Size):
            pod = borrower_manifest(Start("a", workload, POOL, NODE.name, size, None), 0)
            assert spec.model in json.dumps(pod["spec"], allow_nan=False)


LINE = ["--lora-modules", "a=/a", '{"name": "b", "lora_name": "b"}', "--lora-paths", "-tp", "2"]
LINE += ["--pp-size=2", "-dp=2", "--host=::", "--lora-modules.name", "--api-k", "-n2", "-O3", "--"]


@given(
    st.sampled_from(["vllm", "sglang"]),
    st.lists(st.sampled_from(LINE) | edited_text(LINE), max_size=6),
)
def test_any_args_are_refused_or_give_a_pod_whose_names_read_back(engine, args):
    try:
        workload = resolved(engine=engine, gpus=2, args=args)
    except Invalid as error:
        assert all("args" in problem.field for problem in error.problems)
        return
    flags = engine_of(workload.spec).flags
    assert all(len(doubt) < 300 for doubt in argument_doubts(workload.spec, flags))
    assert "--api-key" not in flags.flags_in(args)
    size = Sizer().size(workload, POOL, NODE)
    pod = borrower_manifest(Start("a", workload, POOL, NODE.name, size, None), 0)
    assert read_served_names(pod["metadata"]["annotations"]) == workload.served_names


@given(edited([b"Qwen/Qwen3-8B", b"../a.lock"]).map(lambda name: name.decode(errors="replace")))
def test_any_model_has_a_directory_of_its_own_that_the_cache_can_prune(model):
    directory = cache_directory(model)
    assert LOCK.fullmatch(f"{directory}.lock") and len(directory.encode()) < 200
    assert directory != cache_directory(f"{model}/")


NVIDIA = {"product": "A100-SXM4-40GB-MIG-1c.3g.20gb", "memory": "19968", "compute.major": "8"}
CARD_LABELS = [
    {f"nvidia.com/gpu.{key}": value for key, value in NVIDIA.items()},
    {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"},
    {"amd.com/gpu.vram": "24G", "amd.com/compute-memory-partition": "cpx_nps4"},
    {"nvidia.com/gpu.product": "NVIDIA-A10-1-4Q", "nvidia.com/gpu.memory": "4096"},
    {
        "node.kubernetes.io/instance-type": "g6f.2xlarge",
        "karpenter.k8s.aws/instance-gpu-memory": "5722",
    },
    {"node.kubernetes.io/instance-type": "p5.48xlarge", "nvidia.com/gpu.compute.minor": "0"},
    {
        "cloud.google.com/gke-accelerator": "nvidia-tesla-a100",
        "cloud.google.com/gke-gpu-partition-size": "1g.5gb",
    },
]


@given(
    damaged(CARD_LABELS, keep_types=True),
    st.sampled_from(["nvidia.com/gpu", "amd.com/gpu"]) | edited_text(["nvidia.com/mig-3g.40gb"]),
)
def test_any_labels_describe_a_card_in_finite_numbers(labels, resource):
    device = identify(labels, resource, CARDS)
    assert device.vram is None or 0 < device.vram < 2**63
    assert math.isfinite(device.share) and math.isfinite(device.tflops or 0)
    for name in (device.product, product_of(labels)):
        is_itself = matches((Requirement("a", IS_MODEL, (name,)),), {"a": name})
        assert is_itself or name not in {card.product for card in CARDS}


def int64(text):
    """As Go's strconv.ParseInt reads it."""
    digits = text[1:] if text[:1] in ("+", "-") else text
    if not (digits.isascii() and digits.isdigit()):
        return None
    return number if -(2**63) <= (number := int(text)) < 2**63 else None


# A label's value has at most 63 characters.
NUMBERS = edited_text(["8", "-12", "007", str(2**63 - 1)]).map(lambda text: text[:63])


@example("1_0", "9")
@example("0" * 30 + "8", "7")
@example("9" * 19, "7")
@given(NUMBERS, NUMBERS)
def test_gt_and_lt_compare_as_kube_scheduler_does(value, bound):
    left, right = int64(value), int64(bound)
    for operator, compare in (("Gt", int.__gt__), ("Lt", int.__lt__)):
        expected = None not in (left, right) and compare(left, right)
        assert matches((Requirement("a", operator, (bound,)),), {"a": value}) == expected
