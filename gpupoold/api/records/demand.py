"""A tenant's need for room, in the one form that every scheduler's dialect is turned into."""

import attrs

from gpupoold.api.records import Shape


@attrs.frozen
class Together:
    """Members for which this is equal must be on nodes that have one value of a label."""

    key: str
    name: str = ""
    beside: str = ""  # a node that one of them already has


@attrs.frozen
class PodSet:
    """Pods of one shape."""

    shape: Shape
    count: int = 1
    whole_node: bool = False  # they can use a node only once no borrower is on it
    shares_cards: bool = False  # with other fractions, under KAI
    together: Together | None = None


@attrs.frozen
class Demand:
    """Pods that must all fit at once, or not at all."""

    key: str  # lasts as long as the wait, from a queued job through to its pods
    name: str  # for people, such as "pod team/train-0"
    family: str  # shared by siblings
    members: tuple[PodSet, ...]
    urgent: bool = False  # its scheduler has refused it and will not preempt for it
    nominated: str = ""  # the node that its scheduler is clearing for its one pod
    priority: int = 0
    linger: float = 0  # seconds that its room stays unlent if it goes without binding

    @property
    def size(self) -> int:
        return sum(members.count for members in self.members)
