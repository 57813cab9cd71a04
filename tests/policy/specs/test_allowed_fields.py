"""What a hub may do with the fields that a cluster allows by name, and with served names."""

import pytest

from gpupoold.api.names import Connection, DrainReason
from gpupoold.api.resources.workload import InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.specs.allowlist import Allowlist, RemoteSettings
from tests.support.world import World

CHAT = {"name": "chat", "model": "acme/chat"}
FIELDS = {
    "servedNames": ["acme/other"],
    "engine": "sglang",
    "customEngine": {"command": ["serve"]},
    "podTemplate": {"spec": {"imagePullSecrets": [{"name": "registry"}]}},
}
LENIENT = {"allowFields": list(FIELDS), "allowArgs": ["--lora-modules"]}


def judged(settings, models=("acme/*",), **fields):
    return Allowlist(models, structure(settings, RemoteSettings)).judge([CHAT | fields])


def refusal(settings, *models, **fields):
    return judged(settings, models or ("acme/*",), **fields).refused.get("chat", "")


def tell(world, models=("acme/*",), **fields):
    assignment = judged(LENIENT, models, **fields)
    world.core.observe_sync(SyncState(models, assignment, Connection.CONNECTED))
    return world


@pytest.mark.parametrize("field", FIELDS)
def test_a_new_field_needs_its_own_name_in_the_settings(field):
    given, others = {field: FIELDS[field]}, [each for each in FIELDS if each != field]
    refused = f"{field}: is not allowed by operator.remote.allowFields"
    assert refusal({}, **given) == refusal({"allowFields": others}, **given) == refused
    assert refusal({"allowFields": [field]}, **given) == ""


@pytest.mark.parametrize("name", ["*", "image", "servednames"])
def test_the_settings_take_only_the_names_of_those_fields(name):
    with pytest.raises(Invalid, match="must be one of servedNames, engine"):
        structure({"allowFields": [name]}, RemoteSettings)


def test_an_unknown_part_of_an_allowed_field_is_not_ignored():
    assert refusal(LENIENT, customEngine={"comand": ["a"]}).startswith("customEngine.comand: unk")


@pytest.mark.parametrize(
    ("pod", "setting"),
    [
        ({"initContainers": [{"name": "a", "image": "example.com/a"}]}, "allowImages"),
        ({"containers": [{"name": "engine", "env": [{"name": "A", "value": "b"}]}]}, "allowEnv"),
        (
            {"containers": [{"name": "engine", "envFrom": [{"secretRef": {"name": "a"}}]}]},
            "allowEnv",
        ),
    ],
)
def test_a_template_is_no_way_around_the_other_lists(pod, setting):
    assert setting in refusal(LENIENT | {setting: ["OTHER_*"]}, podTemplate={"spec": pod})
    assert refusal(LENIENT | {setting: ["*"]}, podTemplate={"spec": pod}) == ""


@pytest.mark.parametrize(
    ("glob", "model", "allowed"),
    [
        ("s3://models/*", "s3://models/chat", True),
        ("/models/*", "/models/chat", True),
        ("/models/*", "/models/../etc", False),
        ("s3://models/*", "s3://private/chat", False),
        ("*/chat", "/models/chat", False),
    ],
)
def test_a_path_or_url_needs_a_glob_that_begins_as_one(glob, model, allowed):
    assert (refusal({}, glob, model=model) == "") is allowed


@pytest.mark.parametrize(
    ("glob", "args", "allowed"),
    [
        ("--trust-remote-code", "--trust-rem", False),
        ("--*-mode", "--tokenizer-mode=slow", True),
        ("--*-mode", "--chat-template=a-mode", False),
        ("--*-remote", "--trust-remote", False),
        ("--max-*", "--max-model 1", True),
        ("--*=auto", "--chat-template=a=auto", False),
        ("--dtype*16", "--dtype=float16", True),
        ("--served-model", "--served-model=a", True),  # and then refused, as in any workload
        ("--lora-modules=*=/ok/*", "--lora-modules a=/ok/a b=/ok/b", True),
        ("--lora-modules=*=/ok/*", "--lora-modules a=/ok/a b=/b", False),
    ],
)
def test_a_glob_allows_the_flag_that_the_engine_will_read(glob, args, allowed):
    assert (refusal({"allowArgs": [glob]}, args=args.split()) == "") is allowed


@pytest.mark.parametrize(
    "names",
    [
        {"servedNames": ["acme/chat", "gpt-4o"]},
        {"args": ["--lora-modules", "acme/a=/a", "gpt-4o=/b"]},
    ],
)
@pytest.mark.parametrize("from_profile", [False, True])
def test_every_served_name_must_be_an_allowed_model(names, from_profile):
    world = tell(World(a=1).pool()).settle()
    namespace, spec = world.core.observed.resources.namespace, structure(names, WorkloadSpec)
    world.core.observe(None, InferenceProfile("p", namespace, "p", spec=spec), 0)
    fields = {"profile": "p"} if from_profile else names
    assert tell(world, **fields).think() == []
    refused = "the served name 'gpt-4o' is not allowed by --allow-model"
    assert (world.view().desired.broken, world.lent()) == ({"chat": refused}, 1)
    assert not tell(world, ("acme/*", "gpt-*"), **fields).view().desired.broken


def test_a_kept_borrower_leaves_once_any_name_of_its_is_not_allowed():
    adapter = {"args": ["--lora-modules", "sql=/sql"]}
    world = tell(World(a=1).pool(), ("acme/*", "sql"), **adapter).settle()
    assert world.lent() == 1
    assert tell(world, **adapter).think() == [DrainReason.SCALE_DOWN]
