"""One run of a history, from its first job until its last has ended."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.policy.settings import OperatorSettings
from gpupoold.reports.records import Outcome
from gpupoold.simulator.cluster import Cluster, Delays
from gpupoold.simulator.scenario import Scenario


class Run(NamedTuple):
    outcome: Outcome
    end: float  # later than the history's, if jobs had to wait


def replay(
    history: History,
    scenario: Scenario,
    settings: OperatorSettings,
    delays: Delays,
    progress: Callable[[float], None] = lambda done: None,
) -> Run:
    spans = [span._replace(node=scenario.adopt(span.node)) for span in history.nodes]
    nodes = {span.node.name: span.node for span in spans}
    cluster = Cluster(scenario, settings, delays, [*nodes.values()], history.start)
    _plan_nodes(cluster, spans, history.end)
    too_large = []
    for number, job in enumerate(history.jobs):
        if cluster.scheduler.pods_of(job):
            cluster.at(job.start, partial(cluster.submit, job))
            cluster.run_before(job.start)
            progress(number / len(history.jobs))
        else:
            too_large.append(job)
    cluster.run_before(history.end)
    cluster.go_to(history.end)
    while cluster.running:
        cluster.go_to(cluster.next_event)
    tally = cluster.tally
    outcome = Outcome(
        scenario.name,
        tally.gpu_hours(),
        tally.unlent(),
        tally.starts.total(),
        tally.reclaims,
        tally.added_wait(),
        [*tally.timeline()],
        [*scenario.warnings, *_about_jobs(cluster, too_large), *_about_lending(cluster, scenario)],
    )
    return Run(outcome, cluster.now)


def _plan_nodes(cluster: Cluster, spans: Sequence[NodeSpan], until: float) -> None:
    starts = {(span.node.name, span.start) for span in spans}
    for node, start, end in spans:
        cluster.at(start, partial(cluster.set_node, node.name, node))
        if end < until and (node.name, end) not in starts:
            cluster.at(end, partial(cluster.set_node, node.name, None))


def _about_jobs(cluster: Cluster, too_large: Sequence[Job]) -> Iterator[str]:
    if too_large:
        most = max(job.gpus for job in too_large)
        yield (
            f"Jobs left out, since they would not fit even an empty cluster: {len(too_large):,}."
            f" The largest has {most:,} GPUs. Are the nodes right?"
        )
    if queued := cluster.scheduler.queued:
        yield f"Jobs that never found a node to run on: {queued:,}."
    if queued := cluster.tally.queued:
        yield (
            f"Jobs that queued because other jobs held their room: {queued:,}."
            " That is no part of the added wait."
        )


def _about_lending(cluster: Cluster, scenario: Scenario) -> Iterator[str]:
    tally = cluster.tally
    for name, pool in cluster.core.observed.inventory.pools.items():
        if not pool.allocatable:
            yield f"Pool {name} has no node with {pool.spec.resource} by the end of the history."
    for name in (each.name for each in scenario.workloads):
        if not tally.starts[name] and (cause := tally.unplaced.get(name)):
            yield f"Workload {name} never got a GPU: {cause}."
