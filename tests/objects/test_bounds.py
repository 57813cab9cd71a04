import pytest

from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import Feed, read

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def names(count):
    return [f"n{index}" for index in range(count)]


def avoiding(nodes, terms=1):
    rule = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": names(nodes)}
    terms = [{"matchExpressions": [rule]}] * terms
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def ports(count):
    return {"containers": [{"ports": [{"hostPort": 1 + index} for index in range(count)]}]}


@pytest.mark.parametrize(
    ("field", "make", "most"),
    [
        ("metadata.labels", lambda n: {"labels": dict.fromkeys(names(n), "")}, 1000),
        ("spec.nodeSelector", lambda n: {"nodeSelector": dict.fromkeys(names(n), "")}, 256),
        ("spec.tolerations", lambda n: {"tolerations": [{"key": "k"}] * n}, 256),
        ("spec.containers.ports", ports, 256),
        ("spec.affinity.nodeAffinity", avoiding, 10_000),
        ("spec.affinity.nodeAffinity", lambda n: avoiding(1, n), 128),
        (
            "spec.affinity.podAntiAffinity",
            lambda n: {"affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": "k"}] * n}}},
            256,
        ),
        (
            "spec.affinity.podAffinity",
            lambda n: {"affinity": {"podAffinity": {REQUIRED: [{"namespaces": names(n)}]}}},
            10_000,
        ),
    ],
)
def test_a_pod_is_judged_without_a_field_that_is_too_long(field, make, most):
    assert read(o.pod("a", 1, **make(most))).ignored == ""
    made = o.pod("a", 1, **make(most + 1))
    assert read(made).ignored == f"{field} is too long"
    assert len(repr(Feed(made).only)) < 1000


def test_a_long_annotation_is_not_kept():
    pod = read(o.pod("a", 1, nodeName="n", notes={"pod-group-name": "x" * 318}))
    assert (pod.annotations, pod.ignored) == (
        {},
        "annotation pod-group-name: longer than 317 characters",
    )


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (o.fusion_pod("a", notes={"vram-request": "1e70"}), "vram-request is over 1Pi"),
        (o.pod("a", overhead=dict.fromkeys(names(64), "1")), "over 64 kinds of resource"),
        (k.kueue_workload("a", 1, o.pod_spec(1, **avoiding(10_001))), "nodeAffinity is too long"),
        (o.volcano_job("a", **dict.fromkeys(names(33), (1, {}))), r"<= 32 - at `\$.spec.tasks`"),
        (o.kai_group("a", 1, subGroups=[{}] * 1001), "<= 1000"),
    ],
)
def test_an_object_that_makes_no_sense_is_refused_with_the_cause(made, cause):
    with pytest.raises((ValueError, OverflowError), match=cause):
        read(made)


def test_an_index_that_another_pod_selects_on_does_not_break_up_a_gang():
    term = {"topologyKey": "k", "labelSelector": {"matchLabels": {"index": "0"}}}
    shy = o.pod("shy", 0, nodeName="a", affinity={"podAntiAffinity": {REQUIRED: [term]}})
    gang = [o.coscheduling_pod("g", n, 1) for n in range(40)]
    for index, pod in enumerate(gang):
        pod["metadata"]["labels"]["index"] = str(index)
    demand = Feed(shy, o.coscheduling_group("g", 40), *gang).only
    assert [each.count for each in demand.pod_sets] == [40]


def test_a_pod_whose_labels_are_left_out_needs_no_pod_with_those_labels():
    near = {"podAffinity": {REQUIRED: [{"topologyKey": "k", "labelSelector": {}}]}}
    pod = read(o.pod("a", 1, labels=dict.fromkeys(names(1001), ""), affinity=near))
    assert pod.shape.affinity == ()


@pytest.mark.parametrize(("pods", "demands"), [(32, 1), (33, 33)])
def test_a_gang_of_too_many_kinds_of_pod_is_served_pod_by_pod(pods, demands):
    gang = [o.coscheduling_pod("g", n, 1, cpu=f"{n + 1}m") for n in range(pods)]
    feed = Feed(o.coscheduling_group("g", pods), *gang[1:])
    assert feed.summary == []
    feed.put(gang[0])
    assert len(feed.summary) == demands
