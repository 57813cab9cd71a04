"""gpupoold's own series, read back from a real Prometheus."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from gpupoold.history.lending import read_report
from gpupoold.reports.records import Waits
from gpupoold.sandbox.kubelets import default_engine
from gpupoold.settings.errors import UserError
from tests.gateway.rig import CHAT, Reading, client_of
from tests.support import eventually, node, pool, tenant, workload
from tests.support.prometheus import DAY, HOUR, T0

BY_MODEL = "gpupoold_workload_serving_gpu_seconds_total"
WAIT = "gpupoold_tenant_wait_seconds"


class Process:
    def __init__(self, store, instance, start, end, **target):
        self.store, self.start, self.end = store, start, end
        self.target = {"job": "gpupoold", "instance": instance, **target}
        self.add("process_start_time_seconds", T0 + start - 1)

    def add(self, name, value, start=None, **labels):
        start = self.start if start is None else start
        self.store.add(name, start, self.end, value, **self.target, **labels)

    def grow(self, name, per_second, start=None, **labels):
        start = self.start if start is None else start
        self.add(name, lambda at: (at - start) * per_second, start, **labels)

    def lead(self, start=None, released=False):
        """Of 16 GPUs, tenants hold 6. Borrowers hold 8, and serve on 7."""
        for name, share in (("a", 0.25), ("b", 0.75)):
            self.add("gpupoold_gpus", 6 * share, start, pool=name, state="tenant")
            self.add("gpupoold_gpus", 8 * share, start, pool=name, state="lent")
            self.grow("gpupoold_idle_gpu_seconds_total", 10 * share, start, pool=name)
            self.grow("gpupoold_lent_gpu_seconds_total", 8 * share, start, pool=name)
            if not released:
                self.grow("gpupoold_serving_gpu_seconds_total", 7 * share, start, pool=name)
        for name, gpus in {} if released else {"chat": 6, "embed": 1}.items():
            self.grow(BY_MODEL, gpus, start, workload=name, model=f"org/{name}")
            self.add("gpupoold_workload_down", 0, start, workload=name, model=f"org/{name}")
        return self

    def wait(self, at, seconds):
        """The histogram has no series until then."""
        for bound in ("1", "5", "300", "+Inf"):
            self.add(f"{WAIT}_bucket", seconds <= float(bound), at, le=bound)
        self.add(f"{WAIT}_sum", seconds, at)

    def answer(self, at, team, model, requests, prompt, completion):
        self.add("gpupoold_gateway_requests_total", requests, at, model=model, outcome="completed")
        self.add("gpupoold_gateway_requests_total", 1000, at, model=model, outcome="refused")
        for kind, count in (("prompt", prompt), ("completion", completion)):
            self.add("gpupoold_gateway_tokens_total", count, at, key="k", model=model, kind=kind)
            if team:
                labels = {"team": team, "model": model, "kind": kind}
                self.add("gpupoold_gateway_team_tokens_total", count, at, **labels)
        if team:
            labels = {"team": team, "outcome": "continued"}
            self.add("gpupoold_gateway_team_requests_total", requests, at, **labels)


async def read(store):
    done = []
    async with store.client() as prometheus:
        report = await read_report(prometheus, 2 * DAY, "UTC", None, done.append)
    assert done == sorted(done) and 0.5 < done[-1] <= 1
    return report


def hours(report):
    gpus = report.gpu_hours
    return gpus.total, gpus.tenant, gpus.idle, gpus.lent, gpus.serving


def uses(listed):
    return [
        (u.name, round(u.serving_gpu_hours, 1), u.requests, u.prompt_tokens, u.completion_tokens)
        for u in listed
    ]


def noted(report, words):
    return any(words in note for note in report.notes)


async def test_gpu_time_counts_once_through_standbys_restarts_and_double_scraping(store):
    for job in ("pods", "services"):
        Process(store, "a", 900, 5400, job=job).lead().wait(1200, 0.5)
        Process(store, "b", 900, 9000, job=job).lead(5400).wait(7800, 4)
        restarted = Process(store, "b", 9000, 4 * HOUR + 900, job=job).lead()
        for reason in ("TenantReclaim", "ScaleDown"):
            drains = lambda at: 3 * (at > 12000)  # noqa: E731
            restarted.add("gpupoold_drains_total", drains, pool="a", reason=reason)

    report = await read(store)

    assert (report.start, report.end) == (T0 + 900, T0 + 4 * HOUR + 900)
    assert hours(report) == approx((64, 24, 40, 32, 28), rel=0.01)
    assert [hour.start - T0 for hour in report.timeline] == [0, HOUR, 2 * HOUR, 3 * HOUR, 4 * HOUR]
    assert all(hour[1:] == approx((16, 6, 8, 7), rel=0.02) for hour in report.timeline)
    assert report.reclaims == 3
    assert report.added_wait == Waits(2, approx(2.25), approx(4.92), None)
    assert [each.name for each in report.models] == ["org/chat", "org/embed"]
    assert noted(report, "none of the gateway's series") and not noted(report, "version")


async def test_a_gap_is_left_out_and_what_was_counted_before_it_is_not_counted_again(store):
    operator = Process(store, "a", 0, 5 * HOUR).lead()
    operator.wait(600, 900)
    Process(store, "gateway", 0, 5 * HOUR).answer(600, "red", "org/chat", 5, 100, 50)
    store.lose(5400, 3 * HOUR + 1800)

    report = await read(store)

    assert hours(report) == approx((48, 18, 30, 24, 21), rel=0.01)
    assert [(hour.start - T0) / HOUR for hour in report.timeline] == [0, 1, 3, 4]
    assert all(hour[1:] == approx((16, 6, 8, 7), rel=0.02) for hour in report.timeline)
    assert uses(report.teams) == [("red", 18, 5, 100, 50)]
    assert report.added_wait == Waits(1, 900, 300, None)
    assert noted(report, "a gap of 2h") and noted(report, "more than 300 s")


async def test_teams_share_each_models_hours_by_their_tokens_under_any_of_its_names(store):
    operator = Process(store, "a", 0, 2 * HOUR).lead()
    operator.add("gpupoold_workload_other_names", 1, workload="chat", model="alias")
    Process(store, "one", 0, 2 * HOUR).answer(600, "red", "org/chat", 30, 200, 100)
    late = Process(store, "two", 4200, 2 * HOUR)
    late.answer(4200, "blue", "alias", 10, 50, 50)
    late.answer(6000, "green", "org/embed", 4, 40, 0)

    report = await read(store)

    assert uses(report.models) == [("org/chat", 12, 40, 250, 150), ("org/embed", 2, 4, 40, 0)]
    assert uses(report.teams) == [
        ("red", 9, 30, 200, 100),
        ("blue", 3, 10, 50, 50),
        ("green", 2, 4, 40, 0),
    ]
    assert report.added_wait == Waits(0, 0, 0, None)


async def test_the_first_release_gives_what_it_has_and_says_what_it_lacks(store):
    Process(store, "a", 0, 2 * HOUR).lead(released=True)
    Process(store, "gateway", 0, 2 * HOUR).answer(600, "", "org/chat", 5, 100, 50)

    report = await read(store)

    assert hours(report) == approx((32, 12, 20, 16, 16), rel=0.01)
    assert uses(report.models) == [("org/chat", 0, 5, 100, 50)]
    assert uses(report.teams) == [("k", 0, 0, 100, 50)]
    for words in ("all lent time counts as serving", "serving time by model", "API keys stand in"):
        assert noted(report, words)


async def test_no_operator_and_two_clusters_are_errors(store):
    with pytest.raises(UserError, match="no series of gpupoold_gpus; it must scrape an operator"):
        await read(store)
    for cluster in "ab":
        Process(store, "a", 0, HOUR, cluster=cluster).lead()
    with pytest.raises(UserError, match='several clusters, such as cluster="a" and cluster="b"'):
        await read(store)


async def test_the_real_operators_and_gateways_pages_make_a_report(cluster, store):
    async def scrape(start, end):
        for instance, daemon in (("operator", operator), ("gateway", gateway)):
            for family in text_string_to_metric_families((await daemon.get("/metrics"))[1]):
                for each in family.samples:
                    store.add(each.name, start, end, each.value, instance=instance, **each.labels)

    cluster.kubelets.engines = default_engine
    chat = workload(replicas=2, servedNames=["chat", "alias"])
    await cluster.create(node("a", 2), pool(), chat)
    operator = await cluster.operator(wait=False)
    gateway = await cluster.gateway(overlay={"gateway": {"teams": {"default": {}}}})
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model="alias"), 2)
    await eventually(lambda: operator.metric("gpupoold_workload_replicas", state="ready"), 2)
    await scrape(0, 1800)
    async with client_of(gateway.urls["gateway"] + "/v1") as client:
        await Reading(client, CHAT | {"model": "alias"})
    await cluster.running(await cluster.create(tenant("train", preempts=False)))
    await eventually(lambda: operator.metric("gpupoold_gpus", state="tenant"), 1)
    await eventually(lambda: operator.metric(f"{WAIT}_count"), 1)
    await eventually(lambda: operator.metric(BY_MODEL))
    await scrape(1800, HOUR)

    report = await read(store)

    (model,), (team,) = report.models, report.teams
    assert (model.name, model.requests, team.name, team.requests) == ("chat", 1, "default", 1)
    assert model.completion_tokens == team.completion_tokens > 0
    assert model.serving_gpu_hours == approx(report.gpu_hours.serving, rel=0.01)
    assert team.serving_gpu_hours == approx(model.serving_gpu_hours) and team.serving_gpu_hours
    assert (report.gpu_hours.tenant, report.reclaims, report.added_wait.tenants) == (0.5, 1, 1)

    await cluster.delete(chat)

    async def has_its_series():
        return f"{BY_MODEL}{{" in (await operator.get("/metrics"))[1]

    await eventually(has_its_series, False)
