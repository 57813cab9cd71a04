import pytest

from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.schema.convert import structure
from gpupoold.policy.report.overlap import overlaps
from gpupoold.policy.state.selection import PRODUCT

AMD = {"resourceName": "amd.com/gpu"}
LENDS = {"workloads": {"inference": True}}


def has(key, value):
    return {"nodeSelector": {key: value}}


def team(operator, *values):
    return {"nodeExpressions": [{"key": "team", "operator": operator, "values": list(values)}]}


def warnings(*specs, namespaces="aa"):
    pools = [
        GPUPool(f"p{index}", namespaces[index], spec=structure(spec, PoolSpec))
        for index, spec in enumerate(specs)
    ]
    return [(pool.name, problem.field) for pool, problem in overlaps(pools)]


@pytest.mark.parametrize(
    ("one", "other", "warned"),
    [
        ({}, has("team", "vision"), True),
        ({}, has("team", "vision") | {"precedence": 1}, False),
        (has("zone", "a"), has("team", "vision"), True),
        (has("team", "nlp"), has("team", "vision"), False),
        (team("NotIn", "vision"), has("team", "vision"), False),
        (team("NotIn", "vision"), team("In", "vision", "nlp"), True),
        (team("NotIn", "vision"), team("Exists"), True),
        (team("NotIn", "vision"), team("DoesNotExist"), True),
        (team("Exists"), team("DoesNotExist"), False),
        (has(PRODUCT, "H100"), has(PRODUCT, "A100"), False),
        (has(PRODUCT, "H100"), has(PRODUCT, "NVIDIA-H100-PCIe"), True),
        (has(PRODUCT, "H100"), has(PRODUCT, "80GB"), True),
        (LENDS, LENDS | AMD, False),
        (has("team", "vision"), LENDS | AMD, True),
    ],
)
def test_pools_are_warned_of_if_a_node_can_be_in_both_and_precedence_ties(one, other, warned):
    assert warnings(one, other) == warnings(other, one) == [("p1", "spec.precedence")] * warned


def test_pools_of_two_namespaces_do_not_compete():
    assert warnings({}, {}, namespaces="ab") == []


def test_a_pool_that_can_select_no_node_is_warned_of():
    assert warnings(has("team", "nlp") | team("In", "vision")) == [("p0", "spec.nodeExpressions")]
