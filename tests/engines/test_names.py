"""From a spec to the engine's arguments, the pod's annotations, and back to a record."""

import json

import msgspec
import pytest

from gpupoold.api import names
from gpupoold.api.schema.convert import Invalid
from gpupoold.api.start import Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.objects.pods import Pod, read_borrower
from gpupoold.policy.lending.sizing import Sizer
from tests.engines.command_lines import ADAPTERS, LORA
from tests.support.workloads import node_record, pool_record, resolved

PORT = "--port=8000"


def pod_of(**spec):
    workload, pool, node = resolved(**spec), pool_record(), node_record()
    size = Sizer().size(workload, pool, node)
    return borrower_manifest(Start("chat-abc", workload, pool, node.name, size, None), 0)


def arguments(**spec):
    return pod_of(**spec)["spec"]["containers"][0]["args"]


def read(pod):
    return read_borrower(msgspec.json.decode(json.dumps(pod), type=Pod), "lilac-system")


def test_a_model_on_a_volume_is_served_by_its_names_alone():
    pod = pod_of(model="/models/chat", servedNames=["chat", "gpt-4o", "chat"])
    told = ["/models/chat", "--served-model-name", "chat", "gpt-4o", PORT]
    assert pod["spec"]["containers"][0]["args"][:5] == told
    assert pod["metadata"]["annotations"][names.MODEL] == "chat"  # an older gateway routes by this
    borrower = read(pod)
    assert (borrower.model, list(borrower.served_names)) == ("/models/chat", ["chat", "gpt-4o"])


def test_spelling_out_the_default_name_changes_nothing():
    assert pod_of(servedNames=["org/chat"]) == pod_of(servedNames=[]) == pod_of()
    assert not {names.SOURCE, names.SERVED_NAMES} & pod_of()["metadata"]["annotations"].keys()
    assert resolved(servedNames=["org/chat", "chat"]).revision != resolved().revision


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("spec", "formats"),
    [
        ({"model": "s3://bucket/chat"}, ["--load-format=runai_streamer"]),
        ({"model": "gs://bucket/chat"}, ["--load-format=runai_streamer"]),
        ({"model": "az://container/chat"}, ["--load-format=runai_streamer"]),
        ({"model": "s3://bucket/chat", "args": ["--load-f=auto"]}, ["--load-f=auto"]),
        ({"model": "s3://bucket/chat", "args": ["--config", "/a.yaml"]}, []),
        ({"model": "/models/chat"}, []),
    ],
)
def test_a_model_in_an_object_store_is_streamed_unless_args_say_how(engine, spec, formats):
    assert [each for each in arguments(engine=engine, **spec) if "--load" in each] == formats


@pytest.mark.parametrize("field", ["model", "servedNames"])
@pytest.mark.parametrize(
    "url", ["s3://key:s3cret@b/m", "s3://key:a/s3cret@b/m", "gs://s3cret@b/m", "az://c/m?s=s3cret"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(field, url):
    with pytest.raises(Invalid, match=field) as refusal:
        resolved(**{field: url if field == "model" else [url]})
    assert "s3cret" not in str(refusal.value)


def test_an_at_sign_in_a_path_is_no_credential():
    assert resolved(model="s3://bucket/chat@v2").model == "s3://bucket/chat@v2"


@pytest.mark.parametrize(("args", "adapters"), ADAPTERS)
def test_adapters_are_served_by_name(args, adapters):
    pod = pod_of(args=args)
    assert read(pod).served_names == {name: name for name in ("org/chat", *adapters)}
    assert "--enable-lora" in pod["spec"]["containers"][0]["args"]


def test_lora_is_enabled_once_and_only_for_adapters():
    assert arguments(args=["--enable_lora", LORA, "a=/a"]).count("--enable-lora") == 0
    assert "--enable-lora" not in arguments()


@pytest.mark.parametrize(
    "value",
    ["/a", "=/a", "a,b=/a", "[1, 2]", '{"name": 1}', "a\nb=/a", "a" * 254 + "=/a", "[" * 30_000],
    ids=range(8),
)
def test_an_adapter_with_no_usable_name_harms_no_other(value):
    assert list(resolved(args=[LORA, value, "b=/b"]).served_names) == ["org/chat", "b"]


def test_sglang_is_told_one_name_and_asked_for_the_others_in_its_own_way():
    paths = ["a=/a", "/b", '{"lora_name": "c", "lora_path": "/c"}', "s3://key:s3cret@bucket/d"]
    args = ["--lora-paths", *paths]
    pod = pod_of(engine="sglang", servedNames=["chat", "chat:8b"], args=args, gpus=2)
    assert pod["spec"]["containers"][0]["args"] == [
        *("--model-path=org/chat", "--served-model-name=chat", PORT, "--host=0.0.0.0"),
        *("--enable-metrics", "--tp-size=2", "--enable-lora", *args),
    ]
    asked_as = {"chat": "chat", "chat:8b": "chat", "a": "chat:a", "/b": "chat:/b", "c": "chat:c"}
    assert read(pod).served_names == asked_as
    assert "s3cret" not in json.dumps(pod["metadata"])


@pytest.mark.parametrize(
    "damaged", ["[", '["a"]', '{"a": 1}', '{"": "a"}', "[" * 100_000], ids=range(5)
)
def test_a_damaged_list_of_names_leaves_the_first(damaged):
    pod = pod_of(servedNames=["chat", "other"])
    pod["metadata"]["annotations"][names.SERVED_NAMES] = damaged
    assert read(pod).served_names == {"chat": "chat"}
