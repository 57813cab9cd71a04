import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpupoold.api.resources.pool import GPUPool
from gpupoold.cli.main import main
from gpupoold.objects.files import read_declared
from gpupoold.settings.errors import UserError

POOL = """\
apiVersion: gpu.getlilac.com/v1alpha1
kind: GPUPool
metadata: {name: nights, namespace: lilac-system}
spec:
  nodeSelector: {nvidia.com/gpu.product: H200}
  capacity: {maxGPUs: 16, maxUtilizationPct: 80}
  schedule:
    mode: scheduled
    timezone: Europe/Lisbon
    windows:
      - {days: [mon, tue, wed, thu, fri], start: 18:00, end: 07:45}
      - {days: [sat, sun]}
  preemption: {gracePeriod: 45s, priority: tenant}
  workloads: {inference: true}
"""
WORKLOAD = """\
apiVersion: gpupoold.dev/v1alpha1
kind: InferenceWorkload
metadata: {name: chat}
spec: {model: org/model, profile: big, gpus: 2}
"""
PROFILE = """\
apiVersion: gpupoold.dev/v1alpha1
kind: InferenceProfile
metadata: {name: big}
spec: {allocations: [{gpus: 1, minVRAM: 80Gi}]}
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hf}\n"
AUTOSCALER = """\
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: by-load}
spec: {scaleTargetRef: {kind: InferenceWorkload, name: chat}}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def validate(*arguments, stdin=""):
    return CliRunner().invoke(main, ["validate", *arguments], stdin, catch_exceptions=False)


def test_each_contradiction_in_a_workload_is_an_error_of_its_own():
    workload = WORKLOAD.replace("profile: big", "args: [--port=1], env: [{name: POD_IP}]")
    (found,) = json.loads(validate("-o", "json", "-", stdin=workload).stdout)["objects"]
    assert [error["field"] for error in found["errors"]] == ["spec.args", "spec.env"]


def test_pools_that_tie_for_a_node_and_a_pause_with_an_unreadable_end_are_warned_of():
    paused = "name: days, annotations: {gpupoold.dev/paused: until monday}"
    other = POOL.replace("name: nights", paused)
    tied = validate("-", stdin=f"{POOL}---\n{other}")
    assert tied.exit_code == 0
    assert "GPUPool days: spec.precedence: is the same as that of pool nights" in tied.stderr
    assert "gpupoold.dev/paused: it has no end, since 'until monday' is not like" in tied.stderr
    assert "precedence" not in validate("-", stdin=f"{POOL}  precedence: 1\n---\n{other}").stderr
    assert "precedence" not in validate("-", stdin=f"{POOL}---\n{POOL}").stderr


def test_a_valid_pool_is_shown_as_a_week_with_a_warning_for_mondays_early_hours():
    Path("pool.yaml").write_text(POOL)
    result = validate("pool.yaml")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[:5] == [
        "pool.yaml: GPUPool nights is valid",
        "  Open 109 of 168 hours, Europe/Lisbon time (# open, + partly, . closed)",
        "       0     3     6     9     12    15    18    21    24",
        "  mon  ....................................############  18:00-24:00",
        "  tue  ###############+....................############  00:00-07:45, 18:00-24:00",
    ]
    assert result.stderr.startswith(
        "warning: pool.yaml: GPUPool nights: spec.schedule.windows: gap on Monday 00:00-07:45"
    )


@pytest.mark.parametrize(
    ("old", "new", "warnings"),
    [
        ("[mon, tue,", "[sun, mon, tue,", []),
        ("- {days: [sat, sun]}", "", []),
        ("sun]}", 'sun]}\n      - {days: [mon], start: "00:00", end: "07:45"}', []),
        ("start: 18:00, end: 07:45", "start: 00:00, end: 23:59", ["gap of 1 min"] * 5),
        ("mode: scheduled", "mode: always", ["so the windows do nothing"]),
        ("workloads: {inference: true}", "", ["lends nothing", "gap on Monday"]),
        ("preemption:", "cache: {capacity: 1Ti}\n  preemption:", ["cache.enabled", "gap on"]),
        ("preemption:", "prefetch: {leadTime: 1h}\n  preemption:", ["prefetch.enabled", "gap on"]),
    ],
)
def test_what_is_valid_but_doubtful_is_a_warning(old, new, warnings):
    result = validate("-", stdin=POOL.replace(old, new))
    assert result.exit_code == 0
    for line, warning in zip(result.stderr.splitlines(), warnings, strict=True):
        assert warning in line


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (POOL.replace("Lisbon", "Lisboa"), "GPUPool nights: spec.schedule.timezone: unknown time"),
        (POOL.replace("GPUPool", "GpuPool"), 'GpuPool nights: kind: must be GPUPool, not "GpuP'),
        (POOL.replace("getlilac", "lilac"), "GPUPool nights: apiVersion: must be gpu.getlilac"),
        (POOL.replace("kind: GPUPool\n", ""), "document 1: kind: is required"),
        (POOL.replace("name: nights, ", ""), "GPUPool: metadata.name: is required"),
        (f"{WORKLOAD}---\n{PROFILE}", "InferenceWorkload chat: spec.gpus: cannot be set beside"),
        (WORKLOAD.replace("profile: big", "args: [--port=1]"), "InferenceWorkload chat: spec.args"),
        ("just words", "document 1: must be a Kubernetes object"),
        ("a: [", "line 2: not valid YAML"),
        ("", "no GPUPool, InferenceWorkload or InferenceProfile found"),
        (SECRET, "no GPUPool, InferenceWorkload or InferenceProfile found"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_is_one_line_that_names_file_and_field(text, error):
    result = validate("-f", "-", stdin=text)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"error: <stdin>: {error}")
    assert result.stderr.count("\n") == 1


def test_an_autoscaler_needs_a_workload_that_sets_replicas():
    unset = WORKLOAD.replace(", profile: big", "")
    assert "spec.replicas: must be set" in validate("-", stdin=f"{unset}---\n{AUTOSCALER}").stderr
    with_replicas = unset.replace("gpus", "replicas")
    assert validate("-", stdin=f"{with_replicas}---\n{AUTOSCALER}").stderr == ""


def test_json_reports_on_every_object_of_every_file_even_after_a_bad_one():
    Path("all").mkdir()
    Path("all/a.yml").write_text(f"{SECRET}---\n{WORKLOAD}---\n{POOL}")
    Path("all/notes.txt").write_text("[")

    result = validate("-o", "json", "missing.yaml", "all")

    report = json.loads(result.stdout)
    assert (result.exit_code, report["valid"], result.stderr) == (1, False, "")
    assert [(each["file"], each["name"], each["result"]) for each in report["objects"]] == [
        ("missing.yaml", "", "invalid"),
        ("all/a.yml", "hf", "skipped"),
        ("all/a.yml", "chat", "valid"),
        ("all/a.yml", "nights", "valid"),
    ]
    assert report["objects"][2]["warnings"][0]["field"] == "spec.profile"
    assert report["objects"][3]["openHours"]["tue"] == ["00:00-07:45", "18:00-24:00"]


def test_no_file_is_a_usage_error():
    assert validate().exit_code == 2


def test_a_dry_run_gets_from_files_what_applying_them_would_leave():
    listed = {"apiVersion": "gpu.getlilac.com/v1alpha1", "kind": "GPUPool", "spec": {}}
    items = [listed | {"metadata": {"name": name}} for name in ("z", "a")]
    Path("list.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    Path("rest.yaml").write_text("---\n".join([SECRET, WORKLOAD, PROFILE, POOL, POOL]))

    found = read_declared([Path("list.json"), Path("rest.yaml")], "here")

    pools = sorted((each for each in found if isinstance(each, GPUPool)), key=lambda p: p.created)
    assert len({pool.created for pool in pools}) == 3
    assert [(pool.name, pool.namespace) for pool in pools] == [
        ("z", "here"),
        ("a", "here"),
        ("nights", "lilac-system"),
    ]
    assert [each.name for each in found if each not in pools] == ["chat", "big"]
    Path("rest.yaml").write_text(POOL.replace("45s", "45"))
    with pytest.raises(UserError, match=r"^rest\.yaml: GPUPool nights: spec\.preemption\.grace"):
        read_declared([Path("rest.yaml")], "here")


def test_a_file_of_too_many_objects_is_one_error_and_the_next_file_is_still_checked():
    Path("many.json").write_text("{}" * 20_001)
    result = validate("many.json", "-", stdin=PROFILE)
    assert result.stderr == "error: many.json: holds more than 20000 objects\n"
    assert result.stdout == "<stdin>: InferenceProfile big is valid\n"


@pytest.mark.parametrize(
    ("name", "shown"), [("line 2", "line 2"), ("a: a", "a: a"), ("a\nb", r"'a\nb'")]
)
def test_an_odd_file_name_is_shown_once_and_leaves_the_cause_whole(name, shown):
    Path(name).write_text("a: [")
    (line,) = validate(name).stderr.splitlines()
    assert line.startswith(f"error: {shown}: line 2: not valid YAML")


def test_a_no_break_space_that_hides_a_key_is_named():
    result = validate("-", stdin=PROFILE.replace("{name: big}", "\n  name:\xa0big"))
    assert "warning: <stdin>: line 4: a no-break space after a colon" in result.stderr
