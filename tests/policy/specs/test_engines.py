import pytest

from gpupoold.api.schema.convert import Invalid
from tests.support.engines import custom
from tests.support.workloads import resolved

FOR_VLLM = {"image": "example.org/vllm:1", "args": ["--max-model-len=8192"]}


def faults(shared=None, /, **fields):
    with pytest.raises(Invalid) as caught:
        resolved(shared, **fields)
    return [each.field.removeprefix("spec.") for each in caught.value.problems]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"engine": "custom"}, ["image", "customEngine.command"]),
        (custom(command=[""]), ["customEngine.command"]),
        ({**custom(), "engine": None}, ["customEngine"]),
        ({**custom(), "engine": "sglang"}, ["customEngine"]),
        ({**custom(), "autoscaling": {}}, ["autoscaling"]),
        ({**custom(loadMetrics=[]), "autoscaling": {"mode": "recommend"}}, ["autoscaling"]),
        (custom(loadMetrics=["a|.*"]), ["customEngine.loadMetrics[0]"]),
        (custom(healthPath="health"), ["customEngine.healthPath"]),
        (custom(port=0), ["customEngine.port"]),
        ({**custom(), "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}, ["env"]),
        ({"engine": "tgi"}, ["engine"]),
    ],
)
def test_a_refusal_names_the_field(fields, expected):
    assert faults(**fields) == expected


def test_vllms_flags_mean_nothing_to_a_custom_engine():
    args = ["--model", "$(MODEL)", "--port", "$(PORT)", "-tp", "7", ""]
    assert resolved(**custom(), args=args).spec.args == tuple(args)


def test_spelling_out_a_default_replaces_no_borrower():
    assert resolved(engine="vllm").revision == resolved().revision
    spelled = custom(
        port=8000, healthPath="/health", continues=False, loadMetrics=[], preStopSleep="0s"
    )
    assert resolved(**spelled).revision == resolved(**custom()).revision


def test_any_real_change_of_engine_does():
    changes = {"port": 9000, "healthPath": "/up", "continues": True, "loadMetrics": ["busy"]}
    specs = [{}, {"engine": "sglang"}, custom(), *(custom(**{k: v}) for k, v in changes.items())]
    assert len({resolved(**each).revision for each in specs}) == len(specs)


def test_a_profiles_image_and_args_are_not_given_to_another_engine():
    assert faults(FOR_VLLM, engine="sglang") == ["image", "args"]
    assert faults({**FOR_VLLM, "engine": "sglang"}, engine="vllm", args=[]) == ["image"]
    assert resolved(FOR_VLLM, engine="vllm").revision == resolved(FOR_VLLM).revision
    own = resolved({**FOR_VLLM, "gpus": 2}, engine="sglang", image="example.org/s:1", args=[])
    assert (own.spec.args, own.spec.gpus) == ((), 2)


def test_a_profile_may_describe_the_custom_engine_in_whole_or_in_part():
    merged = resolved(custom(port=9000), customEngine={"continues": True}).spec.custom_engine
    assert (merged.command, merged.port, merged.continues) == (("serve",), 9000, True)
    assert resolved({**custom(), "engine": None}, engine="custom").spec.image
    assert not resolved(custom(), engine="vllm", image="example.org/vllm:1").spec.custom_engine
