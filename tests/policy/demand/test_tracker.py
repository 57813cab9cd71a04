"""How demands come, change and go."""

import attrs

from gpupoold.policy.demand import schedulers
from tests.support import kueue_objects as k
from tests.support import scheduler_objects as o
from tests.support.feed import Feed, read


def test_a_pod_is_served_by_binding_and_not_by_going():
    feed = Feed(o.pod("binds", 1), o.pod("goes", 1))
    assert feed.put(o.pod("binds", 1, nodeName="n")) == {"uid-binds"}
    assert "uid-binds" in feed.demands.served
    assert feed.delete(o.pod("goes")) == {"uid-goes"}
    assert "uid-goes" not in feed.demands.served


def test_pods_of_one_controller_have_one_owner():
    owner = {"ownerReferences": [{"uid": "job", "controller": True}]}
    siblings = [made | {"metadata": made["metadata"] | owner} for made in map(o.pod, "ab")]
    demands = Feed(*siblings, o.pod("c")).demands.current
    assert sorted(each.owner for each in demands.values()) == ["job", "job", "uid-c"]


def test_so_have_replicas_in_groups_of_one_and_a_real_gang_is_its_own_owner():
    groups = [o.kai_group("a", 1), o.kai_group("b", 1), o.kai_group("gang", 2)]
    members = [o.kai_pod(*each, 1) for each in (("a", 0), ("b", 0), ("gang", 0), ("gang", 1))]
    for made in members:
        made["metadata"]["ownerReferences"] = [{"uid": "web", "controller": True}]
    owners = [each.owner for each in Feed(*groups, *members).demands.current.values()]
    assert sorted(owners) == ["KAI/default/gang", "web", "web"]


def test_a_change_that_does_not_matter_changes_no_demand():
    launcher = o.volcano_pod("job", 0, 0, task="launcher")
    workers = [o.volcano_pod("job", index, 8, cpu=index + 1) for index in range(2)]
    feed = Feed(o.volcano_group("job", 3, 16), launcher, *workers)
    assert not feed.put(o.volcano_pod("job", 0, 8, cpu=1, verdict="Schedulable"))
    assert not feed.put(o.volcano_pod("job", 0, 0, task="launcher", verdict="Schedulable"))
    assert not feed.put(o.volcano_queue("default", allocated=8))


def test_a_kueue_job_is_one_demand_from_its_queue_to_its_last_binding():
    feed = Feed(k.kueue_workload("job", 2, o.pod_spec(8)))
    key = feed.only.key
    steps = [
        (k.kueue_workload("job", 2, o.pod_spec(8), "QuotaReserved", ""), "2x8 soon"),
        (k.kueue_pod("job", 0, 8, gated=True), "2x8 soon"),
        (k.kueue_pod("job", 0, 8, verdict=""), "2x8 soon"),
        (k.kueue_pod("job", 0, 8, nodeName="a"), "1x8 soon"),
        (k.kueue_pod("job", 1, 8, gated=True), "1x8 soon"),
        (k.kueue_pod("job", 1, 8, verdict=""), "1x8 soon"),
    ]
    for made, expected in steps:
        feed.put(made)
        assert (feed.only.key, feed.summary) == (key, [expected])
        assert feed.only.linger > 10
    assert feed.put(k.kueue_pod("job", 1, 8, nodeName="b")) == {key}
    assert key in feed.demands.served


def test_kueue_pods_seen_before_their_admission_are_not_counted_twice():
    feed = Feed(k.kueue_workload("job", 2, o.pod_spec(8)))
    feed.put(k.kueue_pod("job", 0, 8, nodeName="a"))
    assert feed.summary == ["1x8 soon"]
    feed.put(k.kueue_pod("job", 1, 8, nodeName="b"))
    assert feed.summary == []


def test_a_kueue_job_that_loses_its_quota_stops_asking():
    feed = Feed(k.kueue_workload("job", 2, o.pod_spec(8)))
    [key] = feed.put(k.kueue_workload("job", 2, o.pod_spec(8), "WaitingForQuota", k.NO_QUOTA))
    assert key not in feed.demands.current
    assert key not in feed.demands.served


def test_pods_that_finish_do_not_bring_a_kueue_job_back():
    feed = Feed(k.kueue_workload("job", 2, o.pod_spec(8)))
    bound = [k.kueue_pod("job", index, 8, nodeName="a") for index in range(2)]
    feed.put(k.kueue_workload("job", 2, o.pod_spec(8), "QuotaReserved"), *bound)
    assert not feed.delete(*bound)


def test_a_volcano_job_is_one_demand_from_its_queue_to_its_last_binding():
    feed = Feed(o.volcano_group("job", 2, 16, phase="Pending"))
    key = feed.only.key
    steps = [
        (o.volcano_group("job", 2, 16), "2x8 soon"),
        (o.volcano_pod("job", 0, 8, verdict=""), "2x8 soon"),
        (o.volcano_pod("job", 1, 8, verdict=""), "2x8 soon"),
        (o.volcano_pod("job", 0, 8, nodeName="a"), "1x8 soon"),
    ]
    for made, expected in steps:
        feed.put(made)
        assert (feed.only.key, feed.summary) == (key, [expected])
    assert feed.put(o.volcano_pod("job", 1, 8, nodeName="b")) == {key}
    assert key in feed.demands.served


def test_a_queue_that_gains_room_lets_its_jobs_ask():
    feed = Feed(o.volcano_group("job", 1, 8, phase="Pending"), o.volcano_queue("default", 8, 8))
    assert feed.summary == []
    feed.put(o.volcano_queue("default", 8, 0))
    assert feed.summary == ["1x8 soon"]


def test_pods_beyond_the_minimum_ask_only_while_the_gang_is_whole():
    first, second = (o.coscheduling_pod("job", index, 1, nodeName="n") for index in range(2))
    extras = [o.coscheduling_pod("job", index, 1) for index in (2, 3, 4)]
    feed = Feed(o.coscheduling_group("job", 2), first, second, *extras)
    assert feed.summary == ["1x1 now"] * 3
    feed.delete(first, second)
    assert feed.summary == ["2x1 now"]


def test_a_member_that_is_leaving_does_not_count():
    leaving = o.coscheduling_pod("job", 0, 1, nodeName="n")
    leaving["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    feed = Feed(o.coscheduling_group("job", 2), leaving, o.coscheduling_pod("job", 1, 1))
    assert feed.summary == []


def test_members_keep_a_label_only_if_something_selects_on_it():
    members = [o.coscheduling_pod("job", index, 1) for index in range(3)]
    feed = Feed(o.coscheduling_group("job", 3), *members)
    assert feed.summary == ["3x1 now"]
    term = {"labelSelector": {"matchLabels": {"index": "0"}}, "topologyKey": "zone"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    feed.put(o.pod("aloof", nodeName="n", affinity=apart))
    assert sorted(each.shape.labels["index"] for each in feed.only.pod_sets) == ["0", "1", "2"]


def test_a_group_survives_the_removal_of_its_deleted_namesake():
    old = read(k.kueue_workload("job", 1, o.pod_spec(8)))
    new = attrs.evolve(old)
    demands = Feed().demands
    for change in ((None, old), (None, new), (old, None)):
        demands.group_changed(*change)
    assert len(demands.refresh()) == 1


def test_a_large_gang_costs_the_same_for_each_pod(monkeypatch):
    looked_at = []
    needs = schedulers.needs
    monkeypatch.setattr(schedulers, "needs", lambda *args: looked_at.append(args) or needs(*args))
    feed = Feed(o.coscheduling_group("job", 512))
    for state in ({"verdict": ""}, {}, {"nodeName": "n"}):
        for index in range(512):
            feed.put(o.coscheduling_pod("job", index, 8, **state))
            assert all(len(each.pod_sets) == 1 for each in feed.demands.current.values())
    assert 512 <= len(looked_at) <= 4 * 512
