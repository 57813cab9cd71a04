"""The fleet's state, which is rebuilt from reports alone. It does no I/O, and is told the time."""

import math
from collections import deque
from statistics import median_low

from msgspec.structs import replace

from gpupoold.api.sync import Entry, Report
from gpupoold.hub.balance import fill, settled, trim
from gpupoold.hub.config import Config, HubWorkload
from gpupoold.hub.member import LATE, MemberCluster, Share

# Each sync balances the next few workloads in turn, visiting about this many shares. So a small
# fleet is balanced whole at every sync, and a large one costs each sync no more.
_VISITS = 100
# Repeated outages can renew the wait for one cluster for this many silence timeouts in all.
_WAITS = 5


class Fleet:
    def __init__(self, config: Config) -> None:
        self.clusters: dict[str, MemberCluster] = {}
        self._first_sync = math.inf
        self._last_sync = -math.inf
        self._awaited: set[str] = set()
        self._awaited_since = self._awaited_until = -math.inf
        self._visits = 0  # saved up towards the next workload's turn
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self.clusters = {
            name: self.clusters.get(name) or MemberCluster() for name in config.clusters
        }
        self._awaited &= self.clusters.keys()
        wanted = config.workloads
        self._turns = deque(sorted(wanted, key=lambda name: -wanted[name].qos.priority))

    def awaited(self, now: float) -> set[str]:
        """Clusters that may run replicas unknown to us. We assign no more until they report."""
        return self._awaited if now < self._awaited_until else set()

    def live(self, cluster: MemberCluster, now: float) -> bool:
        return cluster.live(now, self.config.silence_timeout)

    def sync(self, report: Report, now: float) -> list[Entry]:
        """Takes a cluster's report, and returns its whole desired state."""
        self._notice_outage(report, now)
        cluster, wanted = self.clusters[report.cluster], self.config.workloads
        before = {name: share.placed for name, share in cluster.shares.items()}
        returned = not self.live(cluster, now)
        cluster.update(report, (n for n, w in wanted.items() if w.runs_in(report.cluster)), now)
        for name, share in cluster.shares.items():
            if report.cluster in self.awaited(now) and name not in before:
                share.assign(min(share.report.assigned, max(share.report.capacity, share.placed)))
            elif share.placed > share.assigned and (returned or share.placed > before.get(name, 0)):
                self._adopt(name, share, now)
        self._awaited.discard(report.cluster)
        if self.awaited(now):
            self._awaited_until = min(self._awaited_until, self._awaited_since + self._patience())
        self._balance_some(now)
        known = frozenset(report.fields)
        return [_send(share, wanted[name], known) for name, share in cluster.shares.items()]

    def _notice_outage(self, report: Report, now: float) -> None:
        """If no cluster has synced for longer than an interval, it is the hub that was away."""
        self._first_sync = min(self._first_sync, now)
        gap = now - self._last_sync
        # Another must have missed a sync too, or a tiny interval would make every gap an outage.
        if gap > LATE * report.interval and gap > LATE * self._shortest_interval(report.cluster):
            unheard, longest = self.awaited(self._last_sync), _WAITS * self.config.silence_timeout
            self._awaited = {
                name
                for name, cluster in self.clusters.items()
                if (cluster.last_sync == -math.inf and now - self._first_sync <= longest)
                or self.live(cluster, self._last_sync)
                or (name in unheard and cluster.live(now, longest))
            }
            self._awaited_since = now
            self._awaited_until = now + max(self.config.silence_timeout, LATE * report.interval)
        self._last_sync = now

    def _shortest_interval(self, but: str) -> float:
        others = (cluster for name, cluster in self.clusters.items() if name != but)
        return min((c.interval for c in others if self.live(c, self._last_sync)), default=0)

    def _patience(self) -> float:
        """The longest that all wait for one cluster, whatever interval that one claims."""
        usual = median_low(each.interval for each in self.clusters.values() if each.interval)
        return max(self.config.silence_timeout, LATE * usual)

    def _adopt(self, name: str, share: Share, now: float) -> None:
        """Assigns a cluster the replicas that it runs anyway, so that `trim` can drop cheaper ones.

        Beyond what we sent it, it keeps only replicas that are assigned to no other cluster, so
        a false report cannot drain another.
        """
        allowed = share.sent
        if share.placed > allowed:
            others = sum(s.assigned for s in self._shares(name, now) if s is not share)
            allowed = max(allowed, self.config.workloads[name].replicas - others)
        share.assign(max(share.assigned, min(share.placed, allowed)))

    def _balance_some(self, now: float) -> None:
        turns, self._visits = divmod(self._visits + _VISITS, len(self.clusters))
        for _ in range(min(len(self._turns), turns)):
            name = self._turns[0]
            self._turns.rotate(-1)
            shares, wanted = self._shares(name, now), self.config.workloads[name].replicas
            trim(shares, wanted)
            if not (self.awaited(now) or settled(shares, wanted) or self._answers_due(name, now)):
                fill(shares, wanted, now)

    def _answers_due(self, name: str, now: float) -> bool:
        """Without this wait, the first cluster to hear of a new workload would get all of it."""
        wanted, patience = self.config.workloads[name], self._patience()
        return any(
            cluster.about_to_answer(name, now, patience) and wanted.runs_in(cluster_name)
            for cluster_name, cluster in self.clusters.items()
        )

    def _shares(self, name: str, now: float) -> list[Share]:
        """Returns the live clusters' shares, and withdraws those of silent clusters."""
        shares = []
        awaited, timeout = self.awaited(now), self.config.silence_timeout
        for cluster_name, cluster in self.clusters.items():
            if share := cluster.shares.get(name):
                if cluster.live(now, timeout) or cluster_name in awaited:
                    shares.append(share)
                elif share.assigned:
                    share.assign(0)
        return shares


def _send(share: Share, wanted: HubWorkload, known: frozenset[str]) -> Entry:
    share.sent = share.assigned
    if unknown := wanted.unknown_to(known):
        why = f"the operator does not know {', '.join(sorted(unknown))}; upgrade it"
        share.report = replace(share.report, reason=why, refused=True)
    return wanted.entry(share.sent, understood=not unknown)
