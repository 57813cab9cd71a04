"""How many pods of one pod set fit within a topology spread constraint that counts them all.

If the emptiest domain can be brought to M pods, no domain may pass M + `maxSkew`, and the
scheduler reaches that state in whatever order it places them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpupoold.policy.fit.framework import label
from gpupoold.policy.fit.pod_topology_spread import Domains
from gpupoold.policy.indexes import tally
from gpupoold.policy.state.node_info import NodeInfo


class Skew:
    def __init__(self, domains: Domains) -> None:
        self._domains = domains
        self._max_skew = domains.constraint.max_skew
        self._slots = Counter[str]()
        # Domains by their pods and their slots. Thousands of domains are of a few such kinds.
        self._kinds = Counter((pods, 0) for pods in domains.pods.values())

    def add_slots(self, info: NodeInfo, more: int) -> None:
        if (pods := self._domains.pods.get(domain := self.domain(info))) is not None:
            tally(self._kinds, (pods, self._slots[domain]), -1)
            self._slots[domain] += more
            tally(self._kinds, (pods, self._slots[domain]), 1)

    def capacity(self) -> int:
        return self._capacity_at(self._highest_minimum())

    def domain(self, info: NodeInfo) -> str:
        return label(info, self._domains.constraint.topology_key) or ""

    def bounds(self, count: int) -> tuple[Counter[str], Counter[str]]:
        """How many of `count` pods each domain must get, and how many it may."""
        minimum, highest, pods = self._domains.least, self._highest_minimum(), self._domains.pods
        while minimum < highest and self._capacity_at(minimum) < count:
            minimum += 1
        must = Counter({name: minimum - held for name, held in pods.items()})
        return must, Counter({name: n + self._max_skew for name, n in must.items()})

    def _highest_minimum(self) -> int:
        return 0 if self._domains.too_few else min(map(sum, self._kinds))

    def _capacity_at(self, minimum: int) -> int:
        return sum(
            domains * max(0, min(slots, minimum + self._max_skew - pods))
            for (pods, slots), domains in self._kinds.items()
        )


def spread_out(
    count: int, slots: Mapping[NodeInfo, int], skews: Sequence[Skew]
) -> Counter[NodeInfo]:
    """Shares out the pods, to the first nodes first."""
    given = Counter[NodeInfo]()
    bounds = [each.bounds(count) for each in skews]
    # Constraints that can each be met may yet conflict. The last pass places what is left anyway.
    for passing in ("must", "may", "any") if skews else ("any",):
        for info, room in slots.items():
            here = [
                (must, may, s.domain(info)) for s, (must, may) in zip(skews, bounds, strict=True)
            ]
            most = [count, room - given[info]]
            if passing != "any":
                most += (may[domain] for _, may, domain in here)
            if passing == "must":
                most.append(max(must[domain] for must, _, domain in here))
            if (pods := min(most)) > 0:
                given[info] += pods
                count -= pods
                for must, may, domain in here:
                    must[domain] -= pods
                    may[domain] -= pods
    return +given
