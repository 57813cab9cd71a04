"""Runs each scenario and the suggestion on one history."""

from collections.abc import Sequence
from functools import partial

import attrs

from gpupoold.history.records import History
from gpupoold.policy.settings import OperatorSettings
from gpupoold.reports.records import Simulation, Suggestion
from gpupoold.simulator.cluster import Delays
from gpupoold.simulator.idle_timeline import idle_timeline
from gpupoold.simulator.processes import Progress, side_by_side
from gpupoold.simulator.replay import replay
from gpupoold.simulator.scenario import Scenario
from gpupoold.simulator.suggestion import Advice, advise, judge, with_advice


def simulate(
    history: History,
    scenarios: Sequence[Scenario],
    settings: OperatorSettings,
    delays: Delays,
    *,
    timezone: str,
    gpu_hour_price: float | None,
    progress: Progress,
) -> Simulation:
    first, notes = scenarios[0], [*history.notes]
    spans = first.nodes_of(history)
    advice = _advice(attrs.evolve(history, nodes=spans), first, delays, timezone)
    suggested = with_advice(first, advice) if advice else None
    if suggested and suggested.pools == first.pools:
        notes.append("The history suggests no other cooldown, reserve or windows.")
        suggested = None
    every = [*scenarios, suggested] if suggested else scenarios
    runs = side_by_side([partial(replay, history, s, settings, delays) for s in every], progress)
    outcomes, suggestion = runs[: len(scenarios)], None
    if advice and suggested:
        suggestion = Suggestion(advice.spec, advice.reasons, runs[-1], *judge(runs[0], runs[-1]))
    return Simulation(
        source=history.source,
        start=history.start,
        end=history.end,
        timezone=timezone,
        nodes=len({n.name for n, _, _ in spans if first.resource_of(n) in n.allocatable}),
        jobs=len(history.jobs),
        start_time=delays.start,
        drain_time=delays.drain,
        gpu_hour_price=gpu_hour_price,
        outcomes=outcomes,
        suggestion=suggestion,
        notes=notes,
    )


def _advice(history: History, scenario: Scenario, delays: Delays, timezone: str) -> Advice | None:
    """From the nodes that could be lent, on average, and the jobs that may have been on them."""
    spans = [span for span in history.nodes if span.node.ready and not span.node.cordoned]
    if any(job.node for job in history.jobs):
        spans = [span for span in spans if scenario.selects(span.node)]
    names = {"", *(span.node.name for span in spans)}
    gpu_seconds = sum(
        node.allocatable.get(scenario.resource_of(node), 0)
        * (min(end, history.end) - max(start, history.start))
        for node, start, end in spans
    )
    gpus = round(gpu_seconds / (history.end - history.start))
    history = attrs.evolve(history, jobs=[job for job in history.jobs if job.node in names])
    # Blackouts are in the zone of the windows, and must not move.
    dated = (pool.spec.schedule for pool in scenario.pools if pool.spec.schedule.blackouts)
    timezone = next((each.timezone for each in dated), timezone)
    timeline = idle_timeline(history, gpus)
    return advise(timeline, delays.start, timezone, len(scenario.pools))
