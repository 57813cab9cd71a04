"""Reads a cluster's history from kube-state-metrics' series.

Each query takes the maximum over all labels but the object's own, so that replicas and restarts
of kube-state-metrics count once.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from gpupoold.history.coverage import find_coverage, warnings_of
from gpupoold.history.kube_state_nodes import ALLOCATABLE, any_of, read_nodes
from gpupoold.history.prometheus import Prometheus
from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.history.runs import STEP, Reader, Run, by, clipped, joined, latest
from gpupoold.settings.errors import UserError

_REQUESTS = "kube_pod_container_resource_requests"
_INIT_REQUESTS = "kube_pod_init_container_resource_requests"
_PHASE = "kube_pod_status_phase"
_OWNER = "kube_pod_owner"
_POD = "namespace, pod, uid"
_QUERIES = 8  # two for pods, and six for nodes


async def read_history(
    prometheus: Prometheus,
    since: float,
    resources: Collection[str],
    progress: Callable[[float], None],
    label_keys: Collection[str] = (),
) -> History:
    """`resources` are those that the pools lend, and `label_keys` the labels they select on."""
    nodes = prometheus.select(ALLOCATABLE, 'resource="cpu"')
    reader, _, notes = await find_coverage(
        prometheus,
        f"group without (node, exported_node) ({nodes})",
        since,
        progress,
        _QUERIES,
        f"{ALLOCATABLE}; it must scrape kube-state-metrics",
    )
    notes = [*notes, *await _check_pod_series(reader)]
    spans, node_notes = await read_nodes(reader, resources, label_keys)
    jobs = await _read_jobs(reader, resources, spans)
    if not jobs:
        notes.append(
            f"No pod held {' or '.join(sorted(resources))}. "
            "Check that kube-state-metrics sees every namespace."
        )
    notes += *node_notes, *warnings_of(prometheus)
    return History(prometheus.source, reader.start, reader.end, jobs, spans, notes)


async def _check_pod_series(reader: Reader) -> list[str]:
    """Without these, every GPU would look idle, or finished pods would look busy."""
    prometheus, last = reader.prometheus, reader.end - STEP
    for metric in (_REQUESTS, _PHASE, _OWNER):
        query = f"topk(1, last_over_time({prometheus.select(metric)}[10m]))"
        labels = [labels for labels, _ in await prometheus.read(query, last, last, STEP)]
        if not labels and metric == _OWNER:
            return [f"Prometheus has no {_OWNER}, so any borrowers count as tenants."]
        if not labels:
            raise UserError(f"{prometheus.source} has kube-state-metrics' nodes, but no {metric}")
        if labels[0].keys() & {"exported_pod", "exported_node"}:
            raise UserError(
                f"{prometheus.source} has replaced the labels of {metric} with its target's; "
                "scrape kube-state-metrics with honor_labels: true"
            )
    return []


async def _read_jobs(
    reader: Reader, resources: Collection[str], nodes: Sequence[NodeSpan]
) -> list[Job]:
    select = reader.prometheus.select
    gpus, bound = any_of(resources), 'node!=""'
    ended = select(_PHASE, 'phase=~"Succeeded|Failed"')
    borrowers = select(_OWNER, 'owner_kind="GPUPool"')
    requests = _of_pods(lambda metric: select(metric, gpus, bound))
    held = await reader.runs(
        f"sum by ({_POD}, node) ({requests}) > 0"
        f" unless on ({_POD}) {ended} == 1 unless on ({_POD}) {borrowers}",
        by("namespace", "pod", "uid", "node"),
    )

    def sizes_over(time: str) -> str:
        def peak(metric: str, resources: str = 'resource=~"cpu|memory"') -> str:
            return f"max_over_time({select(metric, resources, bound)}{time})"

        with_gpus = f"{peak(_REQUESTS, gpus)} or {peak(_INIT_REQUESTS, gpus)}"
        return (
            f"{_of_pods(peak)} and on ({_POD}) ({with_gpus})"
            f" unless on ({_POD}) max_over_time({borrowers}{time})"
        )

    sizes = await reader.peaks(sizes_over, by("namespace", "pod", "uid", "node", "resource"))

    def size(pod: tuple[str, ...], resource: str, time: float) -> float:
        runs = sizes.get((*pod, resource))
        return latest(runs, time).value if runs else 0

    present = _presence(nodes)
    return sorted(
        Job(
            start,
            end - start,
            round(count),
            pod[-1],
            round(size(pod, "cpu", start) * 1000),
            round(size(pod, "memory", start)),
        )
        for pod, runs in held.items()
        for run in runs
        # A pod outlives its deleted node for a while.
        for start, end, count in clipped(run, present.get(pod[-1], ()))
    )


def _of_pods(requests: Callable[[str], str]) -> str:
    """What each pod asks for: its containers together, or its largest init container."""
    key = f"{_POD}, node, resource"
    containers, init = (
        f"max by ({key}, container) ({requests(metric)})" for metric in (_REQUESTS, _INIT_REQUESTS)
    )
    return f"max by ({key}) (sum by ({key}) ({containers}) or {init})"


def _presence(nodes: Sequence[NodeSpan]) -> Mapping[str, list[Run]]:
    runs = defaultdict(list)
    for node, start, end in nodes:
        runs[node.name].append(Run(start, end))
    return {name: joined(each) for name, each in runs.items()}
