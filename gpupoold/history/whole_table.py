"""Makes a history of a table's jobs, and the nodes that are said to go with them."""

from collections.abc import Sequence

from gpupoold.api.records import Node
from gpupoold.history.records import History, Job, NodeSpan
from gpupoold.history.sheet import listed
from gpupoold.reports.hours import DAY

_LONG_TAIL = 0.2  # of the history


def history_of(
    source: str, jobs: Sequence[Job], notes: Sequence[str], nodes: Sequence[Node]
) -> History:
    """It lasts from the first start until the last end."""
    start, end = jobs[0].start, max(job.start + job.duration for job in jobs)
    if (tail := end - jobs[-1].start) > max(DAY, _LONG_TAIL * (end - start)):
        warning = (
            f"No job starts in the last {tail / DAY:.1f} days. If the table was cut off there,"
            " those days are less idle than they seem."
        )
        notes = [*notes, warning]
    if unusable := [node.name for node in nodes if node.cordoned or not node.ready]:
        warning = "Cordoned or not ready in --nodes, and so unused throughout the history"
        notes = [*notes, f"{warning}: {listed(unusable)}."]
    return History(source, start, end, jobs, [*map(NodeSpan, nodes)], notes)
