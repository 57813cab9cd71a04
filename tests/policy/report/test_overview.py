"""`status` counts for itself, and must arrive at the operator's figures."""

from hypothesis import example, given
from hypothesis import strategies as st

from gpupoold.api.schema.convert import unstructure
from gpupoold.policy.report.gpus import node_gpus
from gpupoold.policy.report.overview import node_facts, pool_facts
from tests.support.world import World

NODES = st.sampled_from("abc")
EVENTS = st.one_of(
    st.tuples(st.sampled_from(["runs", "leaves", "waits"]), NODES, st.integers(1, 2)),
    st.tuples(st.sampled_from(["rests", "cordoned"]), NODES, st.none()),
)
CAPACITIES = st.fixed_dictionaries(
    {}, optional={"maxGPUs": st.integers(0, 24), "reserveGPUs": st.integers(0, 8)}
)


def as_the_command_sees(world):
    """A process that has just started, and has only the cluster's objects."""
    observer = World()
    observer.core.stand_by()
    for record in (*world.nodes.values(), *world.tenants.values(), *world.ledger.borrowers()):
        observer.observe(None, record)
    observer.pools.update(world.pools)
    observer.change("pool", status=unstructure(world.statuses["pool"]))
    return observer.view().pools["pool"]


@example([("rests", "c", None)], {}, 2)
@example(
    [("leaves", "a", 2), ("waits", "a", 1), ("cordoned", "b", None), ("rests", "c", None)], {}, 0
)
@given(st.lists(EVENTS, max_size=4), CAPACITIES, st.integers(0, 24))
def test_every_figure_is_the_operators_own(events, capacity, replicas):
    world = World(a=8, b=8, c=8).pool(capacity=capacity, preemption={"cooldown": "1h"})
    world.workload("chat", replicas).settle()
    for index, (what, node, gpus) in enumerate(events):
        if what == "rests":
            world.ledger.rest(node, 300)
        elif what == "cordoned":
            world.node(node, 8, cordoned=True)
        else:
            world.tenant(f"job-{index}", gpus, node="" if what == "waits" else node).settle()
            if what == "leaves":
                world.remove(f"job-{index}")
        world.settle()

    pool, status = as_the_command_sees(world), unstructure(world.statuses["pool"])

    facts = pool_facts(pool)
    for column in ("phase", "gpus", "idle", "lent", "limit", "workloads"):
        assert facts[column] == status[column], column
    for name, node in pool.nodes.items():
        assert node_facts(pool, node)["gpus"] == node_gpus(world.view().pools["pool"].nodes[name])
