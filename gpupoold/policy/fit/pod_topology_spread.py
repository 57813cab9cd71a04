"""The pods must not take a topology spread constraint past its `maxSkew`."""

from functools import cached_property, partial
from typing import NamedTuple

from gpupoold.api.records import Shape, Spread
from gpupoold.api.records.demand import PodSet
from gpupoold.policy.fit.framework import UNLIMITED, CycleState, Filter, Gone, label
from gpupoold.policy.fit.node_affinity import NodeAffinity
from gpupoold.policy.fit.taint_toleration import TaintToleration
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.selectors import matches
from gpupoold.policy.state.node_info import NodeInfo


class Domains(NamedTuple):
    """Where the pods are that one constraint counts."""

    constraint: Spread
    pods: dict[str, int]  # in each eligible domain

    @property
    def too_few(self) -> bool:
        """If so, the emptiest domain counts as empty whatever it holds."""
        return len(self.pods) < self.constraint.min_domains

    @property
    def least(self) -> int:
        return 0 if self.too_few else min(self.pods.values())


class PodTopologySpread(Filter):
    @staticmethod
    def applies(cycle: CycleState, pod_set: PodSet) -> bool:
        return bool(pod_set.shape.spread)

    @staticmethod
    def quick_count(info: NodeInfo, shape: Shape, gone: Gone) -> int:
        for each in shape.spread:
            if label(info, each.topology_key) is None:
                return 0
        return UNLIMITED

    def count(self, info: NodeInfo, gone: Gone) -> int:
        for key, full in self._full_domains:
            if label(info, key) in full:
                return 0
        return self.quick_count(info, self.pod_set.shape, gone)

    def still_fits(self, info: NodeInfo) -> bool:
        """Part of a gang says little about the skew, which the rest of it changes."""
        alone = self.cycle.demand.pods == 1
        return bool(
            self.count(info, ()) if alone else self.quick_count(info, self.pod_set.shape, ())
        )

    def why(self, info: NodeInfo) -> Cause:
        return Why.TOPOLOGY_SPREAD()

    def among_themselves(self) -> list[Domains]:
        """The constraints that count these pods, if they are several.

        Each that is placed changes where the next may go, so `count` leaves these to the caller.
        """
        several, shape = self.pod_set.count > 1, self.pod_set.shape
        return [each for each in self._domains if several and _picks(each.constraint, shape)]

    @cached_property
    def _full_domains(self) -> list[tuple[str, set[str]]]:
        full, left_out = [], self.among_themselves()
        for each in (each for each in self._domains if each not in left_out):
            rule = each.constraint
            most = each.least + rule.max_skew - _picks(rule, self.pod_set.shape)
            full.append((rule.topology_key, {name for name, n in each.pods.items() if n > most}))
        return full

    @cached_property
    def _domains(self) -> list[Domains]:
        """Leaves out a constraint that counts another pod set of the gang, in the gang's favour."""
        own = self.pod_set
        others = [each.shape for each in self.cycle.demand.pod_sets if each.shape != own.shape]
        rules = (rule for rule in own.shape.spread if not any(_picks(rule, o) for o in others))
        return [self.cycle.cached((own.shape, r), partial(self._count_pods, r)) for r in rules]

    def _count_pods(self, rule: Spread) -> Domains:
        """The tenants that run or have room reserved."""
        shape, pods = self.pod_set.shape, dict[str, int]()
        picked: dict[int, bool] = {}  # by `id`, since replicas share one shape

        def counts(pod: Shape) -> bool:
            if (found := picked.get(id(pod))) is None:
                found = picked[id(pod)] = pod.namespace == shape.namespace and _picks(rule, pod)
            return found

        for info in self.cycle.ledger.nodes.values():
            if _is_eligible(info, shape, rule):
                here = sum(p.count for p in self.cycle.reserved(info) if counts(p.shape))
                for each in info.tenants.values():
                    if each.shape.namespace == shape.namespace and not each.terminating:
                        here += counts(each.shape)
                domain = label(info, rule.topology_key) or ""
                pods[domain] = pods.get(domain, 0) + here
        return Domains(rule, pods)


def _is_eligible(info: NodeInfo, shape: Shape, rule: Spread) -> bool:
    return bool(
        PodTopologySpread.quick_count(info, shape, ())
        and (not rule.honors_affinity or NodeAffinity.quick_count(info, shape, ()))
        and (not rule.honors_taints or TaintToleration.quick_count(info, shape, ()))
    )


def _picks(rule: Spread, pod: Shape) -> bool:
    return bool(rule.selector) and matches(rule.selector, pod.labels)
