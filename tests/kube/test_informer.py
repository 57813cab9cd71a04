"""The informer against the real API server, through a proxy that misbehaves."""

import asyncio
import json
import math
import time
from contextlib import AsyncExitStack

import pytest
from structlog.testing import capture_logs

from gpupoold.kube import informer as module
from gpupoold.kube.client import Client
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Meta, Object, Wire
from tests.support import eventually, node
from tests.support.proxy import (
    Proxy,
    answer,
    cut_line,
    go_silent,
    hang_up,
    hold,
    refuse,
    watch_error,
)

NODES = "/api/v1/nodes"


def is_watch(call):
    return call.is_watch


def is_later_page(call):
    return "continue" in call.query


def read(wire):
    return wire.metadata.name, wire.metadata.labels.get("colour")


def painted(name, colour=None):
    return node(name, labels={"colour": colour})


class Rig:
    def __init__(self, cluster, proxy, client):
        self.cluster, self.proxy, self.client = cluster, proxy, client
        self.changes = []
        self.freshness = []
        self.tasks = []

    def start(self, path=NODES, wire=Object, record=read, **options):
        self.informer = informer = Informer(
            self.client,
            path,
            wire,
            record,
            lambda old, new: self.changes.append((old, new)),
            on_health=lambda: self.freshness.append(informer.fresh),
            **options,
        )
        self.tasks.append(asyncio.create_task(informer.run()))
        return informer

    async def holds(self, **colours):
        await eventually(lambda: dict(self.informer.records.values()), colours)

    async def fresh(self):
        await eventually(lambda: self.informer.fresh)

    async def paint(self, name, colour):
        return await self.cluster.patch(node(name), metadata={"labels": {"colour": colour}})

    @property
    def watches(self):
        return [call for call in self.proxy.calls if call.is_watch]

    async def rewatch_into(self, fault, times=1):
        rule = self.proxy.inject(fault, is_watch, times)
        self.proxy.cut()
        await eventually(lambda: rule.hits)


@pytest.fixture
async def rig(cluster, monkeypatch):
    monkeypatch.setattr(module, "_PAGE_SIZE", 2)
    monkeypatch.setattr(module, "_ABSENT_RETRY", 0.1)
    monkeypatch.setattr(module, "_MAX_BACKOFF", 0.2)
    async with AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(Proxy(cluster.plane))
        client = await stack.enter_async_context(Client.connect(proxy.kubeconfig()))
        rig = Rig(cluster, proxy, client)
        yield rig
        for task in rig.tasks:
            assert task.cancel(), f"the informer died of {task.exception()!r}"
        await asyncio.wait(rig.tasks)


async def test_lists_in_pages_and_then_reports_each_change_to_a_record_once(cluster, rig):
    await cluster.create(*map(painted, "abcde"))
    informer = rig.start()
    await informer.synced.wait()
    assert rig.changes == [(None, (name, None)) for name in "abcde"]
    assert sum(map(is_later_page, rig.proxy.calls)) == 2

    await rig.paint("a", "red")
    await cluster.patch(node("b"), metadata={"labels": {"unread": "yes"}})
    await cluster.delete(node("c"))
    await cluster.create(painted("c", "blue"))
    await rig.holds(a="red", b=None, c="blue", d=None, e=None)
    assert rig.changes[5:] == [
        (("a", None), ("a", "red")),
        (("c", None), None),
        (None, ("c", "blue")),
    ]
    assert informer.counts["lists"] == 1


async def test_changes_are_heard_during_a_list_and_no_older_page_undoes_them(cluster, rig):
    await cluster.create(*map(painted, "abcd"))
    rig.proxy.inject(hold(release := asyncio.Event()), is_later_page)
    informer = rig.start()
    await rig.holds(a=None, b=None)
    await cluster.delete(node("c"))
    await rig.paint("d", "red")
    await cluster.create(painted("e"))
    await rig.holds(a=None, b=None, d="red", e=None)
    assert not informer.synced.is_set() and not informer.fresh

    release.set()
    await rig.fresh()
    assert dict(informer.records.values()) == {"a": None, "b": None, "d": "red", "e": None}


async def test_a_quiet_watch_resumes_from_its_bookmark(cluster, rig, monkeypatch):
    monkeypatch.setattr(module, "_WATCH_SECONDS", 3)  # a bookmark is sent 2 s before the end
    informer = rig.start(query={"labelSelector": "colour"})
    await rig.fresh()
    unseen = await cluster.create(painted("a"))

    def resumed_past_it():
        return int(rig.watches[-1].query["resourceVersion"]) >= int(
            unseen["metadata"]["resourceVersion"]
        )

    await eventually(resumed_past_it)
    assert (informer.counts["lists"], informer.counts["events"]) == (1, 0)


@pytest.mark.parametrize(
    "fault",
    [watch_error(410), refuse(410), refuse(504)],
    ids=["410 as an event", "410 as a status", "504 from a cache that lags"],
)
async def test_lost_history_brings_a_new_list_that_reports_only_the_differences(
    cluster, rig, fault
):
    await cluster.create(*map(painted, "abc"))
    informer = rig.start()
    await rig.fresh()
    rig.proxy.inject(hold(release := asyncio.Event()), lambda call: not call.is_watch, math.inf)
    await rig.rewatch_into(fault)
    await eventually(lambda: not informer.fresh)
    await rig.paint("a", "red")
    await cluster.delete(node("b"))

    release.set()
    await rig.fresh()
    assert rig.changes[3:] == [(("a", None), ("a", "red")), (("b", None), None)]
    assert informer.counts["lists"] == 2


async def test_a_server_restored_to_an_earlier_version_is_listed_again(cluster, rig):
    await cluster.create(painted("a"))
    rig.start()
    await rig.fresh()
    lost = {"metadata": {"name": "lost", "uid": "lost", "resourceVersion": str(10**12)}}
    event = json.dumps({"type": "ADDED", "object": lost}).encode()
    # A restore breaks the watch. One that merely ends counts as broken only in its first second.
    await rig.rewatch_into(answer(event + b"\n<html>\n"))

    await rig.paint("a", "red")

    await rig.holds(a="red")
    assert (None, ("lost", None)) in rig.changes


async def test_nobody_sees_a_page_half_taken_in(cluster, rig, monkeypatch):
    monkeypatch.setattr(module, "_PAGE_SIZE", 10)
    monkeypatch.setattr(module, "_TIME_SLICE", -1)  # it gives way after every object
    await cluster.create(*map(painted, "abc"))
    informer, seen = rig.start(), set()
    await rig.fresh()
    await rig.rewatch_into(go_silent)
    await rig.paint("a", "red")
    await rig.paint("b", "red")
    await cluster.delete(node("c"))

    informer.relist()
    while not informer.fresh:
        seen.add(frozenset(informer.records.values()))
        await asyncio.sleep(0)

    assert seen == {frozenset((name, None) for name in "abc")}
    await rig.holds(a="red", b="red")


async def test_a_page_that_is_too_long_is_asked_for_in_parts(cluster, rig, monkeypatch):
    monkeypatch.setattr(module, "_PAGE_SIZE", 50)
    monkeypatch.setattr(module, "_PAGE_BYTES", 150_000)
    await cluster.create(*(node(name, annotations={"note": "n" * 100_000}) for name in "abc"))
    informer = rig.start()
    await rig.holds(a=None, b=None, c=None)
    assert "1" in [call.query["limit"] for call in rig.proxy.calls if is_later_page(call)]
    assert (informer.counts["lists"], informer.counts["failures"]) == (1, 0)


async def test_an_expired_page_starts_the_list_again(cluster, rig):
    await cluster.create(*map(painted, "abc"))
    rig.proxy.inject(refuse(410), is_later_page)
    informer = rig.start()
    await rig.fresh()
    assert rig.changes == [(None, (name, None)) for name in "abc"]
    assert informer.counts["lists"] == 2


@pytest.mark.parametrize(("failures", "lists"), [(9, 1), (10, 2)])
async def test_a_page_that_fails_is_asked_for_again_but_not_for_ever(cluster, rig, failures, lists):
    await cluster.create(*map(painted, "abc"))
    rig.proxy.inject(refuse(500), is_later_page, failures)
    informer = rig.start()
    await rig.fresh()
    assert (len(informer.records), informer.counts["lists"]) == (3, lists)


@pytest.mark.parametrize(
    "fault",
    [cut_line, hang_up, answer(b""), answer(b"<html>\n"), answer(b"\xff\n"), watch_error(500)],
    ids=["cut line", "hang-up", "empty reply", "not JSON", "not text", "error event"],
)
async def test_a_broken_watch_resumes_with_nothing_lost_and_no_new_list(cluster, rig, fault):
    await cluster.create(painted("a"))
    informer = rig.start()
    await rig.fresh()
    await rig.rewatch_into(fault, times=2)
    await rig.paint("a", "red")
    await rig.paint("a", "blue")
    await rig.holds(a="blue")
    assert [new for _, new in rig.changes] == [("a", None), ("a", "red"), ("a", "blue")]
    await rig.fresh()
    assert informer.counts["lists"] == 1


async def test_a_watch_that_the_server_ends_in_a_burst_is_no_failure(cluster, rig):
    async def one_change(exchange):
        async def first(lines):
            async for line in lines:
                if b'"BOOKMARK"' not in line:
                    yield line
                    return

        return await exchange.forward(first)

    await cluster.create(painted("a"))
    rule = rig.proxy.inject(one_change, is_watch, 3)
    informer = rig.start()
    await rig.fresh()
    for colour in ("red", "green", "blue"):
        await rig.paint("a", colour)
    await rig.holds(a="blue")
    await eventually(lambda: len(rig.watches) > rule.times)
    assert informer.counts["failures"] == 0


async def test_a_silent_connection_is_given_up(cluster, rig, monkeypatch):
    monkeypatch.setattr(module, "_WATCH_SECONDS", 1)
    monkeypatch.setattr(module, "_WATCH_MARGIN", 0.5)
    silence = rig.proxy.inject(go_silent, is_watch)
    informer = rig.start()
    await eventually(lambda: silence.hits)
    await cluster.create(painted("a"))
    await rig.holds(a=None)
    assert informer.counts["failures"] >= 1
    assert informer.counts["lists"] == 1


async def test_retry_after_is_obeyed_and_the_pages_already_read_are_kept(cluster, rig):
    await cluster.create(*map(painted, "abc"))
    rig.proxy.inject(refuse(429, retry_after=1), is_later_page)
    rig.proxy.inject(refuse(429, retry_after=1), is_watch)
    began = time.monotonic()
    informer = rig.start()

    async def time_of_second(kind):
        await eventually(lambda: sum(map(kind, rig.proxy.calls)) >= 2)
        return time.monotonic() - began

    # A lower bound, which no load can break.
    assert min(await asyncio.gather(time_of_second(is_watch), time_of_second(is_later_page))) > 0.99
    await rig.fresh()
    assert (len(informer.records), informer.counts["lists"]) == (3, 1)


async def test_records_are_kept_but_not_fresh_while_the_server_cannot_be_reached(cluster, rig):
    await cluster.create(painted("a"))
    informer = rig.start()
    await rig.fresh()
    await rig.rewatch_into(refuse(503), times=math.inf)
    await eventually(lambda: informer.error and informer.error.status == 503)
    assert rig.freshness[-1] is False
    assert len(informer.records) == 1

    rig.proxy.heal()
    await rig.fresh()
    assert (rig.freshness[-1], informer.error) == (True, None)


async def test_a_list_that_began_before_relist_was_called_is_never_fresh(cluster, rig):
    await cluster.create(*map(painted, "abc"))
    rig.proxy.inject(hold(release := asyncio.Event()), is_later_page)
    fresh_at = []
    informer = rig.start()
    await rig.holds(a=None, b=None)
    await rig.paint("a", "red")
    await rig.holds(a="red", b=None)
    assert informer.partial_list
    informer.relist()
    release.set()
    while not (informer.fresh and informer.counts["lists"] == 2):  # at every turn of the loop
        if informer.fresh:
            fresh_at.append(informer.counts["lists"])
        await asyncio.sleep(0)
    assert (fresh_at, informer.partial_list) == ([], None)


@pytest.mark.parametrize("page_is_older", [True, False])
async def test_changes_are_heard_while_a_relist_awaits_its_first_page_and_are_not_undone(
    cluster, rig, page_is_older
):
    async def late(exchange):
        if not page_is_older:
            asked.set()
            await release.wait()
        async with exchange.upstream() as reply:
            page = await reply.read()
        asked.set()
        await release.wait()
        return await answer(page)(exchange)

    asked, release = asyncio.Event(), asyncio.Event()
    await cluster.create(*map(painted, "ab"))
    informer = rig.start()
    await rig.fresh()
    rig.proxy.inject(late, lambda call: not call.is_watch)
    informer.relist()
    await asked.wait()
    await rig.paint("a", "red")
    await cluster.delete(node("b"))
    await cluster.create(painted("c"))
    await rig.holds(a="red", c=None)

    release.set()
    await rig.fresh()
    await rig.paint("c", "blue")
    await rig.holds(a="red", c="blue")
    assert len(rig.changes) == 6


@pytest.mark.parametrize("cause", ["a relist", "a broken watch"])
async def test_refused_lists_cast_doubt_but_hide_no_change(cluster, rig, cause):
    await cluster.create(painted("a"))
    informer = rig.start()
    await rig.fresh()
    refusals = rig.proxy.inject(refuse(429), lambda call: not call.is_watch, math.inf)
    if cause == "a relist":
        informer.relist()
    else:
        await rig.rewatch_into(refuse(503))
    await eventually(lambda: refusals.hits > 1)

    await rig.paint("a", "red")

    await rig.holds(a="red")
    assert not informer.fresh
    rig.proxy.heal()
    await rig.fresh()


async def test_a_rotated_token_is_picked_up(cluster, rig):
    informer = rig.start()
    await rig.fresh()
    old, new = cluster.plane.tokens["admin"], cluster.plane.tokens["gpupoold"]
    rig.proxy.inject(refuse(401), lambda call: call.token == old, math.inf)
    rig.proxy.kubeconfig(new)
    rig.proxy.cut()
    await cluster.create(painted("a"))
    await rig.holds(a=None)
    assert informer.counts["lists"] == 1


async def test_a_malformed_object_is_skipped_with_one_warning_and_hides_no_other(cluster, rig):
    class Spec(Wire):
        unschedulable: str = ""  # the server sends a boolean

    class Picky(Wire):
        metadata: Meta
        spec: Spec

    await cluster.create(node("a", unschedulable=True), node("b"))
    with capture_logs() as logs:
        await rig.start(wire=Picky).synced.wait()
        await rig.paint("a", "red")
        await rig.paint("b", "red")
        await rig.holds(b="red")
    assert [line["name"] for line in logs if line["event"] == "skipping an object"] == ["/a"]
    await cluster.patch(node("a"), spec={"unschedulable": False})
    await rig.holds(a="red", b="red")


async def test_an_optional_resource_is_empty_until_installed_and_again_once_removed(cluster, rig):
    version = {"name": "v1", "served": True, "storage": True}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{**version, "schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    }
    informer = rig.start("/apis/example.com/v1/widgets", optional=True)
    await informer.synced.wait()
    assert (informer.records, informer.counts["failures"]) == ({}, 0)

    await cluster.create(definition)
    await cluster.create(
        {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}}
    )
    await rig.holds(w=None)
    await cluster.delete(definition)
    await rig.holds()
    await eventually(lambda: informer.error and informer.error.status == 404)


@pytest.mark.parametrize("status", [403, 404])
async def test_a_server_that_is_starting_does_not_empty_an_optional_resource(
    cluster, rig, monkeypatch, status
):
    monkeypatch.setattr(module, "_SERVER_START", 600)
    await cluster.create(painted("a"))
    informer = rig.start(optional=True)
    await rig.fresh()
    rig.proxy.inject(hang_up)
    starting = rig.proxy.inject(refuse(status), times=math.inf)
    rig.proxy.cut()
    await eventually(lambda: starting.hits >= 3)
    assert rig.changes == [(None, ("a", None))]
    assert not informer.fresh
    assert informer.error.status not in (403, 404)

    monkeypatch.setattr(module, "_SERVER_START", 0)
    await rig.holds()
    assert informer.error.status == status


async def test_a_required_resource_that_is_missing_never_counts_as_empty(rig):
    informer = rig.start("/apis/example.com/v1/gadgets")
    await eventually(lambda: informer.counts["failures"] >= 2)
    assert (informer.error.status, informer.synced.is_set()) == (404, False)
