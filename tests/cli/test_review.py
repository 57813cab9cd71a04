"""`validate` warns of what is accepted, and yet cannot be what was meant."""

import json

import pytest
from click.testing import CliRunner

from gpupoold.api.names import PAUSED, POOL_API, WORKLOAD_API
from gpupoold.cli.main import main


def declared(version, kind, name, spec=None, **metadata):
    metadata["name"] = name
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def pool(name="night", metadata=None, **spec):
    spec["workloads"] = {"inference": True}
    return declared(POOL_API, "GPUPool", name, spec, **(metadata or {}))


def chat(metadata=None, **spec):
    spec = {"model": "org/model", **spec}
    return declared(WORKLOAD_API, "InferenceWorkload", "chat", spec, **(metadata or {}))


def profile(metadata=None, **spec):
    return declared(WORKLOAD_API, "InferenceProfile", "large", spec, **(metadata or {}))


def autoscaler(target):
    spec = {"scaleTargetRef": {"kind": "InferenceWorkload", "name": target}}
    return declared("keda.sh/v1alpha1", "ScaledObject", "by-load", spec)


def warnings(*objects):
    text = "\n---\n".join(map(json.dumps, objects))
    result = CliRunner().invoke(main, ["validate", "-"], text, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return [line.split(": ", 3)[3] for line in result.stderr.splitlines()]


SMALL = {"vram": {"limit": "8Gi"}}
PERCENT = {"resources": {"computePercent": {"request": 30}}}
H100, L4 = ({"nodeSelector": {"nvidia.com/gpu.product": each}} for each in ("H100", "L4"))


def other(**spec):
    return chat(**spec) | {"metadata": {"name": "other"}}


@pytest.mark.parametrize(
    ("objects", "fields"),
    [
        ([chat(resources={"vram": {"request": "4Gi", "limit": "8Gi"}})], ["resources.vram.limit"]),
        ([chat(resources={"vram": {"request": "8Gi", "limit": "8192Mi"}})], []),
        ([chat(isolation="shared", resources=SMALL | {"tflops": {"limit": 9}})], ["isolation"]),
        ([pool(), chat(isolation="soft", resources=SMALL)], ["isolation"]),
        ([pool(deviceClassName="gpu"), chat(isolation="soft", resources=SMALL)], []),
        ([pool(), chat(**PERCENT)], ["resources.computePercent"]),
        ([pool(**H100), pool("day", **L4), chat(**PERCENT)], ["resources.computePercent"]),
        ([pool(**H100), pool("day", **L4), chat(**PERCENT, pool="day")], []),
        ([pool(), chat(**PERCENT, gpuModel="L4")], []),
        ([chat(qos="critical"), other(qos="critical")], ["qos", "qos"]),
        ([chat(qos="critical"), other()], []),
        ([chat(qos="critical")], []),
        *(
            (
                [chat(isolation="soft", resources=SMALL, pool="a"), other(resources=SMALL, **s)],
                found,
            )
            for s, found in (
                ({"isolation": "hard"}, ["isolation", "isolation"]),
                ({"isolation": "hard", "pool": "b"}, []),
                ({"isolation": "soft"}, []),
                ({"isolation": "partitioned"}, []),
            )
        ),
    ],
)
def test_sizes_modes_and_qos_that_waste_cards(objects, fields):
    assert [each.partition(":")[0].removeprefix("spec.") for each in warnings(*objects)] == fields


def test_a_misspelt_pool_is_a_warning_that_names_the_nearest():
    assert warnings(pool(), chat(pool="nigth")) == [
        "spec.pool: there is no GPUPool 'nigth' in these files (did you mean night?)"
    ]


SECRET = declared("v1", "Secret", "hf-token")
CLAIM = declared("v1", "PersistentVolumeClaim", "models")
OTHERS_POOL = declared("tensor-fusion.ai/v1", "GPUPool", "shared")
HERE, THERE = {"namespace": "here"}, {"namespace": "there"}


@pytest.mark.parametrize(
    ("objects", "warning"),
    [
        ([profile(), chat(profile="lrage")], "not among these files (did you mean large?)"),
        ([profile(THERE), chat(HERE, profile="large")], "spec.profile: is in namespace there"),
        ([chat(replicas=2), autoscaler("caht")], "'caht' in these files (did you mean chat?)"),
        ([SECRET, pool(hfTokenSecretRef={"name": "hf-tokn"})], "(did you mean hf-token?)"),
        ([CLAIM, pool(cache={"enabled": True, "claimName": "model"})], "(did you mean models?)"),
        ([pool(metadata=HERE), chat(THERE)], "metadata.namespace: has no pool"),
        ([pool(capacity={"maxGPUs": 4}), chat(pool="night", gpus=8)], "at most 4 GPUs"),
        ([chat(vendor="nvida")], "spec.vendor: needs spec.image, unless it is nvidia or amd"),
        ([chat(cpu=2000)], "spec.cpu: is 2000 cores (did you mean 2000m?)"),
        ([chat(memory="16Mi")], "spec.memory: is under 1G"),
        ([chat(allocations=[{"gpus": 1, "maxVRAM": "80M"}])], "[0].maxVRAM: is under 1G"),
        ([chat(env=[{"name": "A", "value": "$(HF_TOKEN)"}])], "env[0].value: names a variable"),
        ([profile(args=["--seed 1"]), chat(profile="large")], "spec.args[0]: is one argument"),
        ([pool(metadata={"annotations": {"gpupoold.dev/pause": "true"}})], f"mean {PAUSED}?"),
        ([chat({"annotations": {PAUSED: "true"}})], "works only on a pool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_slip_gets_one_warning(objects, warning):
    (found,) = warnings(*objects)
    assert warning in found


@pytest.mark.parametrize(
    "objects",
    [
        [chat(pool="night")],
        [OTHERS_POOL, chat(pool="night")],
        [pool(), autoscaler("chat")],
        [pool(metadata=HERE), chat(pool="night")],
        [pool(), chat(HERE, pool="night")],
        [SECRET, pool(hfTokenSecretRef={"name": "hugging-face"})],
        [profile(image="org/engine"), chat(profile="large", vendor="intel")],
        [pool(metadata={"annotations": {PAUSED: "true"}})],
        [chat({"labels": {"gpupoold.dev/pool": "night", "gpupoold.dev/model": "a"}})],
        [chat(vendor="NVIDIA", cpu=96, memory="1Gi")],
    ],
)
def test_what_may_well_be_right_gets_none(objects):
    assert warnings(*objects) == []


@pytest.mark.parametrize(
    ("args", "warning"),
    [
        (["--max-model-len 8192"], "[0]: is one argument, since no shell splits it: write --max-m"),
        (["--seed=1", "-tp 1"], "[1]: is one argument, since no shell splits it: write -tp=VALUE"),
        (["--hf-token s3cret"], "write --hf-token=VALUE"),
        (["--seed=1 --enforce-eager"], "make --enforce-eager an item of its own"),
        (["--seed", "1 --dtype half"], "make --dtype an item of its own"),
        (["--enforce-eager "], "white space"),
        (["\u2014enforce-eager"], "typographic dash"),
        (["max-model-len=8192"], "neither a flag nor a flag's value"),
        (["--seed=1", "enforce-eager"], "neither a flag nor a flag's value"),
        (["""--hf-overrides='{"a": 1}'"""], "keeps its quotes"),
        (["--hf-overrides", "{'a': 1}"], "looks like JSON"),
        (["--hf-token=$(HF_TOKEN)"], "names a variable"),
    ],
)
def test_an_argument_that_the_engine_cannot_read_is_named_without_its_value(args, warning):
    (found,) = warnings(chat(args=args))
    assert warning in found and "s3cret" not in found


@pytest.mark.parametrize(
    "args",
    [
        ["--max-model-len", "8192", "--seed", "-1", "-O3", "-cc.mode=3"],
        ['--speculative-config={"method": "ngram", "note": "a --b c"}'],
        ["--hf-overrides", '{"rope_scaling": {"factor": 4.0}}'],
        ["--chat-template", "{% for m in messages -%} {{ m.content }} -- {%- endfor %}"],
        ["--lora-modules", "a=/a", "b=/b", "--download-dir=/my models"],
        ["--allowed-origins", '["a", "b"]', "--response-role", ""],
    ],
)
def test_a_value_may_hold_spaces(args):
    assert warnings(chat(args=args)) == []
