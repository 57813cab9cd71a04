"""The cluster's PriorityClasses, and which of them a new borrower takes."""

from collections import Counter

from gpupoold.api.names import QoS
from gpupoold.api.priority_classes import BESIDE_TENANT, BY_QOS, LOWEST, PriorityClass
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.ledger import Ledger

_HIGHEST_FOR_USERS = 1_000_000_000  # above it are Kubernetes' own two classes


class Priorities:
    def __init__(self, ledger: Ledger) -> None:
        self.highest = 0  # at which a tenant could preempt; a pod with no class does so at 0
        self._classes = Counter[PriorityClass]()  # a new object can be seen before the old goes
        self._ledger = ledger

    def changed(self, old: PriorityClass | None, new: PriorityClass | None) -> None:
        self._classes += Counter([new] if new else [])
        self._classes -= Counter([old] if old else [])
        values = (each.value for each in self._classes if each.preempts)
        self.highest = max([0, *(value for value in values if value <= _HIGHEST_FOR_USERS)])

    @property
    def in_use(self) -> set[int]:
        """By the tenants that hold GPUs."""
        ledger = self._ledger
        return {each for gpu in ledger.gpu_resources for each in ledger.priorities.get(gpu, ())}

    @property
    def lowest(self) -> int:
        """Of those, or else 0. Preemption must find every borrower below it."""
        return min([0, *self.in_use])

    def missing(self) -> str:
        return ", ".join(each.name for each in BY_QOS.values() if each not in self._classes)

    def obstacle(self) -> Cause | None:
        """Why no borrower can rank below every tenant, if none can."""
        if (lowest := self.lowest) <= LOWEST.value:
            return Why.TENANT_AT_LOWEST(lowest)
        if lowest <= QoS.CRITICAL.priority and LOWEST not in self._classes:
            return Why.LOWEST_CLASS_MISSING(lowest, LOWEST.name)
        return None

    def of_borrower(self, qos: QoS, *, beside_tenant: bool) -> PriorityClass:
        """A cluster may have only the classes of an earlier release, which had one for each QoS."""
        usual = BY_QOS[qos]
        if beside_tenant and BESIDE_TENANT[qos] in self._classes:
            usual = BESIDE_TENANT[qos]
        return usual if usual.value < self.lowest else LOWEST
