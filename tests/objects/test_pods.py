import copy

import pytest
from structlog.testing import capture_logs

from gpupoold.api.records import Borrower, Tenant
from tests.support import scheduler_objects as o
from tests.support.feed import read

OWNER = {"apiVersion": "gpu.getlilac.com/v1alpha1", "kind": "GPUPool", "name": "night", "uid": "p"}
LABELS = {
    "app.kubernetes.io/managed-by": "gpupoold",
    "gpupoold.dev/pool": "night",
    "gpupoold.dev/workload": "chat",
}
DELETED = {"deletionTimestamp": "2027-01-01T00:00:00Z"}


def borrower(meta=(), status=(), node="n", **spec):
    made = o.pod("chat-1", 2, nodeName=node, verdict="", labels=LABELS, **spec)
    made["spec"]["containers"][0]["ports"] = [{"name": "http", "containerPort": 8000}]
    made["metadata"] |= {
        "namespace": "lilac-system",
        "annotations": {"gpupoold.dev/node": "pinned"},
        "ownerReferences": [OWNER | {"controller": True}],
        **dict(meta),
    }
    made["status"] |= dict(status)
    return read(made)


def test_a_borrower_is_in_our_namespace_with_our_labels_and_a_pool_as_its_controller():
    found = borrower()
    assert isinstance(found, Borrower)
    assert (found.pool, found.workload, found.node, found.gpus) == ("night", "chat", "n", 2)


LOOKALIKES = {
    "in another namespace": {"namespace": "team"},
    "without an owner": {"ownerReferences": []},
    "owned, but not controlled, by a pool": {"ownerReferences": [OWNER]},
    "controlled by TensorFusion's GPUPool": {
        "ownerReferences": [OWNER | {"controller": True, "apiVersion": "tensor-fusion.ai/v1"}]
    },
    "controlled by something else": {
        "ownerReferences": [OWNER, OWNER | {"controller": True, "kind": "ReplicaSet"}]
    },
    "managed by someone else": {"labels": LABELS | {"app.kubernetes.io/managed-by": "Helm"}},
    **{
        f"without {key}": {"labels": {k: v for k, v in LABELS.items() if k != key}}
        for key in LABELS
    },
}


@pytest.mark.parametrize("meta", LOOKALIKES.values(), ids=LOOKALIKES)
def test_any_other_pod_is_a_tenant(meta):
    assert isinstance(borrower(meta), Tenant)


def test_a_pod_of_a_pool_and_of_our_priority_class_is_a_borrower_even_without_its_labels():
    found = borrower({"labels": {"team": "x"}}, priorityClassName="gpupoold-low")
    assert (type(found), found.workload) == (Borrower, "")
    assert isinstance(borrower({"ownerReferences": []}, priorityClassName="gpupoold-low"), Tenant)


@pytest.mark.parametrize(("name", "ours"), [("gpupoold-lowest", True), ("scavenger", False)])
def test_a_tenant_shows_whether_it_took_one_of_our_priority_classes(name, ours):
    assert read(o.pod("job", 1, nodeName="n", priorityClassName=name)).ranks_as_borrower is ours


@pytest.mark.parametrize("text", ["9" * 5000, "0001-01-01T00:00:00", "²"], ids=lambda t: t[:20])
def test_a_borrower_can_be_read_whatever_its_annotations_hold(text):
    notes = dict.fromkeys(("gpupoold.dev/grace-seconds", "gpupoold.dev/closes-at"), text)
    assert borrower({"annotations": notes}).asked_grace == 30


def test_an_unbound_borrower_counts_on_the_node_that_it_is_pinned_to():
    refused = {"conditions": [o.condition("PodScheduled", "False", "Unschedulable", "no room")]}
    found = borrower(status=refused, node="")
    assert (found.node, found.bound) == ("pinned", False)
    assert (found.unschedulable, found.error) == (True, "no room")


@pytest.mark.parametrize(
    ("ip", "address"), [("10.0.0.7", "10.0.0.7:8000"), ("fd::7", "[fd::7]:8000")]
)
def test_a_ready_borrower_has_an_address(ip, address):
    found = borrower(status={"podIP": ip, "conditions": [o.condition("Ready", "True", "")]})
    assert (found.ready, found.address) == (True, address)


@pytest.mark.parametrize(("deleted_with", "grace"), [(1, 30), (300, 300)])
def test_a_borrowers_grace_is_the_longest_that_the_kubelet_may_honour(deleted_with, grace):
    found = borrower(DELETED | {"deletionGracePeriodSeconds": deleted_with})
    assert (found.deleting, found.grace) == (True, grace)


@pytest.mark.parametrize(
    ("status", "reason", "expected"),
    [
        ("True", "PreemptionByScheduler", True),
        ("False", "PreemptionByScheduler", False),
        ("True", "EvictionByEvictionAPI", False),
    ],
)
def test_only_the_schedulers_mark_makes_a_victim(status, reason, expected):
    conditions = [o.condition("DisruptionTarget", status, reason)]
    assert borrower(status={"conditions": conditions}).preempted is expected


CRASH = {
    "terminated": {"exitCode": 1, "reason": "Error", "message": "Traceback\nCUDA out of memory\n"}
}


@pytest.mark.parametrize(
    ("container", "failed", "error"),
    [
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, False, ""),
        (
            {"state": {"waiting": {"reason": "ErrImagePull", "message": "429"}}},
            False,
            "ErrImagePull: 429",
        ),
        ({"lastState": CRASH, "restartCount": 1}, False, "exit code 1: CUDA out of memory"),
        ({"lastState": CRASH, "restartCount": 2}, True, "exit code 1: CUDA out of memory"),
        (
            {"lastState": CRASH, "state": {"waiting": {"reason": "CrashLoopBackOff"}}},
            True,
            "exit code 1: CUDA out of memory",
        ),
    ],
)
def test_a_borrower_says_what_is_wrong_with_its_engine(container, failed, error):
    found = borrower(status={"containerStatuses": [container]})
    assert (found.failed, found.error) == (failed, error)


LOOPING = {
    "lastState": CRASH,
    "restartCount": 5,
    "state": {"waiting": {"reason": "CrashLoopBackOff"}},
}
RUNNING = {"name": "engine", "ready": True, "state": {"running": {}}}


@pytest.mark.parametrize(
    ("reason", "ready"),
    [("ContainersNotReady", True), ("ReadinessGatesNotReady", False), ("", False)],
)
def test_a_sidecar_has_no_say_in_a_borrowers_health_or_address(reason, ready):
    proxy = {"name": "proxy", "ports": [{"name": "http", "containerPort": 15000}]}
    status = {
        "podIP": "10.0.0.1",
        "conditions": [o.condition("Ready", "False", reason)],
        "containerStatuses": [{"name": "proxy", **LOOPING}, RUNNING],
        "initContainerStatuses": [{"name": "logs", **LOOPING}],
    }
    engine = {"name": "engine", "ports": [{"name": "http", "containerPort": 8000}]}
    made = o.pod("chat-1", 2, nodeName="n", verdict="", labels=LABELS)
    made["spec"]["containers"] = [proxy, engine]
    made["metadata"] |= {
        "namespace": "lilac-system",
        "ownerReferences": [OWNER | {"controller": True}],
    }
    found = read(made | {"status": status})
    assert (found.address, found.failed, found.error) == ("10.0.0.1:8000", False, "")
    assert found.ready is ready


@pytest.mark.parametrize(
    ("fetch", "initialized", "error"),
    [
        (LOOPING, "False", "init container fetch: exit code 1: CUDA out of memory"),
        (LOOPING, "True", ""),
        (LOOPING | {"state": {"terminated": {"exitCode": 0}}}, "False", ""),
    ],
)
def test_an_init_container_counts_while_it_keeps_the_engine_from_starting(
    fetch, initialized, error
):
    status = {
        "conditions": [o.condition("Initialized", initialized, "")],
        "containerStatuses": [
            {"name": "engine", "state": {"waiting": {"reason": "PodInitializing"}}}
        ],
        "initContainerStatuses": [{"name": "fetch", **fetch}],
    }
    found = borrower(status=status)
    assert (found.failed, found.error) == (bool(error), error)


@pytest.mark.parametrize(
    ("node", "meta", "phase", "holds_or_waits"),
    [
        ("n", {}, "Running", True),
        ("n", DELETED, "Running", True),
        ("n", {}, "Succeeded", False),
        ("n", {}, "Failed", False),
        ("", {}, "Pending", True),
        ("", DELETED, "Pending", False),
    ],
)
def test_a_tenant_counts_while_it_holds_room_or_waits_for_it(node, meta, phase, holds_or_waits):
    made = o.pod("a", 1, nodeName=node)
    made["metadata"] |= meta
    made["status"]["phase"] = phase
    assert (read(made) is not None) is holds_or_waits


def test_a_tenant_that_reports_news_of_no_account_gives_the_same_record():
    made = o.pod("a", 1, notes={"example.com/heartbeat": "1"})
    later = copy.deepcopy(made)
    later["metadata"]["annotations"]["example.com/heartbeat"] = "2"
    later["status"]["conditions"][0]["message"] = "0/9 nodes are available"
    assert read(later) == read(made)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("gpu-fraction", text) for text in ("half", "0", "-0.5", "1.5", "nan", "1e-320", "")),
        *(("gpu-memory", text) for text in ("2Gi", "-1", "9" * 5000, "²")),
        ("gpu-fraction-num-devices", "0"),
        ("kueue.x-k8s.io/pod-group-total-count", "two"),
        ("tensor-fusion.ai/gpu-count", "1.5"),
        ("tensor-fusion.ai/vram-request", "lots"),
        *(
            ("yunikorn.apache.org/task-groups", text)
            for text in ("[{", "{}", "[{}]", '[{"minMember": -1}]', '[{"x":' + "[" * 100_000)
        ),
    ],
    ids=lambda text: text[:24],
)
def test_a_malformed_annotation_is_logged_once_and_the_pod_is_kept(key, text, request):
    made = o.pod(request.node.name, 1, notes={key: text, "pod-group-name": "job"})
    with capture_logs() as logged:
        first, second = read(made), read(made)
    assert first.annotations == second.annotations == {"pod-group-name": "job"}
    assert [(line["log_level"], line["annotation"]) for line in logged] == [("warning", key)]


@pytest.mark.parametrize(
    ("kind", "reason", "asked", "allocated", "counted"),
    [
        ("PodResizePending", "Deferred", 16, 8, 16),
        ("PodResizePending", "Infeasible", 300, 8, 8),
        ("PodResizeInProgress", "", 2, 2, 8),
        ("PodResizeInProgress", "", 16, 16, 16),
    ],
)
def test_a_tenant_in_mid_resize_counts_as_it_does_for_the_scheduler(
    kind, reason, asked, allocated, counted
):
    made = o.pod("job", 2, nodeName="n", verdict="")
    container = made["spec"]["containers"][0]
    container["name"] = "main"
    container["resources"]["requests"] = {"cpu": "1", "memory": f"{asked}Gi"}
    held = {
        "name": "main",
        "resources": {"requests": {"cpu": "1", "memory": "8Gi"}},
        "allocatedResources": {"cpu": "1", "memory": f"{allocated}Gi"},
    }
    made["status"] |= {
        "conditions": [{"type": kind, "status": "True", "reason": reason}],
        "containerStatuses": [held],
    }
    expected = {"pods": 1, "cpu": 1000, "memory": counted << 30, "nvidia.com/gpu": 2}
    assert (read(made).shape.requests, read(made).growing) == (expected, reason == "Deferred")
