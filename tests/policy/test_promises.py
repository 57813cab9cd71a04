"""The promises, over random histories. Each check counts GPUs afresh, not by the ledger."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpupoold.api.names import NVIDIA_GPU, DrainReason
from tests.support.world import MONDAY_NOON, World

NODES = {"a": 4, "b": 4, "c": 2}
BLACKOUT = {"start": "2027-01-04T12:03", "end": "2027-01-04T12:04"}


def gpus(tenant):
    return tenant.shape.requests[NVIDIA_GPU]


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(**NODES).workload("chat", 6).workload("wide", 2, gpus=2)
        self.made, self.stale = 0, ""
        self.set_limits(None, 0, True)
        self.world.settle()

    def held(self, node):
        return sum(gpus(t) for t in self.world.tenants.values() if t.node == node)

    def borrowed(self, node=None):
        return sum(b.gpus for b in self.world.ledger.borrowers() if node in (None, b.node))

    def waiting(self):
        return [tenant for tenant in self.world.tenants.values() if tenant.waiting]

    def think(self, after=0):
        world = self.world
        starts, drains = len(world.starts), len(world.drains)
        world.think(after)
        if world.starts[starts:]:
            self.check_starts(world.starts[starts:])
        self.check_reclaims(
            [d for d in world.drains[drains:] if d.reason is DrainReason.TENANT_RECLAIM]
        )

    def check_starts(self, starts):
        idle = sum(NODES.values()) - sum(map(self.held, NODES))
        assert self.enabled
        assert not self.stale
        assert not 180 <= self.world.now < 240
        assert self.borrowed() <= min(
            math.inf if self.cap is None else self.cap, idle - self.reserve
        )
        for start in starts:
            assert start.closes_at == (MONDAY_NOON + 180 if self.world.now < 180 else None)
            assert self.held(start.node) + self.borrowed(start.node) <= NODES[start.node]

    def check_reclaims(self, drains):
        """Had any one victim stayed, its node would not hold the tenants that are to go there."""
        for drain in drains:
            node = drain.borrower.node
            tenants = self.world.reclaim.tenants.values()
            asked = sum(
                gpus(self.world.tenants[c.demand.key]) for c in tenants if node in c.placement
            )
            left = NODES[node] - self.held(node) - self.world.lent(node) - asked
            assert asked
            assert left >= 0
            assert left < drain.borrower.gpus or not drain.borrower.bound

    @rule(
        cap=st.none() | st.integers(0, 10),
        reserve=st.integers(0, 2),
        enabled=st.sampled_from([True] * 4 + [False]),
    )
    def set_limits(self, cap, reserve, enabled):
        self.cap, self.reserve, self.enabled = cap, reserve, enabled
        self.world.pool(
            capacity={"reserveGPUs": reserve} | ({} if cap is None else {"maxGPUs": cap}),
            workloads={"inference": enabled},
            schedule={"blackouts": [BLACKOUT]},
        )
        self.think()

    @rule(size=st.integers(1, 5))
    def a_tenant_arrives(self, size):
        self.made += 1
        self.world.tenant(f"t{self.made}", size)
        self.think()

    @precondition(lambda self: self.world.tenants)
    @rule(data=st.data())
    def a_tenant_leaves(self, data):
        self.world.remove(data.draw(st.sampled_from(sorted(self.world.tenants))))
        self.think()

    @rule()
    def a_watch_fails_or_recovers(self):
        self.stale = "" if self.stale else "/api/v1/nodes"
        self.world.watches(stale=self.stale)
        self.think()

    @rule()
    def borrowers_start(self):
        self.world.start_all()
        self.think()

    @rule(order=st.permutations(sorted(NODES)), seconds=st.sampled_from([0, 1, 20, 70]))
    def drains_end_and_the_scheduler_binds(self, order, seconds):
        self.world.end_drains()
        self.think()
        for tenant in self.waiting():
            for node in order:
                if self.held(node) + self.borrowed(node) + gpus(tenant) <= NODES[node]:
                    self.world.bind(tenant.uid, node)
                    break
        self.think(seconds)

    @invariant()
    def nothing_stays_over_a_limit(self):
        idle = sum(NODES.values()) - sum(map(self.held, NODES))
        allowed = min(math.inf if self.cap is None else self.cap, max(0, idle - self.reserve))
        closed = not self.enabled or 180 - 30 <= self.world.now < 240
        assert self.world.lent() <= (0 if closed else allowed)

    @invariant()
    def no_tenant_waits_for_a_borrower_that_is_not_leaving(self):
        tenants = self.world.reclaim.tenants
        room = {node: NODES[node] - self.held(node) for node in NODES}
        for tenant in self.waiting():
            for node in tenants[tenant.uid].placement:
                room[node] -= gpus(tenant)
                assert room[node] >= self.world.lent(node)
        for tenant in self.waiting():
            assert tenants[tenant.uid].placement or gpus(tenant) > max(room.values())

    @invariant()
    def the_inventory_accounts_for_every_gpu(self):
        counted = self.world.view().pools["pool"].gpus
        assert sum(counted) == sum(NODES.values())
        assert counted.tenant == sum(map(self.held, NODES))
        assert counted.lent + counted.draining == self.borrowed()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=60, stateful_step_count=40)
