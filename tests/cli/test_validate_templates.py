import json

import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from tests.support import pool, workload
from tests.support.templates import mounts, sidecar, template

HOST = template(volumes=[{"name": "host", "hostPath": {"path": "/mnt"}}])
PREFIX = "spec.podTemplate.spec."


def said(*manifests):
    """The errors and the warnings about the last of them."""
    text = json.dumps({"kind": "List", "items": manifests})
    last = json.loads(CliRunner().invoke(main, ["validate", "-ojson", "-"], text).stdout)[
        "objects"
    ][-1]
    return [
        [f"{each['field'].removeprefix(PREFIX)}: {each['message']}" for each in last[kind]]
        for kind in ("errors", "warnings")
    ]


def test_a_conflict_is_an_error_in_the_pool_that_a_workload_names_and_else_a_warning():
    conflict = [
        "containers[engine].volumeMounts[/a]: mounts volume host, which only the pool may mount"
        " (in pool pool)"
    ]
    ours, written = pool(podTemplate=HOST), template(mounts(host="/a"))
    assert said(ours, workload(podTemplate=written, pool="pool")) == [conflict, []]
    assert said(ours, workload(podTemplate=written)) == [[], conflict]
    errors, (warning,) = said(workload(podTemplate=written))
    assert not errors and "which no template defines (its pool is not among" in warning


@pytest.mark.parametrize(
    ("written", "level"),
    [
        (HOST, "privileged"),
        (template({"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}), "privileged"),
        (template(securityContext={"seccompProfile": {"type": "Unconfined"}}), "privileged"),
        (template({"securityContext": {"capabilities": {"add": ["CHOWN"]}}}), "baseline"),
        (template(securityContext={"runAsUser": 0}), "baseline"),
        (template(securityContext={"runAsUser": 1000, "fsGroup": 1000}), None),
    ],
)
def test_the_pod_security_level_that_a_template_needs_is_named(written, level):
    _, warnings = said(pool(podTemplate=written))
    assert [each.partition(" level ")[2].split()[0] for each in warnings] == [level] * bool(level)


@pytest.mark.parametrize(
    ("command", "warned"),
    [
        (["/bin/sleep", "infinity"], True),
        (["sh", "-c", "while true; do sync; sleep 9; done"], True),
        (["sh", "-c", "exec tail -f /dev/null"], True),
        (["sh", "-c", "trap 'exit 0' TERM; sleep infinity & wait"], False),
        (["sh", "-c", "sleep 1; exec agent"], False),
        (["agent"], False),
    ],
)
def test_a_sidecar_that_would_outstay_every_drain_is_warned_of(command, warned):
    written = template(initContainers=[sidecar("a", command=command)])
    _, warnings = said(workload(podTemplate=written))
    assert ["ignores SIGTERM" in each for each in warnings] == [True] * warned
