"""A waiting tenant, and the states that it goes through."""

import math
from enum import Enum, auto

import attrs

from gpupoold.api.records.demand import Demand
from gpupoold.policy.state.ledger import Placement

MOST_LOSSES, _PAUSE = 20, 0.1


class State(Enum):
    UNDECIDED = auto()  # its demand is new or has changed, and its scheduler may yet act
    RESERVED = auto()  # a search found it room, or its scheduler nominated a node
    UNUSED = auto()  # that room has stood free so long that other tenants may count on it
    UNSCHEDULABLE = auto()  # it would not fit with every borrower gone
    BEHIND = auto()  # the jobs ahead of it will use up its quota, or must be admitted first
    BACKING_OFF = auto()  # it or another tenant of its owner did not use a drain
    UNHEARD = auto()  # it or another of its owner fitted, and their scheduler never said a word
    SET_ASIDE = auto()  # a decision for it raised an exception
    GONE = auto()  # it was bound or gave up; a queued job's room is kept in case it is back


_CHANGED = {State.UNDECIDED, State.RESERVED, State.SET_ASIDE}  # after a change of its demand
_SEARCHED = {
    State.RESERVED,
    State.UNSCHEDULABLE,
    State.BEHIND,
    State.BACKING_OFF,
    State.UNHEARD,
}
TRANSITIONS = {
    State.UNDECIDED: _CHANGED | _SEARCHED | {State.GONE},
    State.RESERVED: _CHANGED | _SEARCHED | {State.GONE, State.UNUSED},
    State.UNUSED: _CHANGED | _SEARCHED | {State.GONE},
    State.UNSCHEDULABLE: _CHANGED | _SEARCHED | {State.GONE},
    State.BEHIND: _CHANGED | _SEARCHED | {State.GONE},
    State.BACKING_OFF: _CHANGED | _SEARCHED | {State.GONE},
    State.UNHEARD: _CHANGED | _SEARCHED | {State.GONE},
    State.SET_ASIDE: _CHANGED | _SEARCHED | {State.GONE},
    State.GONE: _CHANGED,
}


@attrs.define
class Round:
    tries: int = 3  # that are left
    repeats: int = 3  # likewise, of tries whose room another tenant takes
    last_try: float = -math.inf
    cleared_by: float = -math.inf  # the first look that may find all the other room free


@attrs.define(eq=False)
class WaitingTenant:
    demand: Demand
    since: float
    patient_until: float  # its scheduler has until then to act, or a GONE tenant to come back
    state: State = State.UNDECIDED
    placement: Placement = attrs.Factory(dict)
    drained_for: bool = False  # it has waited behind a borrower
    free_since: float | None = None  # when the last of its room became free
    ignored_since: float | None = None  # the same, if it needed no drain and has had no verdict
    held_since: float | None = None  # its wait since then is ours, if it ends in a drain
    backoff_until: float = 0
    losses: int = 0  # of its room, in quick succession
    lost_at: float = 0
    tried: set[str] = attrs.Factory(set)  # nodes that had room for it in vain
    other_room: Placement = attrs.Factory(dict)  # cleared too, since it left its own room unused
    round: Round | None = None  # of tries for that, while one is under way
    rounds: int = 0  # that it has had
    moves: int = 0  # to other room that needed no drain
    evaluations: int = 0  # steps that have gone into its claims' selectors

    def retry_after_loss(self, now: float) -> float:
        """When to search again. Tenants that keep taking each other's room must not stop others."""
        self.losses = self.losses + 1 if now < self.lost_at + 2 * _PAUSE else 1
        self.lost_at = now
        return now if self.losses < MOST_LOSSES else now + _PAUSE

    def move_to(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{self.demand.name} cannot go from {self.state} to {state}")
        self.state = state
