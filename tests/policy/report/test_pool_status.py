from tests.support.world import World


def test_a_pool_whose_nodes_an_older_one_has_says_so():
    status = World(a=4).pool("first").pool("second").settle().statuses["second"]
    said = {each.type: (each.status, each.reason, each.message) for each in status.conditions}
    message = "1 of the selected nodes belong to the older pool first"
    assert said["NodesOwned"] == ("False", "Overlap", message)
    assert said["Lending"] == ("False", "NoGPUs", message)
    assert [(note.name, note.reason) for note in status.nodes] == [("a", "OtherPool")]


def test_gpus_kept_for_a_tenant_are_not_counted_towards_the_reserve():
    world = World(a=4).pool(capacity={"reserveGPUs": 2}).tenant("job", 2).settle()
    (lending,) = (each for each in world.statuses["pool"].conditions if each.type == "Lending")
    assert lending.reason == "Reserve"
