import pytest

from gpupoold.api.schema.convert import Invalid
from gpupoold.engines.choice import engine_of
from gpupoold.policy.specs.arguments import argument_doubts
from tests.support.workloads import resolved
from tests.support.world import World

LIMITED = {"resources": {"vram": {"limit": "20Gi"}}}
SCALED = {"autoscaling": {"targetRequests": 4}}
SGLANG = {"engine": "sglang"}
ONE_OR_TWO = {"allocations": [{"gpus": 1, "minVRAM": "40Gi"}, {"gpus": 2}]}


def doubts(args, spec):
    merged = resolved(args=args.split(), **spec).spec
    return list(argument_doubts(merged, engine_of(merged).flags))


@pytest.mark.parametrize(
    ("args", "spec", "cause"),
    [
        ("--api-k s3cret", {}, "--api-key is not allowed: the gateway and the probe send no key"),
        ("--served-model a", {}, "--served-model-name is not allowed: set spec.servedNames"),
        ("--host 0.0.0.0 --hos=127.0.0.1", {}, "--host is not allowed with this value"),
        ("--root-path=/v1", {}, "--root-path is not allowed with this value"),
        ("--ssl_certfile=/s3cret", {}, "plain HTTP"),
        ("--headless", {}, "--headless is not allowed"),
        ("--grpc", {}, "--grpc is not allowed"),
        ("-asc 0", {}, "--api-server-count"),
        ("--skip-tokenizer", {}, "--skip-tokenizer-init"),
        ("-n2", {}, "--nnodes is not allowed with this value: a replica is one pod on one node"),
        ("-dp 2 -dpn 0", {"gpus": 2}, "--data-parallel-rank"),
        ("-dp 2 -dpl 1", {"gpus": 2}, "--data-parallel-size-local differs"),
        ("--distributed-executor-backend=external_launcher", {}, "nothing launches"),
        (
            "-tp 2 -pp 2",
            {"gpus": 2},
            "--tensor-parallel-size 2 times --pipeline-parallel-size 2 takes 4 cards, "
            "but a replica has 2",
        ),
        ("-dp 2 -pcp 2", {"gpus": 2}, "takes 4 cards"),
        ("-pp 2", ONE_OR_TWO, "takes 2 cards, but a replica has 1"),
        ("-tp 2 --tensor-par 4", {"gpus": 2}, "differs from the number of cards"),
        ("-pp s3cret", {}, "--pipeline-parallel-size must be a number of cards"),
        ("-tp 0", {}, "--tensor-parallel-size must be a number of cards"),
        ("--device-memory-utilization=0.9", LIMITED, "follows spec.resources.vram.limit"),
        ("--kv-cache-memory-bytes=8G", LIMITED, "overrides spec.resources.vram.limit"),
        ("--num-gpu-blocks-override=9", LIMITED, "overrides spec.resources.vram.limit"),
        ("--disable-log-stats", SCALED, "spec.autoscaling needs the load gauges"),
        ("--model other/x", SGLANG, "--model-path is not allowed"),
        ("--api-k s3cret", SGLANG, "--api-key is not allowed"),
        ("--tp 2 --dp 2", SGLANG | {"gpus": 2}, "takes 4 cards"),
        ("--base-gpu-id=1", SGLANG, "only its own cards"),
        ("--disaggregation-mode=prefill", SGLANG, "a whole request"),
        ("--mem-frac=0.9", SGLANG | LIMITED, "follows spec.resources.vram.limit"),
        ("", SGLANG | {"servedNames": ["chat:8b"]}, "spec.servedNames[0]: has a colon"),
        ("", {"env": [{"name": "VLLM_DP_SIZE", "value": "2"}]}, "spec.env: VLLM_DP_SIZE"),
    ],
)
def test_what_cannot_work_in_a_borrower_is_refused_with_the_reason(args, spec, cause):
    with pytest.raises(Invalid) as refusal:
        resolved(args=args.split(), **spec)
    assert cause in str(refusal.value) and "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("args", "spec"),
    [
        ("--host 0.0.0.0 --root-path=/llm --nnodes=1 --node-rank 0 -asc 2", {}),
        ("--host=:: --ssl-ca-certs=/ca --no-skip-tokenizer-init --model-impl=vllm", {}),
        ("-tp 2 -pp 2 -dcp 2", {"gpus": 4}),
        ("-dp 2 -dpl 2 -dpa 127.0.0.1 -ep", {"gpus": 2}),
        ("--kv-cache-memory-bytes=8G --device-memory-utilization=0.5", {}),
        ("--device cuda --task embed --of-tomorrow a b", LIMITED | {"image": "older/vllm"}),
        ("", {"env": [{"name": "VLLM_DP_SIZE", "value": "1"}]}),
        ("--tp 2 --dp 2 --enable-dp-attention --admin-api-key=a", SGLANG | {"gpus": 2}),
    ],
)
def test_what_works_is_accepted_without_a_word(args, spec):
    assert doubts(args, spec) == []


@pytest.mark.parametrize(
    ("args", "spec", "doubt"),
    [
        ("-pp 2", {"gpus": 4}, "takes 2 cards, so some of a replica's 4 stay idle"),
        ("--disable-log-stats", {}, "removes the gauges"),
        ("--config /etc/vllm.yaml", {}, "cannot read the file"),
        ("--max-modl-len=s3cret", {}, '"--max-modl-len" is no flag of the default image'),
        ("--enforce-eager s3cret", {}, "item 1 is a value that the flag before it does not take"),
        ("--lora-modules /s3cret", {}, "an adapter has no usable name"),
    ],
)
def test_what_only_may_not_work_or_works_at_a_cost_is_a_warning(args, spec, doubt):
    (found,) = doubts(args, spec)
    assert doubt in found and "s3cret" not in found


def test_a_refused_workload_keeps_its_borrowers():
    world = World(a=2).pool().workload("chat", 2).settle()
    assert world.workload("chat", 2, args=["--api-k", "a"]).think() == []
    assert ("--api-key" in world.view().desired.broken["chat"], world.lent()) == (True, 2)
