"""A waiting tenant, and the states that it goes through."""

from enum import Enum, auto

import attrs

from gpupoold.api.records.demand import Demand
from gpupoold.policy.state.ledger import Placement


class State(Enum):
    UNDECIDED = auto()  # its scheduler has the first word
    KEPT = auto()  # room is set aside for it
    UNUSED = auto()  # that room has stood free so long that other tenants may count on it
    UNSCHEDULABLE = auto()  # it would not fit with every borrower gone
    BACKING_OFF = auto()  # it or a sibling did not use a drain
    GONE = auto()  # it gave up, and may be back


@attrs.define(eq=False)
class WaitingTenant:
    demand: Demand
    since: float
    patient_until: float
    stage: State = State.UNDECIDED
    placement: Placement = attrs.Factory(dict)
    cost: bool = False  # it has waited behind a borrower
    free_since: float | None = None  # when the last of its room became free
    barred_until: float = 0
    tried: set[str] = attrs.Factory(set)  # nodes that were cleared for it in vain
