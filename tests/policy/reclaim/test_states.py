import pytest

from gpupoold.policy.reclaim.states import TRANSITIONS, State, WaitingTenant
from tests.support.ledgers import demand, shape


def test_the_table_leads_to_and_from_every_state():
    assert set(TRANSITIONS) == set().union(*TRANSITIONS.values()) == set(State)


def test_only_reserved_room_can_go_unused():
    tenant = WaitingTenant(demand(shape(1)), since=0, patient_until=0)
    with pytest.raises(RuntimeError, match="cannot go from"):
        tenant.move_to(State.UNUSED)
    assert tenant.state is State.UNDECIDED
    tenant.move_to(State.RESERVED)
    tenant.move_to(State.UNUSED)
    assert tenant.state is State.UNUSED
