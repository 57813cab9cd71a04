import json
import re
from pathlib import Path

import pytest

from tests.cli.test_validate import validate
from tests.support import pool, workload
from tests.support.engines import custom
from tests.support.templates import mounts, template


def warnings(*objects):
    result = validate("-o", "json", "-", stdin="\n---\n".join(map(json.dumps, objects)))
    assert result.exit_code == 0, result.output
    return [each["field"] for each in json.loads(result.stdout)["objects"][-1]["warnings"]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gpuModel": "V100"}, ["spec.gpuModel"]),
        ({"gpuModel": "V100", "image": "example.org/vllm:1"}, []),
        ({"gpuModel": "T4"}, []),
        ({"gpuModel": "MI355X", "engine": "sglang"}, ["spec.gpuModel"]),
        ({"gpuModel": "MI355X"}, []),
        ({"vendor": "intel", "engine": "sglang"}, ["spec.vendor"]),
        ({**custom(command=["sh", "-c", "serve --port $PORT"]), "args": ["$(MODEL)"]}, []),
        (custom(command=["serve --fast"]), ["spec.customEngine.command[0]"]),
        ({**custom(), "args": ["--key=$(HF_TOKEN)"]}, ["spec.args[0]"]),
        (custom(port=80), ["spec.customEngine.port"]),
    ],
)
def test_what_an_engine_cannot_do_is_a_warning(fields, expected):
    assert warnings(workload(**fields)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "/models/chat"}, []),
        ({"model": "/models"}, []),
        ({"model": "/models-2/chat"}, ["spec.model"]),
        ({"model": "/models/chat", "pool": "bare"}, ["spec.model"]),
        ({"model": "/baked/chat", "image": "example.org/vllm:1"}, []),
        ({"model": "s3://models/chat"}, []),
        ({"model": "hf://Qwen/Qwen3-8B"}, ["spec.model"]),
    ],
)
def test_a_model_that_the_engine_cannot_reach_is_a_warning(fields, expected):
    volumes = [{"name": "models", "emptyDir": {}}]
    mounting = pool(podTemplate=template(mounts(models="/models/"), volumes=volumes))
    assert warnings(mounting, pool("bare"), workload(**fields)) == expected


def test_a_path_may_be_mounted_by_a_pool_that_is_not_among_the_files():
    assert warnings(workload(model="/models/chat")) == []


def test_a_custom_engine_is_known_from_the_profile():
    profile = {**workload("own"), "kind": "InferenceProfile", "spec": custom()}
    assert warnings(profile, workload(profile="own", args=["$(MODEL)"])) == []


def test_a_custom_engine_does_not_use_the_cache():
    cached = pool(cache={"enabled": True})
    assert warnings(cached, workload(pool="pool", **custom())) == ["spec.engine"]
    assert warnings(cached, workload(pool="pool", engine="sglang")) == []


def test_the_examples_in_the_docs_have_no_fault():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    examples = re.findall("```yaml\n(apiVersion.*?)```", page, re.S)
    results = [validate("-", stdin=each) for each in examples]
    assert [(each.exit_code, each.stderr) for each in results] == [(0, "")] * 2
