"""What users write: manifests, overlays, gpupoold's own resources, and the values in them."""

import json
import math
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import attrs
import structlog
import yaml
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.api.records import Requirement
from gpupoold.api.resources.crds import POOL, PROFILE, WORKLOAD
from gpupoold.api.schema.convert import Invalid, read_settings, structure, unstructure
from gpupoold.api.start import Size, Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.cli.validate import command as validate
from gpupoold.gateway.settings import Settings
from gpupoold.hub.config import read_config
from gpupoold.kube.wire import Meta
from gpupoold.objects.pods import read_admitted
from gpupoold.objects.resources import CustomObject, read_pool, read_profile, read_workload
from gpupoold.policy.lending.schedule import opening
from gpupoold.policy.lending.sizing import Sizer
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.specs.workloads import resolve
from gpupoold.settings import units
from gpupoold.settings.address import Address
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import load_overlay
from tests.api.schema import test_convert as good
from tests.support.fuzz import damaged, edited, edited_text
from tests.support.templates import OF_POOL, OF_WORKLOAD
from tests.support.workloads import node_record

NOW = datetime(2027, 3, 5, 20, tzinfo=UTC)
NODE = node_record()
SECRET = "s3cret-s3cret-s3cret"
SHARED = {
    "model": "org/other",
    "image": "a/b:1",
    "memory": "8Gi",
    "rollout": {"enabledReplicas": 1},
}
SPECS = {"pool": good.POOL, "workload": good.WORKLOAD | {"profile": "a"}, "profile": SHARED}
LIST = {
    "kind": "List",
    "items": [
        {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": {"name": "a", "labels": {"a": "b"}, "annotations": {"a/b": "c"}},
            "spec": spec,
        }
        for kind, spec in zip((POOL, WORKLOAD, PROFILE), SPECS.values(), strict=True)
    ],
}
ALIASED = b"""\
%TAG !k! tag:yaml.org,2002:
---
kind: List
items:
- &a {apiVersion: gpupoold.dev/v1alpha1, kind: InferenceProfile, metadata: &m {name: a}, spec: {}}
- <<: [*a]
  kind: !k!str InferenceWorkload
  spec: {profile: a, model: &n m, replicas: 0x10, args: [*n, "\\u00e9"], cpu: 1e1, qos: ~}
- {kind: List, items: [*a, {apiVersion: v1, kind: Secret, metadata: *m}]}
"""
OVERLAY = {
    "operator": {
        "cards": [{"product": "X9", "tflops": 5, "vram": "9Gi", "aliases": ["x9.*"]}],
        "reclaim": {"patience": "3s", "retryAfter": "1h"},
        "remote": {"allowArgs": ["--seed"]},
    },
    "gateway": {
        "models": {"a/b": {"fallbacks": [{"url": "https://[::1]:8/v1", "continues": True}]}},
        "oidc": {"issuer": "https://id.example", "audience": "a"},
        "maxBodySize": "1Mi",
        "maxMoves": 3,
    },
    "hub": {
        "workloads": {"chat": good.WORKLOAD | {"clusters": ["a*"]}},
        "clusters": {"a": {"tokens": [SECRET, "sha256:" + "0" * 64]}},
    },
}
CONDITION = {"type": "Ready", "status": "True", "reason": "A", "message": "b"}
STATUSES = {
    "pool": {
        "observedGeneration": 1,
        "phase": "Active",
        "nodes": [{"name": "a", "reason": "Kept", "message": "b", "gpus": 1}],
        "conditions": [CONDITION],
    },
    "workload": {"observedGeneration": 1, "selector": "a=b", "stableSpec": SHARED},
}
# Values that pass a field's pattern, which random damage seldom does.
EXTREMES = {
    "1m30s": ("1s", "1h", "0.9999999999s", "9" * 31 + "h"),
    "20m": ("24h", "1.0001s", "1000000000ns"),
    "4Gi": ("1Mi", "1024Ti", "1048576.5", "9" * 30 + "Pi"),
    "1500m": ("0", "9999999m", "0.001"),
    "62.5": ("0", "0.001", "100"),
    "2027-03-01T00:00": ("2000-01-01T00:00", "2027-02-30T00:00"),
    "2027-03-04T12:00": ("2999-12-31T23:59", "2027-03-28T02:30"),
    "Europe/Oslo": ("Pacific/Apia", "Etc/GMT-14", "Factory", "Australia/Lord_Howe"),
    "24:00": ("00:00", "19:29", "19:31"),
}


def files(document, *more):
    samples = [yaml.safe_dump(document).encode(), json.dumps(document).encode() * 2, *more]
    return edited(samples) | damaged([document]).map(lambda each: json.dumps(each).encode())


@st.composite
def specs(draw):
    text = json.dumps(SPECS)
    for usual, others in EXTREMES.items():
        text = text.replace(f'"{usual}"', f'"{draw(st.sampled_from((usual, *others)))}"')
    return draw(damaged([json.loads(text)], keep_types=draw(st.booleans())))


@settings(max_examples=50)
@given(files(LIST, ALIASED))
def test_validate_gives_a_verdict_in_short_printable_lines(data):
    result = CliRunner().invoke(validate, ["-"], data, catch_exceptions=False)
    assert result.exit_code == any(line.startswith("error: ") for line in result.stderr.split("\n"))
    assert all(line.isprintable() and len(line) < 2000 for line in result.output.split("\n"))


@settings(max_examples=50)
@given(files(OVERLAY), st.sampled_from([b"", json.dumps(OVERLAY).encode()]))
def test_an_overlay_gives_settings_or_one_line_without_a_token(data, earlier):
    readers = (
        lambda overlay: read_settings(overlay, "operator", OperatorSettings),
        lambda overlay: read_settings(overlay, "gateway", Settings),
        read_config,
    )
    errors = []
    with tempfile.TemporaryDirectory() as folder, structlog.testing.capture_logs():
        Path(folder, "a.yaml").write_bytes(earlier)
        Path(folder, "b.yaml").write_bytes(data)
        try:
            overlay = load_overlay(Path(folder))
        except UserError as error:
            errors, readers = [str(error)], ()
    for read in readers:
        try:
            read(overlay)
        except UserError as error:
            errors.append(str(error))
    # An edit can move the token into a key, and errors do name keys.
    moved = SECRET.encode() in data and f'{{"a": {{"tokens": ["{SECRET}"'.encode() not in data
    for error in errors:
        assert error.startswith(folder) and error.isprintable() and len(error) < 20_000
        assert moved or SECRET not in error


@settings(max_examples=40)
@given(specs(), damaged([STATUSES]))
def test_a_resource_has_a_problem_or_can_be_carried_out(written, statuses):
    readers = {"pool": read_pool, "workload": read_workload, "profile": read_profile}
    pool, workload, profile = records = [
        read(CustomObject(Meta("a"), written.get(name), statuses.get(name)))
        for name, read in readers.items()
    ]
    for record, kind in zip(records, (POOL, WORKLOAD, PROFILE), strict=True):
        assert record.problem.isprintable() and len(record.problem) < 10_000
        if not record.problem:  # as a hub sends it, and as status keeps it
            again = unstructure(structure(unstructure(record.spec), kind.spec))
            assert again == unstructure(record.spec)
        if kind.status:
            with suppress(Invalid):
                status = structure(record.status, kind.status)
                assert structure(unstructure(status), kind.status) == status
    until = opening(pool.spec.schedule, NOW).until
    assert until is None or until > NOW
    with suppress(Invalid):
        resolved = resolve("a", workload.spec, {"a": profile})
        if isinstance(size := Sizer().size(resolved, pool, NODE), Size):
            start = Start("a", resolved, pool, NODE.name, size, until and until.timestamp())
            pod = json.loads(json.dumps(borrower_manifest(start, NOW.timestamp()), allow_nan=False))
            for amounts in pod["spec"]["containers"][0]["resources"].values():
                assert max(map(units.parse_quantity, amounts.values())) < units.MAX_QUANTITY


@settings(max_examples=60)
@given(damaged([{"pool": OF_POOL, "workload": OF_WORKLOAD}], keep_types=True))
def test_templates_are_refused_or_give_the_planned_pod_with_gpus_for_the_engine_only(written):
    pool = read_pool(CustomObject(Meta("a", "ours"), {"podTemplate": written.get("pool")}))
    spec = {"model": "a", "podTemplate": written.get("workload")}
    workload = read_workload(CustomObject(Meta("a"), spec))
    assert all(each.problem.isprintable() for each in (pool, workload))
    with suppress(Invalid):
        resolved = resolve("a", workload.spec, {})
        if not isinstance(size := Sizer().size(resolved, pool, NODE), Size):
            assert str(size.cause).isprintable()
            return
        pod = borrower_manifest(Start("a", resolved, pool, NODE.name, size, None), NOW.timestamp())
        shape = read_admitted(pod, "ours").shape
        assert attrs.evolve(shape, node_affinity=size.shape.node_affinity) == size.shape
        assert all(
            Requirement("metadata.name", "In", (NODE.name,)) in t for t in shape.node_affinity
        )
        assert "ephemeral-storage" not in shape.requests and shape.requests[NVIDIA_GPU] == 1
        for each in pod["spec"].get("initContainers", ()):
            assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in each["env"]


@given(edited_text(["1.5Gi", "+12e-3", "500m", "1h2m3.5s", "10us", "[::1]:80", "a:65535"]))
def test_a_unit_or_an_address_is_read_within_bounds_or_refused(text):
    with suppress(ValueError):
        amount, thousandths = units.parse_quantity(text), units.parse_quantity(text, 1000)
        assert text.isascii() and 0 <= amount <= thousandths <= units.MAX_QUANTITY
        assert thousandths == units.MAX_QUANTITY or amount == -(-thousandths // 1000)
    try:
        seconds = units.parse_duration(text)
    except ValueError:
        seconds = 0
    assert units.format_time(NOW.timestamp() + seconds) >= "2027"
    assert math.isclose(units.parse_duration(units.format_duration(seconds)), seconds, abs_tol=1e-3)
    try:
        address = Address.parse(text)
    except ValueError:
        return
    assert 0 <= address.port < 65536 and Address.parse(str(address)) == address
    assert address.host.encode("idna").decode() == address.host  # as the socket will encode it
