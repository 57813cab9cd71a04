"""What a dry run tells people at its end, as of which time, and what admission says."""

import asyncio
import json
import signal
import socket
import sys
from subprocess import PIPE

import pytest
from click.testing import CliRunner

from gpupoold.api.names import QoS
from gpupoold.cli.main import main
from gpupoold.controller.dry_run.admission import Result, read_refusal
from gpupoold.controller.dry_run.quota import overruns
from gpupoold.kube.client import ApiError, path_of
from gpupoold.sandbox.daemon import ANY_PORT
from tests.controller.test_odd_objects import webhook
from tests.support import NAMESPACE, eventually, namespace, node, pool, tenant, workload
from tests.support.chart import OPERATOR
from tests.support.templates import template

NIGHTS = {
    "mode": "scheduled",
    "timezone": "Asia/Tokyo",
    "windows": [{"start": "18:00", "end": "08:00"}],
}
DRY_RUN = ("run", "--dry-run", "--http-address", ANY_PORT)


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def summary(cluster, tmp_path):
    """Runs to the end on the given objects, and checks that the log is JSON and no pod is left."""

    async def run(*flags, objects=None):
        file = tmp_path / "objects.yaml"
        file.write_text("\n---\n".join(map(json.dumps, objects or [pool(), workload("chat", 4)])))
        result = await cluster.cli(*DRY_RUN, "--once", "-f", file, *flags)
        assert result.returncode == 0, result.stderr
        assert all(json.loads(line)["event"] for line in result.stderr.splitlines())
        assert await cluster.items("v1", "Pod", NAMESPACE) == []
        return "\n".join(squeezed(result.stdout))

    return run


async def until_refused(cluster, manifest):
    """Admission's caches lag behind a write."""

    async def is_refused():
        path = path_of("v1", "pods", NAMESPACE)
        try:
            await cluster.client.call("POST", path, manifest, query={"dryRun": "All"})
        except ApiError:
            return True

    await eventually(is_refused)


async def test_the_summary_says_what_is_lent_and_why_the_rest_is_not(cluster, summary):
    await cluster.create(node("a", 8), node("b", 4, unschedulable=True))
    await cluster.running(await cluster.create(tenant("job", 2)))
    objects = [pool(capacity={"maxGPUs": 4}), workload("chat", 3), workload("big", 1, gpus=16)]
    text = await summary(objects=objects)
    assert "Would lend 3 of 10 idle GPUs, out of 12." in text
    assert "Would lend:\nPOOL WORKLOAD GPUS NODES\npool chat 3 a(3)" in text
    assert "pool 4 b skipped: cordoned" in text
    assert "pool 3 a workload big: needs 16 cards" in text
    assert "Would have drained: nothing" in text
    assert "Admitted pool chat" in text


async def test_a_pool_in_a_file_is_paused_by_a_label_as_it_would_be_once_applied(cluster, summary):
    await cluster.create(node("a", 2))
    paused = pool()
    paused["metadata"]["labels"] = {"gpupoold.dev/paused": "true"}
    assert "Would lend 0 of 2 idle GPUs" in await summary(objects=[paused])


async def test_ctrl_c_ends_it_with_what_was_drained_and_the_log_stays_json(cluster):
    async def logged(event, times):
        while times:
            times -= json.loads(await child.stderr.readline())["event"] == event

    await cluster.create(node("a", 4), pool(), workload("chat", 4))
    command = "-m", "gpupoold", *DRY_RUN, "--kubeconfig", cluster.plane.kubeconfig
    child = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE, stderr=PIPE)
    try:
        await logged("would lend", 4)
        await cluster.create(tenant("job", 3, nodeName="a"))
        await logged("would drain", 3)
    finally:
        child.send_signal(signal.SIGINT)
        out, err = await child.communicate()
    assert child.returncode == 0
    assert all(map(json.loads, err.splitlines()))
    lines = squeezed(out.decode())
    assert "Would lend 1 of 1 idle GPUs, out of 4." in lines
    assert any(line.startswith("Over the run: at most 4 at once") for line in lines)
    assert any(line.startswith("TenantReclaim 3 chat on a: ") for line in lines)


async def test_where_both_streams_are_one_log_the_summary_is_a_line_of_it(cluster):
    await cluster.create(node("a", 2), pool(), workload("chat", 2))
    operator = await cluster.operator("--dry-run")
    await eventually(lambda: len(operator.lines("would lend")), 2)
    verdicts = ["Admitted", "Unknown"]  # the chart lets it create pods, but not list quotas
    await eventually(lambda: [line["result"] for line in operator.lines("admission")], verdicts)
    assert await operator.stop() == 0
    *_, last = map(json.loads, operator.output.splitlines())
    assert last["event"] == "summary" and "Would lend 2 of 2 idle GPUs" in last["text"]


async def test_schedules_are_judged_as_of_a_time_in_the_pools_own_zone(cluster, summary):
    await cluster.create(node("a", 2))
    objects = [pool(schedule=NIGHTS)]
    night = await summary("--at", "2020-03-02 22:00", objects=objects)
    assert "as of Mon 2020-03-02 22:00 Asia/Tokyo" in night
    assert "Would lend 2 of 2" in night and "closes Tue 2020-03-03 08:00 Asia/Tokyo" in night
    day = await summary("--at", "2040-03-05T03:00Z", objects=objects)
    assert "Would lend 0 of 2" in day and "opens Mon 2040-03-05 18:00 Asia/Tokyo" in day
    assert "Admission: not asked" in day


async def test_a_time_needs_a_zone_if_the_pools_have_several(cluster):
    await cluster.create(pool(schedule=NIGHTS), pool("b", schedule=NIGHTS | {"timezone": "UTC"}))
    result = await cluster.cli(*DRY_RUN, "--at", "22:00")
    assert result.returncode == 1
    assert (
        result.stderr == "error: --at needs a zone, since the pools have several: Asia/Tokyo, UTC\n"
    )


@pytest.mark.parametrize(
    ("flags", "status", "error"),
    [
        (["--at", "22:00"], 1, "--at needs --dry-run"),
        (["--once"], 1, "--once needs --dry-run"),
        (["--dry-run", "--at", "soon"], 2, "'soon' is not a time: write a time such as"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, status, error, tmp_path):
    (empty := tmp_path / "config").touch()
    result = CliRunner().invoke(main, ["run", "--kubeconfig", str(empty), *flags])
    assert result.exit_code == status and error in result.stderr


async def test_pod_security_is_heard_even_before_the_priority_classes_exist(cluster, summary):
    await cluster.create(node("a", 4))
    await cluster.client.delete(
        path_of("scheduling.k8s.io/v1", "priorityclasses", name=QoS.MEDIUM.priority_class)
    )
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch(namespace(NAMESPACE), metadata={"labels": labels})
    await until_refused(cluster, tenant("probe", 0, namespace=NAMESPACE))

    plain = await summary()
    assert "Admitted pool chat asked without PriorityClass gpupoold-medium" in plain
    assert "admission would stop" not in plain
    cached = await summary(objects=[pool(cache={"enabled": True})])
    assert "but admission would stop borrowers" in cached
    assert "Refused pool any" in cached and "violates PodSecurity" in cached


async def test_a_missing_namespace_is_no_fault(cluster, summary):
    await cluster.create(node("a", 4))
    text = await summary("-n", "not-yet")
    assert "Would lend 4 of 4 idle GPUs, out of 4." in text
    assert "Unknown pool chat namespace not-yet does not exist, as is usual before" in text


async def test_without_the_right_to_create_pods_it_does_not_ask_and_says_so(cluster, summary):
    await cluster.create(node("a", 4))
    text = await summary("-n", "default", "--kubeconfig", await cluster.kubeconfig_of(OPERATOR))
    assert "Unknown pool chat asking needs the right to create pods in default" in text
    assert cluster.operator_writes(resource="pods") == []


async def test_a_quota_is_checked_for_one_borrower_and_for_all(cluster, summary):
    hard = {"requests.nvidia.com/gpu": "3"}
    metadata = {"name": "gpus", "namespace": NAMESPACE}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata}
    await cluster.create(node("a", 8), quota | {"spec": {"hard": hard}})
    status = {"hard": hard, "used": {"requests.nvidia.com/gpu": "1"}}  # its controller's work
    path = path_of("v1", "resourcequotas", NAMESPACE, "gpus/status")
    await cluster.client.patch(path, {"status": status})
    await until_refused(cluster, tenant("probe", 4, namespace=NAMESPACE))

    text = await summary(objects=[pool(), workload("chat", 4), workload("big", 1, gpus=4)])
    assert "Refused pool big" in text and "exceeded quota: gpus" in text
    assert "limits requests.nvidia.com/gpu to 3, which leaves room for about 2 of 4" in text
    assert (await cluster.get(quota))["status"] == status


async def test_a_template_is_asked_about_and_its_env_from_is_checked(cluster, summary):
    await cluster.create(node("a", 8))
    source = template({"envFrom": [{"secretRef": {"name": "store"}}]})
    unknown = template(runtimeClassName="boxed")
    chat, boxed = workload(podTemplate=source), workload("boxed", podTemplate=unknown)
    text = await summary(objects=[pool(), chat, boxed])
    assert "there is no Secret 'store'" in text and 'RuntimeClass "boxed" not found' in text


async def test_a_webhook_that_is_down_is_named(cluster, summary):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        hook = {
            "name": "policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://127.0.0.1:{closed.getsockname()[1]}/"},
            "rules": [rule | {"operations": ["CREATE"]}],
        }
        kind = "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration"
        configuration = {"apiVersion": kind[0], "kind": kind[1], "metadata": {"name": "down"}}
        await cluster.create(node("a", 4), configuration | {"webhooks": [hook]})
        await until_refused(cluster, tenant("probe", 0, namespace=NAMESPACE))
        text = await summary()
    assert 'Refused pool chat Internal error occurred: failed calling webhook "policy.ex' in text


@pytest.mark.parametrize(
    ("path", "value", "result", "detail"),
    [
        ("/spec/schedulingGates", [{"name": "kueue.x-k8s.io/admission"}], "Gated", "gate kueue"),
        ("/metadata/annotations", {"team": "x"}, "Altered", "the pod's annotations"),
        ("/metadata/ownerReferences", [], "Altered", "the pod's owner"),
        ("/spec/nodeSelector", {"team": "x"}, "Altered", "the pod's node selector"),
        ("/spec/dnsPolicy", "Default", "Admitted", ""),
    ],
)
async def test_what_a_webhook_makes_of_the_pod_is_told(
    cluster, summary, path, value, result, detail
):
    await cluster.create(node("a", 4))
    async with webhook(cluster, [{"op": "add", "path": path, "value": value}]):
        text = await summary()
    assert f"{result} pool chat" in text and detail in text


@pytest.mark.parametrize(
    ("status", "message", "result"),
    [
        (409, 'admission webhook "a" denied the request: no', Result.REFUSED),
        (422, "ValidatingAdmissionPolicy 'a' denied request", Result.REFUSED),
        (400, 'admission webhook "a" does not support dry run', Result.UNKNOWN),
        (429, "Too many requests", Result.UNKNOWN),
        (0, "connection refused", Result.UNKNOWN),
    ],
)
def test_only_admissions_own_answer_is_a_refusal(status, message, result):
    assert read_refusal(ApiError(status, message), NAMESPACE) == (result, message)


def of_class(operator, *values):
    match = {"scopeName": "PriorityClass", "operator": operator, "values": values}
    return {"scopeSelector": {"matchExpressions": [match]}}


@pytest.mark.parametrize(
    ("hard", "spec", "room"),
    [
        ({"pods": "4", "cpu": "8", "limits.memory": "4Gi", "secrets": "0"}, {}, None),
        ({"cpu": "7500m"}, {}, 3),
        ({"limits.memory": "2Gi"}, {"scopes": ["NotTerminating"]}, 2),
        ({"pods": "1"}, {"scopes": ["Terminating"]}, None),
        ({"pods": "1"}, {"scopes": ["BestEffort"]}, None),
        ({"count/pods": "1"}, of_class("In", "gpupoold-low"), 1),
        ({"pods": "1"}, of_class("NotIn", "gpupoold-low"), None),
        ({"pods": "1"}, of_class("DoesNotExist"), None),
    ],
)
def test_a_quota_counts_the_borrowers_in_its_scope(hard, spec, room):
    resources = {"requests": {"cpu": "2"}, "limits": {"memory": "1Gi"}}
    pod = {"priorityClassName": "gpupoold-low", "containers": [{"resources": resources}]}
    quota = {"metadata": {"name": "q"}, "spec": spec, "status": {"hard": hard}}
    found = [each.partition("about ")[2] for each in overruns(quota, [(pod, 4)])]
    assert found == ([] if room is None else [f"{room} of 4 borrowers"])


@pytest.mark.parametrize(
    ("hard", "room"), [({"cpu": "13"}, 2), ({"limits.cpu": "9"}, 1), ({"hugepages-2Mi": "6Mi"}, 3)]
)
def test_a_quota_counts_init_containers_sidecars_and_overhead(hard, room):
    def asks(cpu, **more):
        return {"resources": {kind: {"cpu": cpu, **more} for kind in ("requests", "limits")}}

    pod = {
        "initContainers": [asks("1") | {"restartPolicy": "Always"}, asks("4")],
        "containers": [asks("2", **{"hugepages-2Mi": "2Mi"})],
        "overhead": {"cpu": "1"},
    }
    quota = {"metadata": {"name": "q"}, "status": {"hard": hard}}
    (found,) = overruns(quota, [(pod, 4)])
    assert found.endswith(f"about {room} of 4 borrowers")
