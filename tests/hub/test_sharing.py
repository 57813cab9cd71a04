"""What a workload's fields mean once it is shared: the hub's fleet with the operators' cores."""

import attrs
import msgspec
import pytest

from gpupoold.api.names import Connection
from gpupoold.api.resources.workload import KNOWN_FIELDS, InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import structure
from gpupoold.api.sync import Report, decode_reply, decode_report
from gpupoold.hub.config import read_config
from gpupoold.hub.fleet import Fleet
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist
from gpupoold.policy.specs.workloads import resolve
from gpupoold.settings.overlay import load_overlay
from tests.hub.protocol import check
from tests.support.dra import DraWorld
from tests.support.world import World


def tell(world, entries):
    assignment = Allowlist(("*",)).judge(entries)
    world.core.observe_sync(SyncState(("*",), assignment, Connection.CONNECTED, tried=True))
    return world.settle()


def report_of(world, name="a"):
    """As the hub reads it."""
    report = Report(name, *sync_report(world.view(), ()), fields=KNOWN_FIELDS)
    return decode_report(msgspec.json.encode(report))


class Hub:
    def __init__(self, folder, **gpus):
        self.worlds = {name: World(node=count).pool() for name, count in gpus.items()}
        self.fleet, self.workloads, self.now, self._folder = None, {}, 0, folder

    def want(self, name, replicas, **spec):
        self.workloads[name] = {"model": name, "replicas": replicas, **spec}
        clusters = {name: {"tokens": [name * 16]} for name in self.worlds}
        settings = {"hub": {"workloads": self.workloads, "clusters": clusters}}
        (self._folder / "hub.yaml").write_bytes(msgspec.json.encode(settings))
        config = read_config(load_overlay(self._folder))
        self.fleet = self.fleet or Fleet(config)
        self.fleet.configure(config)
        return self.run()

    def run(self):
        for name, world in list(self.worlds.items()) * 6:
            self.now += 10
            reply = msgspec.json.encode(
                {"workloads": self.fleet.sync(report_of(world, name), self.now)}
            )
            check(msgspec.json.decode(reply), "Reply")
            tell(world, decode_reply(reply))
            assert not world.view().desired.broken
        return self

    def load(self, requests):
        for world in self.worlds.values():
            world.act(world.core.observe_load({"chat": [requests]}, world.now))
        return self.run()

    def lent(self, workload="chat"):
        return [world.lent(workload=workload) for world in self.worlds.values()]

    def models(self):
        return sorted(b.model for w in self.worlds.values() for b in w.ledger.live.values())


@pytest.mark.parametrize("in_profile", [False, True])
@pytest.mark.parametrize(
    ("replicas", "idle", "busy"), [(2, [1, 1], [1, 1]), (3, [2, 1], [2, 1]), (8, [2, 2], [4, 4])]
)
def test_each_cluster_scales_between_the_floor_and_its_share(
    tmp_path, in_profile, replicas, idle, busy
):
    hub, spec = Hub(tmp_path, a=8, b=8), {"autoscaling": {"minReplicas": 2}}
    for world in hub.worlds.values():
        world.observe(None, InferenceProfile("p", "ours", "p", spec=structure(spec, WorkloadSpec)))
    assert hub.want("chat", replicas, **({"profile": "p"} if in_profile else spec)).lent() == idle
    assert hub.load(1000).lent() == busy


def test_a_floor_that_an_older_hub_has_lowered_to_a_share_of_none_is_accepted():
    entry = {"name": "chat", "model": "chat", "replicas": 0, "autoscaling": {"minReplicas": 0}}
    (chat,) = report_of(tell(World(a=4).pool(), [entry])).workloads
    assert (chat.refused, chat.capacity) == (False, 4)


def test_gpus_that_an_autoscaler_leaves_free_go_to_another_workload(tmp_path):
    hub = Hub(tmp_path, a=8, b=8).want("batch", 8, clusters=["b"], qos="high")
    hub.want("chat", 8, clusters=["a"], qos="high", autoscaling={"minReplicas": 1})
    assert hub.want("code", 4).lent("code") == [4, 0]
    assert (hub.load(1000).lent(), hub.lent("code")) == ([8, 0], [0, 0])


def test_a_stage_that_covers_a_whole_share_can_still_be_rolled_back(tmp_path):
    hub = Hub(tmp_path, a=8, b=8).want("chat", 2, model="v1")

    def stage(model, enabled):
        return hub.want("chat", 2, model=model, rollout={"enabledReplicas": enabled}).models()

    assert stage("v2", 1) == ["v2", "v2"]
    assert stage("v2", 0) == ["v1", "v1"]
    assert stage("v2", 2) == ["v2", "v2"]
    assert stage("v3", 0) == ["v2", "v2"]


def test_a_cluster_runs_the_revision_that_was_written_whatever_its_share(tmp_path):
    spec = {
        "qos": "low",
        "cpu": "1500m",
        "memory": "1.5G",
        "startupTimeout": "1m30.5s",
        "resources": {"tflops": {"limit": "62.125"}, "vram": {"request": "1G", "limit": "20Gi"}},
        "allocations": [{"gpus": 2, "minVRAM": "22000Mi", "minComputeCapability": "8.10"}],
        "autoscaling": {},
        "rollout": {"enabledReplicas": 0},
    }
    hub = Hub(tmp_path, a=8).want("chat", 5, **spec)
    local = resolve("chat", structure(hub.workloads["chat"], WorkloadSpec), {})
    for share in range(6):
        world = tell(hub.worlds["a"], [hub.fleet.config.workloads["chat"].entry(share)])
        shared = world.view().desired.wanted["chat"].workload
        assert shared.revision == local.revision
        assert (shared.replicas, attrs.evolve(shared.spec, replicas=5)) == (share, local.spec)


def test_a_hub_fills_shared_cards_and_is_told_of_each_card_once(tmp_path):
    hub, small = Hub(tmp_path), {"isolation": "soft", "resources": {"vram": {"limit": "12Gi"}}}
    hub.worlds["a"] = world = DraWorld(node=2)
    for name in "xyz":
        hub.want(name, 5, **small)
    assert sorted(each.ready for each in world.progress.values()) in ([4, 4, 4], [2, 5, 5])
    assert sum(each.gpus for each in report_of(world).pools[0].running) == 2


def test_replicas_go_to_the_room_on_a_card_that_is_lent_already(tmp_path):
    hub, small = Hub(tmp_path), {"isolation": "soft", "resources": {"vram": {"limit": "12Gi"}}}
    hub.worlds = {"a": DraWorld(node=1), "b": DraWorld(node=4)}
    hub.want("w", 1, gpus=4, qos="high").want("x", 1, **small).want("y", 4, **small)
    assert hub.worlds["a"].progress["y"].ready == 4


def test_a_cluster_says_that_it_lacks_the_pool_that_a_workload_names(tmp_path):
    hub = Hub(tmp_path, a=8).want("chat", 2, pool="other")
    assert report_of(hub.worlds["a"]).workloads[0].reason == "there is no pool other"


def test_a_node_that_claims_billions_of_gpus_does_not_spoil_the_report():
    world = World(a=4, odd=2**31 - 1).pool()
    report = report_of(tell(world, [{"name": "chat", "model": "chat", "replicas": 2}]))
    assert (len(report.pools[0].running), report.workloads[0].capacity) == (2, 4)


def test_an_operator_that_does_not_know_a_field_keeps_what_runs_and_is_assigned_no_more(tmp_path):
    hub = Hub(tmp_path, a=4).want("chat", 2)
    world, config = hub.worlds["a"], hub.fleet.config
    chat = config.workloads["chat"]
    changed = attrs.evolve(chat, spec={**chat.spec, "engine": "sglang"})
    hub.fleet.configure(attrs.evolve(config, workloads={"chat": changed}))
    before = set(world.ledger.live)
    for _ in range(3):
        released = msgspec.structs.replace(report_of(world), fields=Report("a", ()).fields)
        tell(world, hub.fleet.sync(released, hub.now))
    assert set(world.ledger.live) == before and len(before) == 2
    assert "does not know engine" in hub.fleet.clusters["a"].shares["chat"].report.reason

    assert hub.fleet.sync(report_of(world), hub.now) == [{**changed.spec, "replicas": 2}]
