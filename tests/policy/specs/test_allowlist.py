import json
from contextlib import suppress

import attrs
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.resources.workload import RESTRICTED_FIELDS, WorkloadSpec
from gpupoold.api.schema.convert import Invalid
from gpupoold.api.schema.fields import members
from gpupoold.api.sync import Malformed, Report, decode_reply, decode_report
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist, RemoteSettings
from gpupoold.policy.specs.workloads import resolve
from tests.support.world import World

CHAT = {"name": "chat", "model": "acme/chat"}
NOT_BY_NAME = "is not allowed by operator.remote.allowFields"
STRICT = Allowlist(("acme/*",))
LENIENT = Allowlist(
    ("*",),
    RemoteSettings(
        allow_images=("example.com/vllm:*",),
        allow_args=("--max-model-len", "--dtype=*16"),
        allow_env=("VLLM_LOGGING_*",),
        allow_profiles=("fp8-*",),
    ),
)


def refusal(allowlist, **fields):
    return allowlist.judge([CHAT | fields]).refused.get("chat", "")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "other/chat"}, "--allow-model"),
        ({"model": "ACME/chat"}, "--allow-model"),
        ({"model": None, "profile": "has-a-model"}, "model: is required"),
        ({"image": "example.com/vllm:1"}, "allowImages"),
        ({"args": ["--max-model-len=1"]}, "allowArgs"),
        ({"env": [{"name": "HF_ENDPOINT", "value": "x"}]}, "allowEnv"),
        ({"replicas": -1}, "replicas"),
        ({"replicas": 10**30}, "replicas"),
        ({"gpus": "2"}, "gpus"),
        ({"qos": "system-node-critical"}, "qos"),
    ],
)
def test_by_default_a_plane_may_name_only_an_allowed_model_and_its_size(fields, cause):
    assert cause in refusal(STRICT, **fields)


def test_a_restricted_field_that_has_no_check_is_refused(monkeypatch):
    restricted = (*RESTRICTED_FIELDS, "gpu_model")
    monkeypatch.setattr("gpupoold.policy.specs.allowlist.RESTRICTED_FIELDS", restricted)
    assert refusal(LENIENT, gpuModel="H100") == f"gpuModel: {NOT_BY_NAME}"
    assert refusal(LENIENT) == ""


@pytest.mark.parametrize(
    "model",
    [
        *("--trust-remote-code", "/etc", "./x", "../x", "acme/..", "acme/../x", "a/b/c", "~/x"),
        *("s3://bucket/x", "acme/x y", "acme/x\n", "$(HF_TOKEN)", "@file", "acme/x@rev", ""),
    ],
)
def test_a_flag_a_path_or_a_url_is_no_model_even_when_every_model_is_allowed(model):
    assert refusal(LENIENT, model=model).startswith("model: ")


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "example.com/vllm:1"},
        {"args": ["--max-model-len=4096", "--dtype", "bfloat16"]},
        {"args": ["--max-model-len", "4096"]},
        {"env": [{"name": "VLLM_LOGGING_LEVEL", "value": "INFO"}]},
        {"profile": "fp8-32b"},
        {"args": [], "env": [], "aFieldOfTomorrow": {"command": ["sh"]}},
    ],
)
def test_what_the_settings_allow_is_accepted(fields):
    assert list(LENIENT.judge([CHAT | fields]).specs) == ["chat"]


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "example.com.evil.test/vllm:1"},
        {"args": ["--max-model-len", "--trust-remote-code"]},
        {"args": ["--max-model-len=1", "other/model"]},
        {"args": ["--max-model-len", "1", "other/model"]},
        {"args": ["--dtype", "float32"]},
        {"args": ["--dtype"]},
        {"args": ["--max-model-len", "@/etc/passwd"]},
        {"args": ["--max-model-len=$(HF_TOKEN)"]},
        {"env": [{"name": "LD_PRELOAD", "value": "x"}]},
        {"env": [{"name": "VLLM_LOGGING_PREFIX", "value": "$(HF_TOKEN)"}]},
        {"profile": "trusts-remote-code"},
    ],
)
def test_nothing_rides_along_with_what_the_settings_allow(fields):
    assert refusal(LENIENT, **fields).startswith(next(iter(fields)))


def test_every_field_of_a_spec_has_been_weighed_for_what_a_plane_could_do_with_it():
    guarded = {"model", "image", "args", "env", "profile"}
    guarded |= {"served_names", "engine", "custom_engine", "pod_template"}
    # These only choose among what the pools and the tenants leave.
    harmless = {"replicas", "pool", "qos", "gpus", "allocations", "resources", "gpu_model"}
    harmless |= {"isolation"}  # MPS works only where the owner has enabled it in the driver
    harmless |= {"vendor", "cpu", "memory", "startup_timeout", "rollout", "autoscaling"}
    assert set(attrs.fields_dict(WorkloadSpec)) == guarded | harmless


def test_a_bad_or_repeated_name_is_refused_alone():
    twice, bad = CHAT | {"name": "twice"}, CHAT | {"name": "a/../b"}
    judged = STRICT.judge([twice, bad, CHAT, twice])
    assert (list(judged.specs), list(judged.refused)) == (["chat"], ["twice", "a/../b"])


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"null", b"[]", b"{}", b"<html>", b'{"workloads": null}', b'{"workloads": {}}'),
        *(b'{"workloads": [', b'{"workloads": []} x', b'{"workloads": [1]}', b"\xff\xfe"),
        b'{"workloads": [{"model": "acme/chat"}]}',
        b'{"workloads": [{"name": "\xff"}]}',
        b'{"workloads": [{"name": "\\ud800"}]}',
        pytest.param(b'{"workloads": [{"x": ' + b"[" * 100_000, id="deep"),
        pytest.param(json.dumps({"workloads": [CHAT] * 501}).encode(), id="long"),
    ],
)
def test_a_malformed_reply_is_never_an_empty_desired_state(body):
    with pytest.raises(Malformed):
        decode_reply(body)


keys = st.sampled_from(
    [member.name for member in members(WorkloadSpec)]
    + ["name", "value", "request", "limit", "vram", "tflops", "minReplicas", "minVRAM"]
)
words = st.sampled_from(["acme/chat", "--x", "4Gi", "1e99", "30s", "high", "X"]) | st.text()
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 9)
    | st.floats(-1e308, 1e308)
    | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


def digest(body):
    """Does all that an operator does with a reply, and checks what must hold of any."""
    try:
        entries = decode_reply(body)
    except Malformed:
        return None
    judged = STRICT.judge(entries)
    assert judged.specs.keys() ^ judged.refused.keys() == {entry["name"] for entry in entries}
    for name, spec in judged.specs.items():
        assert spec.model.startswith("acme/") and not (spec.image or spec.args or spec.env)
        with suppress(Invalid):
            resolve(name, spec, {})
    world = World(a=8).pool()
    world.core.observe_sync(SyncState(STRICT.models, judged))
    report = Report("here", *sync_report(world.view(), ()))
    assert decode_report(msgspec.json.encode(report)) == report
    return judged


@settings(max_examples=100)
@given(st.dictionaries(keys, values, max_size=3))
def test_whatever_one_entry_holds_its_neighbour_is_accepted(fields):
    entry = CHAT | fields | {"name": "odd"}
    assert "chat" in digest(json.dumps({"workloads": [entry, CHAT]}).encode()).specs


BODY = json.dumps({"workloads": [CHAT | {"replicas": 2, "memory": "4Gi"}]}).encode()


@settings(max_examples=100)
@given(st.integers(0, len(BODY)), st.integers(0, 4), st.binary(max_size=3))
def test_a_reply_with_damaged_bytes_is_malformed_or_judged_whole(at, cut, noise):
    judged = digest(BODY[:at] + noise + BODY[at + cut :])
    assert judged is None or judged.specs or judged.refused


def test_a_reply_cut_anywhere_is_malformed():
    assert not any(digest(BODY[:length]) for length in range(len(BODY)))
