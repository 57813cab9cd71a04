"""One run of a history, with one scenario."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.state.selection import requirements
from gpupoold.reports.records import Outcome
from gpupoold.simulator.cluster import Cluster, Delays
from gpupoold.simulator.scenario import Scenario, has_labels

_MANY = 0.1  # of the jobs; a few queue in any case, since they land on other nodes than they did


def replay(
    history: History,
    scenario: Scenario,
    settings: OperatorSettings,
    delays: Delays,
    progress: Callable[[float], None] = lambda done: None,
) -> Outcome:
    spans = scenario.nodes_of(history)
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
    tally = cluster.tally
    tally.advance(history.end)
    return Outcome(
        scenario.name,
        tally.gpu_hours(),
        tally.unlent(),
        tally.starts.total(),
        tally.reclaims,
        tally.added_wait(),
        [*tally.timeline()],
        [
            *scenario.warnings,
            *_about_jobs(cluster, history, too_large),
            *_about_lending(cluster, scenario),
            *_about_labels(history, scenario),
        ],
    )


def _plan_nodes(cluster: Cluster, spans: Sequence[NodeSpan], until: float) -> None:
    starts = {(span.node.name, span.start) for span in spans}
    for node, start, end in spans:
        cluster.at(start, partial(cluster.set_node, node.name, node))
        if end < until and (node.name, end) not in starts:
            cluster.at(end, partial(cluster.set_node, node.name, None))


def _about_jobs(cluster: Cluster, history: History, too_large: Sequence[Job]) -> Iterator[str]:
    if too_large:
        most = max(job.gpus for job in too_large)
        yield (
            f"Jobs left out, since they would not fit even an empty cluster: {len(too_large):,}."
            f" The largest has {most:,} GPUs. Are the nodes right?"
        )
    if (queued := cluster.tally.queued) > _MANY * len(history.jobs):
        yield (
            f"Jobs that queued behind other jobs, which is no part of the added wait: {queued:,}."
            " Are the nodes right?"
        )
    if queued := cluster.scheduler.queued:
        yield f"Jobs that were still queued at the end, and so count for nothing: {queued:,}."


def _about_labels(history: History, scenario: Scenario) -> Iterator[str]:
    if any(requirements((first := scenario.pools[0]).spec)) and not has_labels(history):
        yield f"No node has labels, so pool {first.name} is taken to select them all."


def _about_lending(cluster: Cluster, scenario: Scenario) -> Iterator[str]:
    tally = cluster.tally
    for name, pool in cluster.core.observed.inventory.pools.items():
        if not pool.allocatable:
            yield f"Pool {name} selects no node with {pool.spec.resource} at the history's end."
    for name in (each.name for each in scenario.workloads):
        if not tally.starts[name] and (cause := tally.unplaced.get(name)):
            yield f"Workload {name} never got a GPU: {cause}."
