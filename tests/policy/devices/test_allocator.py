from collections import Counter
from itertools import combinations, product

from hypothesis import given
from hypothesis import strategies as st

from gpupoold.api.records.devices import DeviceKind, SliceDevice
from gpupoold.policy.devices.allocator import Allocator, Ask
from gpupoold.policy.devices.node import NodeDevices, each_of

SIZE = 6
COUNTERS = {("card", "a"): 2, ("card", "b"): 1}
SETS = st.integers(0, 2**SIZE - 1)
WAYS = st.lists(
    st.lists(st.builds(Ask, st.integers(1, 2), SETS), max_size=2).map(tuple), max_size=3
)
CONSUMES = st.dictionaries(st.sampled_from(sorted(COUNTERS)), st.integers(1, 2))


def node_with(consumes):
    devices = [SliceDevice(str(n), DeviceKind("d"), consumes=c) for n, c in enumerate(consumes)]
    return NodeDevices(devices, COUNTERS)


def by_trying_all(node, claims, available):
    held = [each.consumes for each in node.among(node.all & ~available)]
    for ways in product(*claims):
        asks = [ask for way in ways for ask in way]
        for picked in product(
            *(combinations(each_of(a.among & available), a.amount) for a in asks)
        ):
            bits = [bit for group in picked for bit in group]
            own = [next(node.among(bit)).consumes for bit in bits]
            used = sum(map(Counter, [*held, *own]), Counter())
            within = all(used[name] <= COUNTERS[name] for each in own for name in each)
            if within and len(set(bits)) == len(bits):
                return True
    return False


@given(
    st.lists(WAYS.map(tuple), min_size=1, max_size=2),
    st.integers(1, 2),
    SETS.map(lambda taken: 2**SIZE - 1 & ~(taken & taken >> 1)),
    st.just([{}] * SIZE) | st.lists(CONSUMES, min_size=SIZE, max_size=SIZE),
)
def test_it_agrees_with_trying_every_allocation(claims, pods, available, consumes):
    node, claims = node_with(consumes), (*claims[:1] * pods, *claims[1:])
    assert Allocator().fits(node, claims, available) == by_trying_all(node, claims, available)


def test_it_gives_up_on_a_hard_one_and_still_answers_plain_ones():
    node, allocator = node_with([{}] * 40), Allocator(steps=100)
    choices = tuple(((Ask(1, 1 << n),), (Ask(1, 1 << n + 20),)) for n in range(15))
    clash = ((Ask(1, 1 << 39),), (Ask(1, 1 << 38),))
    assert allocator.fits(node, (*choices, clash, clash, clash), node.all) is None
    assert allocator.fits(node, (((Ask(8, 255),),),), node.all) is True
