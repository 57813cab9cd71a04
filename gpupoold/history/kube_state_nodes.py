"""Puts nodes together from kube-state-metrics' series."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import attrs

from gpupoold.api.names import HOSTNAME, LEND_LABEL
from gpupoold.api.records import Node, Taint
from gpupoold.history.records import NodeSpan
from gpupoold.history.runs import Reader, Run, by, latest
from gpupoold.policy.cards import hardware_labels
from gpupoold.settings.errors import UserError

ALLOCATABLE = "kube_node_status_allocatable"

# The commonest of those for which a node is skipped.
_SKIPPING = (
    LEND_LABEL,
    "nvidia.com/gpu.sharing-strategy",
    "cloud.google.com/gke-gpu-sharing-strategy",
)
_MAX_PODS = 110  # the kubelet's default

_Runs = Mapping[tuple[str, ...], list[Run]]  # by the values of some labels


@attrs.frozen
class _Past:
    """What the series say of one node. The keys lack its name."""

    name: str
    gpus: _Runs
    sizes: _Runs
    labels: _Runs
    taints: _Runs
    cordoned: _Runs
    unready: _Runs


def sanitized(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_]", "_", name)


def any_of(resources: Iterable[str]) -> str:
    return f'resource=~"{"|".join(sorted(map(sanitized, resources)))}"'


def _label_name(key: str) -> str:
    return "label_" + re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", sanitized(key)).lower()


async def read_nodes(
    reader: Reader, resources: Collection[str], label_keys: Collection[str]
) -> tuple[list[NodeSpan], list[str]]:
    """The nodes that have any of the resources, and notes."""
    select = reader.prometheus.select
    offered = select(ALLOCATABLE, any_of(resources))
    gpus = await reader.runs(f"max by (node, resource) ({offered})", by("node", "resource"))
    if not gpus:
        wanted = " or ".join(sorted(resources)) or "a resource that the pools lend"
        raise UserError(f"{reader.prometheus.source} knows of no node with {wanted}")
    others = select(ALLOCATABLE, 'resource=~"cpu|memory|pods"')
    sizes = await reader.peaks(
        lambda time: (
            f"max by (node, resource) (max_over_time({others}{time}))"
            f" and on (node) max_over_time({offered}{time})"
        ),
        by("node", "resource"),
    )

    async def read(series: str, *names: str) -> _Runs:
        query = f"group by ({', '.join(('node', *names))}) ({series}) and on (node) {offered}"
        return await reader.runs(query, by("node", *names))

    hardware = (key for resource in resources for key in hardware_labels(resource))
    keys = sorted({*label_keys, *hardware, *_SKIPPING})
    labels = await read(select("kube_node_labels"), *map(_label_name, keys))
    taints = await read(select("kube_node_spec_taint"), "key", "effect", "value")
    cordoned = await read(f"{select('kube_node_spec_unschedulable')} == 1")
    ready = select("kube_node_status_condition", 'condition="Ready"', 'status="true"')
    unready = await read(f"{ready} == 0")

    kinds = [_by_node(each) for each in (gpus, sizes, labels, taints, cordoned, unready)]
    names = {sanitized(each): each for each in resources}
    spans = [
        span
        for node in sorted(kinds[0])
        for span in _spans(_Past(node, *(kind.get(node, {}) for kind in kinds)), names, keys)
    ]
    return spans, _notes(spans, resources, label_keys)


def _by_node(runs: _Runs) -> dict[str, dict[tuple[str, ...], list[Run]]]:
    found: defaultdict[str, dict[tuple[str, ...], list[Run]]] = defaultdict(dict)
    for key, each in runs.items():
        found[key[0]][key[1:]] = each
    return found


def _spans(past: _Past, resources: Mapping[str, str], keys: Sequence[str]) -> Iterator[NodeSpan]:
    kinds = past.gpus, past.labels, past.taints, past.cordoned, past.unready
    times = {t for kind in kinds for runs in kind.values() for run in runs for t in run[:2]}
    span = None
    for start, end in pairwise(sorted(times)):
        if not (node := _node_at(start, past, resources, keys)):
            continue
        if span and (span.end, span.node) == (start, node):
            span = span._replace(end=end)
            continue
        if span:
            yield span
        span = NodeSpan(node, start, end)
    if span:
        yield span


def _node_at(
    time: float, past: _Past, resources: Mapping[str, str], keys: Sequence[str]
) -> Node | None:
    def holding(kind: _Runs) -> dict[tuple[str, ...], float]:
        runs = ((key, latest(each, time)) for key, each in kind.items())
        return {key: run.value for key, run in runs if run.start <= time < run.end}

    if not (gpus := holding(past.gpus)):
        return None
    allocatable = {"pods": _MAX_PODS}
    for (name,), runs in past.sizes.items():
        allocatable[name] = round(latest(runs, time).value * (1000 if name == "cpu" else 1))
    allocatable |= {resources[name]: round(count) for (name,), count in gpus.items() if count}
    labels = {HOSTNAME: past.name}
    for values in holding(past.labels):
        labels |= {key: value for key, value in zip(keys, values, strict=True) if value}
    return Node(
        past.name,
        allocatable,
        labels,
        taints=tuple(Taint(*each) for each in sorted(holding(past.taints))),
        ready=not holding(past.unready),
        cordoned=bool(holding(past.cordoned)),
    )


def _notes(
    spans: Sequence[NodeSpan], resources: Collection[str], label_keys: Collection[str]
) -> list[str]:
    notes = []
    known = {key for span in spans for key in span.node.labels}
    flag = "kube-state-metrics exports only those in its --metric-labels-allowlist"
    if lacking := ",".join(sorted(set(label_keys) - known)):
        notes.append(
            f"Pools select on labels that no node has in Prometheus: {flag}, "
            f"such as nodes=[{lacking}]. To do without them, take them out of the pool file."
        )
    elif known == {HOSTNAME}:
        notes.append(f"Prometheus has no labels that tell the nodes' cards: {flag}.")
    if mixed := {s.node.name for s in spans if len(s.node.allocatable.keys() & resources) > 1}:
        notes.append(
            f"On the nodes that offer several of the pools' resources ({len(mixed)}), "
            "a pod's requests for them are added up and not told apart."
        )
    return notes
