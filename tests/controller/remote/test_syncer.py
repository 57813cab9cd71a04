"""The sync loop and the watchdog at their default settings, on virtual time."""

import asyncio
import functools
import itertools
import json
from types import SimpleNamespace

import looptime
import pytest

from gpupoold.api.names import Connection
from gpupoold.api.records import Borrower, Shape
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.schema.convert import unstructure
from gpupoold.controller.remote import syncer as remote_module
from gpupoold.controller.remote.client import SyncFailed
from gpupoold.controller.remote.syncer import RemoteOptions, Syncer
from gpupoold.policy.actions import Event
from gpupoold.policy.core import Core
from gpupoold.policy.reasons import Why
from gpupoold.policy.report.pool_status import pool_statuses
from gpupoold.policy.report.progress import progress_of_workloads
from gpupoold.policy.settings import OperatorSettings
from gpupoold.policy.specs.allowlist import RemoteSettings
from gpupoold.telemetry.metrics import Metrics

EPOCH = 1_800_000_000
CHAT = {"name": "chat", "model": "acme/chat", "replicas": 2}
CONNECTED, DEGRADED, DRAINING = Connection


def now():
    return asyncio.get_running_loop().time()


class World:
    """A control plane and a wall clock, both under the test's hand."""

    def __init__(self):
        self.reply = {"workloads": [CHAT]}  # or "down", or "hang"
        self.reports = []  # with the time of each
        self.states = []  # likewise
        self.skew = 0
        self._task = None

    async def exchange(self, report, timeout):
        self.reports.append((now(), report))
        reply = self.reply
        if reply == "hang":
            await asyncio.sleep(timeout)
        if isinstance(reply, str):
            raise SyncFailed(reply)
        return json.dumps(reply).encode()

    def wall(self):
        return EPOCH + now() + self.skew

    def lead(self, **status):
        """A new process takes over, knowing only what a pool's status holds."""
        if self._task:
            self._task.cancel()
            view = self.core.view(now(), self.wall())
            status = unstructure(pool_statuses(view, progress_of_workloads(view), {})["pool"])
        self.core, self.metrics = Core("ours", OperatorSettings()), Metrics()
        self.core.observe(None, GPUPool("pool", "ours", "pool", status=status), now())
        options = RemoteOptions(self, "here", ("acme/*",))
        self.syncer = Syncer(options, RemoteSettings(), self.core, self.metrics)
        self._task = asyncio.create_task(self.syncer.run(self._changed))

    @property
    def sync(self):
        return self.core.leadership.sync

    async def lose_plane(self, how="down"):
        """Returns the time of the last good sync."""
        self.lead()
        await asyncio.sleep(100)
        self.reply = how
        return self.reports[-1][0]

    def fired(self):
        return [at for at, state in self.states if state is DRAINING]

    def _changed(self, _):
        if not self.states or self.states[-1][1] is not self.sync.connection:
            self.states.append((now(), self.sync.connection))


@pytest.fixture
def world(monkeypatch):
    world = World()
    clocks = SimpleNamespace(time=world.wall, monotonic=now, thread_time=lambda: 0)
    monkeypatch.setattr(remote_module, "time", clocks)

    async def inline(work):  # a real thread would let real time in
        return work()

    monkeypatch.setattr(asyncio, "to_thread", inline)
    return world


def on_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
            runner.run(test(**arguments))

    return run


@pytest.mark.parametrize("how", ["down", "hang", {}])
@on_virtual_time
async def test_the_watchdog_fires_ten_minutes_after_the_last_good_sync(world, how):
    last = await world.lose_plane(how)
    await asyncio.sleep(3600)
    assert [state for _, state in world.states] == [DEGRADED, CONNECTED, DEGRADED, DRAINING]
    assert world.fired() == [pytest.approx(last + 600)]
    assert world.sync.assignment.specs["chat"].replicas == 2
    assert world.sync.error
    assert b'gpupoold_connection{state="Draining"} 1' in world.metrics.render()

    world.reply = {"workloads": []}
    await asyncio.sleep(45)
    assert (world.sync.connection, world.sync.error, world.sync.assignment.specs) == (
        CONNECTED,
        "",
        {},
    )


@on_virtual_time
async def test_one_good_sync_starts_the_ten_minutes_afresh(world):
    await world.lose_plane()
    await asyncio.sleep(500)
    world.reply = {"workloads": [CHAT]}
    await asyncio.sleep(35)
    world.reply, last = "down", world.reports[-1][0]
    await asyncio.sleep(700)
    assert world.fired() == [pytest.approx(last + 600)]


@pytest.mark.parametrize("how", ["down", "hang"])
@on_virtual_time
async def test_restarts_neither_reset_the_clock_nor_fire_it_early(world, how):
    last = await world.lose_plane(how)
    for _ in range(20):
        await asyncio.sleep(50)
        world.lead()
    (fired,) = world.fired()  # and it does not flicker back to Degraded
    assert last + 600 <= fired <= last + 601


@on_virtual_time
async def test_a_cluster_that_has_never_synced_drains_ten_minutes_after_its_first_try(world):
    world.reply = "down"
    for _ in range(10):
        world.lead()
        await asyncio.sleep(70)
    assert (world.sync.last_sync, world.sync.assignment) == (None, None)
    assert 600 <= world.fired()[0] <= 601


@pytest.mark.parametrize(("reply", "state"), [({"workloads": []}, CONNECTED), ("down", DRAINING)])
@on_virtual_time
async def test_an_operator_that_was_itself_down_for_long_asks_once_before_it_drains(
    world, reply, state
):
    await world.lose_plane(reply)
    world.skew = 7200
    world.states.clear()
    world.lead()
    await asyncio.sleep(1)
    assert [seen for _, seen in world.states] == [DEGRADED, state]


@pytest.mark.parametrize("jump", [-86400, 86400])
@on_virtual_time
async def test_a_jump_of_the_wall_clock_does_not_move_the_deadline(world, jump):
    last = await world.lose_plane()
    world.skew = jump
    await asyncio.sleep(700)
    assert world.fired() == [pytest.approx(last + 600)]


@on_virtual_time
async def test_a_stored_time_in_the_future_costs_one_timeout_at_most(world):
    await world.lose_plane()
    world.skew = -86400
    for _ in range(10):
        world.lead()
        await asyncio.sleep(70)
    assert 700 <= world.fired()[0] <= 701


@pytest.mark.parametrize("text", ["soon", "0001-01-01T00:00:00+23:59", "0001-01-01T00:00:00"])
@on_virtual_time
async def test_a_stored_time_that_makes_no_sense_counts_as_none(world, text):
    world.reply = "down"
    world.lead(lastSyncTime=text, awaitingSyncSince=text)
    await asyncio.sleep(700)
    assert 600 <= world.fired()[0] <= 601


@on_virtual_time
async def test_syncs_come_every_thirty_seconds_with_jitter_after_one_prompt_answer(world):
    world.lead()
    await asyncio.sleep(3000)
    first, *gaps = [b - a for (a, _), (b, _) in itertools.pairwise(world.reports)]
    assert first < 1
    assert 27 <= min(gaps) < 29 and 31 < max(gaps) <= 33


@on_virtual_time
async def test_a_plane_that_changes_every_reply_cannot_speed_the_syncs_up(world):
    world.lead()
    for replicas in range(3000):
        world.reply = {"workloads": [CHAT | {"replicas": replicas}]}
        await asyncio.sleep(0.1)
    assert len(world.reports) <= 24


@on_virtual_time
async def test_drains_are_reported_at_once_together_and_until_a_sync_has_carried_them(world):
    await world.lose_plane()
    world.reports.clear()
    for name in ("chat-1", "chat-2"):
        shape = Shape({"gpu": 1})
        gone = Borrower(
            name, "u", "pool", "u", "chat", "acme/chat", "r", 0, "n", "gpu", shape, 0, 30
        )
        world.syncer.note(Event(gone, Why.PREEMPTED()))
    await asyncio.sleep(1)
    assert world.reports
    world.reports.clear()
    world.reply = {"workloads": [CHAT]}
    await asyncio.sleep(70)
    (_, first), (_, second), *_ = world.reports
    assert [(b.name, b.reason) for b in first.pools[0].draining] == [
        ("chat-1", "TenantReclaim"),
        ("chat-2", "TenantReclaim"),
    ]
    assert second.pools[0].draining == ()


@on_virtual_time
async def test_a_refused_workload_is_reported_back_and_blocks_no_other(world):
    world.reply = {"workloads": [{"name": "bad", "model": "other/x", "replicas": 3}, CHAT]}
    world.lead()
    await asyncio.sleep(1)
    assert (world.sync.connection, list(world.sync.assignment.specs)) == (CONNECTED, ["chat"])
    accepted, answer = world.reports[-1][1].workloads
    assert (accepted.name, accepted.assigned, accepted.refused) == ("chat", 2, False)
    assert (answer.name, answer.assigned, answer.refused) == ("bad", 3, True)
    assert answer.reason == "model: other/x is not allowed by --allow-model"
