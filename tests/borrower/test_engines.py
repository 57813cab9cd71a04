"""The pods of engines other than vLLM, and what they say about themselves."""

import json

import attrs
import pytest

from gpupoold.api import names
from gpupoold.api.records import EngineTraits
from gpupoold.borrower.record import as_borrower
from gpupoold.engines.names import served_names
from gpupoold.engines.vllm import VLLM
from tests.borrower.test_manifest import NOW, TOKEN, engine, manifest, start_of, variables
from tests.support.engines import custom, expanded, read_back
from tests.support.workloads import node_record, pool_record, resolved

ANNOTATIONS = {names.CONTINUES, names.HEALTH_PATH, names.LOAD_METRICS}


def test_a_custom_command_learns_its_model_port_and_size():
    command = ["serve", "$(MODEL)", "--name=$(SERVED_NAME)", "--listen=:$(PORT)"]
    fields = {"gpus": 2, "resources": {"vram": {"limit": "11517Mi"}}}
    args = ["--cards=$(GPUS)", "--share=$(MEMORY_FRACTION)"]
    workload = resolved(**custom(command=command, port=9000), **fields, args=args)
    container = engine(workload, node=node_record("NVIDIA-L4"))
    line = "serve org/chat --name=org/chat --listen=:9000 --cards=2 --share=0.5"
    assert expanded(container)[0] == line.split()
    assert container["ports"] == [{"name": "http", "containerPort": 9000}]


@pytest.mark.parametrize("text", ["$(HF_TOKEN)", "$$(HF_TOKEN)", "a$$b$", "$MODEL", "$(MODELS)"])
def test_no_other_variable_is_expanded_in_it(text):
    workload = resolved(**custom(command=["serve", text]), args=[text])
    container = engine(workload, pool_record(**TOKEN))
    assert expanded(container, HF_TOKEN="secret")[0] == ["serve", text, text]


@pytest.mark.parametrize("cache", [{}, {"enabled": True}, {"enabled": True, "claimName": "models"}])
def test_nothing_but_the_server_runs_in_a_custom_image(cache):
    spec = manifest(resolved(**custom(healthPath="/up")), pool_record(cache=cache))["spec"]
    (container,) = spec["containers"]
    assert container["command"] == ["serve"]
    assert '"exec"' not in json.dumps(spec)
    assert not spec.get("initContainers")
    for probe in ("startupProbe", "readinessProbe"):
        assert container[probe]["httpGet"] == {"path": "/up", "port": "http"}
    # With no cache, the weights are on the pod's own disk and under its limit.
    assert (spec["volumes"], variables(container)["HF_HOME"]) == ([], "/tmp/huggingface")
    assert container["resources"] == engine()["resources"]


@pytest.mark.parametrize(
    ("sleep", "grace", "seconds"),
    [(None, "30s", 0), ("0s", "30s", 0), ("4500ms", "30s", 5), ("1m", "30s", 28), ("5s", "1s", 1)],
)
def test_it_sleeps_before_sigterm_only_if_asked_and_within_the_grace_period(sleep, grace, seconds):
    pool = pool_record(preemption={"gracePeriod": grace})
    lifecycle = engine(resolved(**custom(preStopSleep=sleep)), pool)["lifecycle"]
    assert lifecycle == ({"preStop": {"sleep": {"seconds": seconds}}} if seconds else {})


def test_it_is_told_one_name_and_asked_by_that_for_the_others():
    workload = resolved(**custom(), model="/models/a.gguf", servedNames=["chat", "small"])
    told = variables(engine(workload))
    assert (told["MODEL"], told["SERVED_NAME"]) == ("/models/a.gguf", "chat")
    assert served_names(workload.spec) == {"chat": "chat", "small": "chat"}


def test_sglang_is_started_by_name_where_the_gateway_can_reach_and_measure_it():
    container = engine(resolved(engine="sglang", gpus=2))
    line, env = expanded(container)
    assert container["image"] == "lmsysorg/sglang:v0.5.23"
    assert line[:3] == ["sglang", "serve", "--model-path=org/chat"]
    assert {"--host=0.0.0.0", "--port=8000", "--enable-metrics"} <= set(line)
    assert env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] == "false"
    assert "sglang:num_running_reqs" in container["lifecycle"]["preStop"]["exec"]["command"]


def test_a_vllm_borrower_says_nothing_like_one_from_before_there_was_a_choice():
    pod = manifest()
    assert ANNOTATIONS.isdisjoint(pod["metadata"]["annotations"])
    assert "command" not in pod["spec"]["containers"][0]
    for added in (names.TAKES_PRIORITY, names.TOKENIZER, names.CARD_TFLOPS):
        del pod["metadata"]["annotations"][added]
    assert read_back(pod).traits == VLLM.traits


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"image": "mirror:5000/vllm:v0.13.0@sha256:" + "a" * 64}, True),
        ({"image": "rocm/vllm:rocm7.0.0_vllm_0.14.0_20260101"}, True),
        ({"image": "rocm/vllm:rocm7.0.20.1_vllm_0.11.1"}, False),
        ({"image": "vllm/vllm-openai:v0.12.0"}, False),
        ({"image": "nvcr.io/nvidia/vllm:25.09-py3"}, False),
        ({"image": "10.0.20.1:5000/vllm"}, False),
        ({"args": ["--cache-aware-admission-window=8"]}, False),
        ({"image": "vllm/vllm-openai:v0.8.5.post1"}, False),
        ({"args": ["--scheduling_policy", "fcfs"]}, False),
        ({"args": ["--scheduling-policy", "priority"]}, False),
        ({"args": ["--config=/etc/vllm.yaml"]}, False),
        ({"engine": "sglang"}, False),
    ],
)
def test_the_gateway_sets_priorities_only_where_we_choose_the_policy(fields, expected):
    pod = manifest(resolved(**fields))
    assert read_back(pod).traits.takes_priority is expected
    assert ("--scheduling-policy=priority" in pod["spec"]["containers"][0]["args"]) is expected


@pytest.mark.parametrize(
    ("model", "change", "same"),
    [
        ("org/chat", {"args": ["--seed=1"], "qos": "high"}, True),
        ("org/chat", {"model": "org/other"}, False),
        ("org/chat", {"args": ["--tokenizer=org/other"]}, False),
        ("org/chat", {"args": ["--revision", "v2"]}, False),
        ("/models/chat", {"replicas": 3}, True),
        ("/models/chat", {"image": "example.com/with-weights:2"}, False),
    ],
)
def test_borrowers_say_whether_their_token_ids_mean_the_same(model, change, same):
    one, other = (
        read_back(manifest(resolved(**{"model": model, **fields}))).traits.tokenizer
        for fields in ({}, change)
    )
    assert one
    assert (one == other) is same


@pytest.mark.parametrize(("text", "tflops"), [("989", 989), ("-1", 0), ("nan", 0), ("9" * 400, 0)])
def test_a_cards_speed_is_read_only_if_it_is_plausible(text, tflops):
    pod = manifest()
    pod["metadata"]["annotations"][names.CARD_TFLOPS] = text
    assert read_back(pod).traits.card_tflops == tflops


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"engine": "sglang"},
            EngineTraits(False, "/health", ("sglang:num_running_reqs", "sglang:num_queue_reqs")),
        ),
        (custom(), EngineTraits(False, "/health", ())),
        (
            custom(continues=True, healthPath="/v1/up", loadMetrics=["a:b", "c"]),
            EngineTraits(True, "/v1/up", ("a:b", "c")),
        ),
    ],
)
def test_another_engine_reads_back_as_it_was_planned(fields, expected):
    workload = resolved(**fields)
    planned = as_borrower(start_of(workload), NOW)
    assert read_back(manifest(workload)).traits == planned.traits
    assert planned.traits == attrs.evolve(expected, card_tflops=989)


@pytest.mark.parametrize("text", ["@example.org/", "a|.*", "/a b", "/a\n", "a," * 9 + "a", ""])
def test_a_spoiled_annotation_promises_nothing(text):
    pod = manifest()
    pod["metadata"]["annotations"] |= dict.fromkeys(ANNOTATIONS, text)
    assert attrs.astuple(read_back(pod).traits)[:3] == (False, "/health", ())
