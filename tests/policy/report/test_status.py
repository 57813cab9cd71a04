from gpupoold.policy.report.status import pool_status
from tests.support.world import World


def test_a_pool_whose_nodes_an_older_one_has_says_so():
    snapshot = World(a=4).pool("first").pool("second").snapshot()
    view = snapshot.inventory.pools["second"]
    status = pool_status(snapshot, view, borrowers=0, unplaced={}, tenants=(), forbidden=[])
    said = {each.type: (each.status, each.reason, each.message) for each in status.conditions}
    message = "1 of the selected nodes belong to the older pool first"
    assert said["NodesOwned"] == ("False", "Overlap", message)
    assert said["Lending"] == ("False", "NoGPUs", message)
    assert [(note.name, note.reason) for note in status.nodes] == [("a", "OtherPool")]
