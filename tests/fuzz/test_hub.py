"""What the hub reads from a cluster, and what an operator reads from a hub."""

import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.reporting_cluster import ReportingCluster
from gpupoold.api.names import Connection
from gpupoold.api.sync import MAX_COUNT, Malformed, Report, decode_reply, decode_report
from gpupoold.policy.lending.desired import SyncState
from gpupoold.policy.report.sync_report import sync_report
from gpupoold.policy.specs.allowlist import Allowlist, RemoteSettings
from tests.api.schema.test_convert import WORKLOAD
from tests.hub.test_fleet import World as Fleet
from tests.support.fuzz import damaged, edited
from tests.support.world import World


def usual_report():
    cluster = ReportingCluster("odd", 4)
    cluster.apply([{"name": "chat", "replicas": 2}, {"name": "code", "replicas": 2}])
    cluster.tenants_take(1)
    return msgspec.to_builtins(cluster.report())


REPORT = json.loads(json.dumps(usual_report()))
CHAT = {"name": "chat", "model": "acme/chat", "replicas": 2}
RICH = WORKLOAD | {"name": "rich", "totalReplicas": 9, "profile": None, "pool": "pool"}
SCALED = CHAT | {"name": "scaled", "autoscaling": {"minReplicas": 1}, "args": ["--a", "b"]}
counts = st.sampled_from((0, 1, 2, 9, MAX_COUNT))


def encoded(document):
    whole = damaged([document], keep_types=True) | damaged([document])
    return whole.map(lambda each: json.dumps(each).encode()) | edited(
        [json.dumps(document).encode()]
    )


@st.composite
def extreme_reports(draw):
    """Within the protocol's bounds, which random damage seldom is."""
    (pool,), fields = REPORT["pools"], ("assigned", "capacity", "room", "gpus", "unneeded")
    workloads = [
        {"name": name, "reason": draw(st.sampled_from(("", "full")))}
        | {field: draw(counts) for field in fields}
        for name in draw(st.lists(st.sampled_from(("chat", "code", "unknown")), max_size=3))
    ]
    running = pool["running"] * draw(st.sampled_from((0, 1, 50)))
    report = REPORT | {
        "pools": [pool | {"capacity": draw(counts), "running": running}],
        "workloads": workloads,
        "interval": draw(st.sampled_from((5e-324, 0.001, 30, 3600))),
    }
    return json.dumps(report).encode()


@settings(max_examples=60)
@given(st.lists(encoded(REPORT) | extreme_reports(), min_size=1, max_size=3))
def test_no_report_fails_the_hub_drains_another_cluster_or_stops_the_division(bodies):
    fleet = Fleet({"a": 8, "b": 8, "odd": 0}, chat=6).run(4)
    fleet.want(code=4)
    for body in bodies * 8:
        try:
            report = msgspec.structs.replace(decode_report(body), cluster="odd")
        except Malformed as error:
            assert str(error).isprintable() and len(str(error)) < 200
        else:
            fleet.now += 1
            for entry in fleet.fleet.sync(report, fleet.now):
                assert 0 <= entry["replicas"] <= fleet.wanted[entry["name"]].replicas
        fleet.run(1, only=["a", "b"])
    assert fleet["a"].running["chat"] == fleet["b"].running["chat"] == 3
    believed = fleet.fleet.clusters["odd"].shares.get("code")
    assert sum(fleet.running("code").values()) + (believed.assigned if believed else 0) == 4


@settings(max_examples=60)
@given(encoded({"workloads": [RICH, SCALED]}))
def test_no_reply_fails_the_operator_spoils_its_report_or_keeps_a_tenant_out(body):
    try:
        entries = decode_reply(body)
    except Malformed as error:
        assert str(error).isprintable() and len(str(error)) < 200
        return
    anything = ("*",)
    assignment = Allowlist(anything, RemoteSettings(*[anything] * 4)).judge([*entries, CHAT])
    assert all(why.isprintable() for why in assignment.refused.values())
    world = World(a=4).pool()
    world.core.observe_sync(SyncState(anything, assignment, Connection.CONNECTED, tried=True))
    assert world.settle().lent() or "chat" in assignment.refused
    report = Report("a", *sync_report(world.view(), ()))
    assert decode_report(msgspec.json.encode(report)) == report
    world.tenant("job", 4)
    assert not world.settle().lent()
