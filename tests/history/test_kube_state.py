"""Series as kube-state-metrics 2 spells them, read back from a real Prometheus."""

import random

import pytest

from gpupoold.api.records import Node, Taint
from gpupoold.history.kube_state import read_history
from gpupoold.history.records import Job
from gpupoold.settings.errors import UserError
from tests.support.prometheus import DAY, HOUR, MINUTE, T0, running_prometheus

GPU = "nvidia.com/gpu"
GIB = 1 << 30
UNITS = {"cpu": "core", "memory": "byte"}


class Exporter:
    """One process of kube-state-metrics, from `start` until `end`."""

    def __init__(self, store, start=0, end=2 * HOUR, **target):
        self.store, self.start, self.end = store, start, end
        self.target = {"job": "kube-state-metrics", "instance": "10.0.0.1:8080", **target}
        self.pod("dns", "", 0, DAY, containers=[{"cpu": 0.1}])

    def add(self, name, start=0, end=DAY, value=1, **labels):
        if (start := max(start, self.start)) < (end := min(end, self.end)):
            self.store.add(name, start, end, value, **self.target, **labels)

    def amounts(self, name, start, end, amounts, **labels):
        for resource, amount in amounts.items():
            unit = UNITS.get(resource, "integer")
            self.add(name, start, end, amount, resource=resource, unit=unit, **labels)

    def node(self, name, start=0, end=DAY, gpus=8):
        amounts = {"cpu": 63.5, "memory": 512 * GIB, "pods": 58}
        amounts |= {"nvidia_com_gpu": gpus} if gpus else {}
        self.amounts("kube_node_status_allocatable", start, end, amounts, node=name)
        return self

    def pod(self, name, node, start, end, gpus=1, *, containers=(), init=(), **facts):
        """It is created at `created`, bound at `start`, finished at `end`, and then `deleted`."""
        created, deleted = facts.get("created", start), facts.get("deleted", end)
        pod = {"namespace": "ml", "pod": name, "uid": facts.get("uid", f"{name}-{start}")}
        kinds = {"container": containers or [{"nvidia_com_gpu": gpus}], "init_container": init}
        for kind, listed in kinds.items():
            metric = f"kube_pod_{kind}_resource_requests"
            for index, amounts in enumerate(listed):
                labels = {**pod, "container": f"{kind}-{index}"}
                self.amounts(metric, created, start, amounts, **labels)
                self.amounts(metric, start, deleted, amounts, node=node, **labels)
        phases = {"Pending": (created, start), "Running": (start, end), "Succeeded": (end, deleted)}
        for phase, (first, last) in phases.items():
            holds = lambda at, first=first, last=last: first <= at < last  # noqa: E731
            self.add("kube_pod_status_phase", created, deleted, holds, phase=phase, **pod)
        self.add("kube_pod_owner", created, deleted, owner_kind=facts.get("owner", "Job"), **pod)


async def read(store, *label_keys, selector=None, resources=(GPU,), since=2 * DAY):
    done = []
    async with store.client(selector) as prometheus:
        history = await read_history(prometheus, since, resources, done.append, label_keys)
    assert done == sorted(done) and done[-1] > 0.9
    return history


def jobs(history):
    """In minutes."""
    return [((j.start - T0) / 60, j.duration / 60, j.gpus, j.node) for j in history.jobs]


def spans(history):
    return [
        (each.node.name, (each.start - T0) / 60, (each.end - T0) / 60) for each in history.nodes
    ]


async def test_a_job_is_a_tenants_pod_from_its_binding_until_it_has_finished(store):
    exporter = Exporter(store).node("a").node("plain", gpus=0)
    main, helper = {"nvidia_com_gpu": 2, "cpu": 8, "memory": GIB}, {"nvidia_com_gpu": 1, "cpu": 0.5}
    init = [{"nvidia_com_gpu": 2, "memory": 4 * GIB}, {"nvidia_com_gpu": 2}]
    times = {"created": 0, "deleted": 2 * HOUR}
    exporter.pod("train", "a", 600, 1800, containers=[main, helper], init=init, **times)
    exporter.pod("warm-up", "a", 2400, 3000, containers=[{"cpu": 1}], init=init)
    exporter.pod("no-gpu", "a", 0, HOUR, gpus=0)
    exporter.pod("borrower", "a", 0, HOUR, owner="GPUPool")
    exporter.pod("never-bound", "a", DAY, DAY, created=0)

    history = await read(store)

    assert history.jobs == [
        Job(T0 + 600, 1200, 3, "a", 8500, 4 * GIB),
        Job(T0 + 2400, 600, 2, "a", 1000, 4 * GIB),
    ]
    assert (history.source, history.start, history.end) == (store.url, T0, T0 + 2 * HOUR)
    allocatable = {"cpu": 63500, "memory": 512 * GIB, "pods": 58, GPU: 8}
    node = Node("a", allocatable, {"kubernetes.io/hostname": "a"})
    assert history.nodes == [(node, T0, T0 + 2 * HOUR)]
    begins, ends, labels = history.notes
    assert "later than was asked for" in begins and "The data ends at" in ends
    assert "--metric-labels-allowlist" in labels


async def test_replicas_restarts_and_reused_names_add_nothing(store):
    for exporter in (
        Exporter(store, 0, HOUR, instance="a", helm_sh_chart="1"),
        Exporter(store, 0, HOUR, instance="b", helm_sh_chart="1", prometheus_replica="1"),
        # It takes three minutes to come back, under a new name for its cluster.
        Exporter(store, HOUR + 180, instance="c", helm_sh_chart="2", cluster="new"),
    ):
        exporter.node("a").pod("long", "a", 600, 6000, 4)
        exporter.pod("set-0", "a", 0, 600, deleted=1200)
        exporter.pod("set-0", "a", 1200, 1800)
        exporter.pod("set-0", "a", 1800, 2400)

    history = await read(store)

    assert jobs(history) == [(0, 10, 1, "a"), (10, 90, 4, "a"), (20, 10, 1, "a"), (30, 10, 1, "a")]
    assert spans(history) == [("a", 0, 120)]
    assert not any("gap" in note for note in history.notes)


async def test_a_gap_has_neither_nodes_nor_jobs_and_a_pod_ends_with_its_node(store):
    exporter = Exporter(store).node("a").node("gone", end=600)
    exporter.pod("long", "a", 0, 6000)
    exporter.pod("orphan", "gone", 0, 900)
    store.lose(1800, HOUR)

    history = await read(store)

    assert spans(history) == [("a", 0, 30), ("a", 60, 120), ("gone", 0, 10)]
    assert jobs(history) == [(0, 10, 1, "gone"), (0, 30, 1, "a"), (60, 40, 1, "a")]
    assert any("has a gap of 30m from" in note for note in history.notes)


async def test_a_node_changes_with_its_labels_taints_cordon_readiness_and_cards(store):
    exporter = Exporter(store).node("a", end=6000).node("a", 6000, gpus=7)
    labels = {"label_nvidia_com_gpu_product": "NVIDIA-L4", "label_example_com_gpu_tier": "low"}
    exporter.add("kube_node_labels", 0, 600, node="a", label_unread="1", **labels)
    exporter.add("kube_node_labels", 600, 1200, node="a", label_unread="2", **labels)
    exporter.add("kube_node_labels", 1200, node="a", label_gpupoold_dev_lend="false")
    exporter.add("kube_node_spec_taint", 1800, 2400, node="a", key=GPU, effect="NoSchedule")
    exporter.add("kube_node_spec_unschedulable", value=lambda at: 3000 <= at < 3600, node="a")
    for status, holds in (("true", False), ("unknown", True)):
        value = lambda at, holds=holds: (4200 <= at < 4800) == holds  # noqa: E731
        facts = {"node": "a", "condition": "Ready", "status": status}
        exporter.add("kube_node_status_condition", value=value, **facts)

    history = await read(store, "example.com/gpuTier", "zone")

    nodes = {(start - T0) / 60: node for node, start, _ in history.nodes}
    assert list(nodes) == [0, 20, 30, 40, 50, 60, 70, 80, 100]
    assert nodes[0].labels == {
        "kubernetes.io/hostname": "a",
        "nvidia.com/gpu.product": "NVIDIA-L4",
        "example.com/gpuTier": "low",
    }
    assert nodes[20].labels == {"kubernetes.io/hostname": "a", "gpupoold.dev/lend": "false"}
    assert nodes[30].taints == (Taint(GPU, "NoSchedule"),)
    assert nodes[50].cordoned and not nodes[70].ready and nodes[100].allocatable[GPU] == 7
    assert nodes[20] == nodes[40] == nodes[60] == nodes[80]
    assert any("nodes=[zone]" in note for note in history.notes)
    assert any("No pod held nvidia.com/gpu" in note for note in history.notes)


@pytest.mark.parametrize("label", ["k8s_cluster_name", "site"])
async def test_several_clusters_are_refused_until_one_is_chosen(store, label):
    for name, gpus in (("east", 1), ("west", 2)):
        Exporter(store, **{label: name}).node("a").pod("train", "a", 0, 600, gpus)

    with pytest.raises(UserError, match=f"""--prometheus-selector '{label}="west"'"""):
        await read(store)
    assert jobs(await read(store, selector=f'{{{label}="west"}}')) == [(0, 10, 2, "a")]
    with pytest.raises(UserError, match=f'no series that matches {label}="north" of kube_node'):
        await read(store, selector=f'{label}="north"')


async def test_what_would_give_a_wrong_history_is_refused(store):
    Exporter(store, cluster="amd").node("a")
    store.add("kube_node_status_allocatable", 0, HOUR, node="a", resource="cpu", cluster="nodes")
    Exporter(store, cluster="relabelled", exported_pod="train").node("a")

    for cluster, cause in {
        "amd": "knows of no node with amd.com/gpu",
        "nodes": "but no kube_pod_container_resource_requests",
        "relabelled": "honor_labels: true",
    }.items():
        with pytest.raises(UserError, match=cause):
            await read(store, selector=f'cluster="{cluster}"', resources=["amd.com/gpu"])


async def test_pieces_are_halved_until_the_server_takes_them_and_their_seams_leave_no_trace():
    draw, expected = random.Random(1), []
    async with running_prometheus("/under/here", **{"query.max-samples": 2500}) as store:
        exporter = Exporter(store, end=14 * HOUR)
        for node in "abcd":
            exporter.node(node)
            start = 0
            while (start := start + draw.randrange(30)) < 700:
                length, gpus = draw.randrange(1, 140), draw.randrange(1, 9)
                amounts = {"nvidia_com_gpu": gpus, "cpu": length}
                end = (start + length) * MINUTE
                exporter.pod(node, node, start * MINUTE, end, containers=[amounts])
                expected.append(
                    Job(T0 + start * MINUTE, length * MINUTE, gpus, node, length * 1000)
                )
                start += length

        history = await read(store)

        async with store.client() as prometheus:
            with pytest.raises(UserError, match=r"422.*too many samples"):
                await prometheus.read("kube_node_status_allocatable", T0, T0 + 6 * HOUR, 60)
    assert history.jobs == sorted(expected)
    assert spans(history) == [(node, 0, 840) for node in "abcd"]
