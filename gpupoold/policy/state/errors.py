"""What keeps a workload's replicas from serving, other than a lack of GPUs."""

import attrs

from gpupoold.api.records import Borrower
from gpupoold.policy.reasons import Cause, Why

REASONS = "FailedCreate", "SchedulingGated", "NotScheduled", "Unhealthy"
_LIMIT_RANGE = "in spec.podTemplate, set resources that namespace {} allows"
# What to do about a refusal, by the API server's words for it.
_REMEDIES = {
    "failed calling webhook": "restore that webhook, or exempt namespace {} from it",
    "admission webhook": "exempt namespace {} from that webhook, or meet its rule",
    "ValidatingAdmissionPolicy": "exempt namespace {} from that policy, or meet its rule",
    "violates PodSecurity": "lower the Pod Security level of namespace {}, or use a shared cache",
    "must be less than or equal to cpu limit": _LIMIT_RANGE,
    "usage per ": _LIMIT_RANGE,
    "must specify limits.cpu": _LIMIT_RANGE,
    " quota: ": "raise or remove that ResourceQuota of namespace {}",
}


@attrs.define
class ReplicaError:
    cause: Cause
    borrower: Borrower
    ongoing: bool = False  # that borrower is still trying
    time: float | None = None  # Unix time, from the plan that follows it

    @property
    def reason(self) -> str:
        if self.cause.why is Why.NEVER_READY and not self.borrower.bound:
            return unbound_because(self.borrower).why.reason
        return self.cause.why.reason or "Unhealthy"

    @property
    def of_create(self) -> bool:
        return self.cause.why in (Why.CREATE_REFUSED, Why.CREATE_FAILED)

    def __str__(self) -> str:
        """The cause, and what to do if it does not say."""
        text = str(self.cause)
        for words, remedy in _REMEDIES.items() if self.of_create else ():
            if words in text:
                return f"{text}; {remedy.format(self.borrower.shape.namespace)}"
        return text


def unbound_because(borrower: Borrower) -> Cause:
    if borrower.gates:
        return Why.GATED(borrower.gates, borrower.shape.namespace)
    return Why.NOT_SCHEDULED(borrower.scheduler)
