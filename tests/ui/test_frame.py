from gpupoold.cli.week import open_hours
from gpupoold.ui.frame import waiting_tenants, week_of, workload_rows
from tests.support.world import World


def week(world):
    view = world.view()
    return week_of(view, view.pools["pool"], open_hours)


def waiting(world):
    return waiting_tenants(world.view(), world.core.observed.demands.current.values())


def test_the_week_is_in_the_pools_zone_and_leaves_out_blackouts_that_are_over():
    schedule = {
        "mode": "scheduled",
        "timezone": "Pacific/Auckland",  # where it is 01:00 on Tuesday
        "windows": [{"days": ["mon"], "start": "19:00", "end": "07:00"}],
        "blackouts": [
            {"start": "2027-02-01T00:00", "end": "2027-02-02T00:00"},
            {"start": "2027-01-04T00:00", "end": "2027-01-04T20:00"},
        ],
    }

    shown = week(World(a=1).pool(schedule=schedule))

    assert shown["now"] == {"day": "tue", "clock": "01:00"}
    assert [shown["days"][day] for day in ("mon", "tue", "wed")] == [
        ["19:00-24:00"],
        ["00:00-07:00"],
        [],
    ]
    assert shown["next"] == "closes Tue 2027-01-05 07:00"
    assert shown["blackouts"] == ["Mon 2027-02-01 00:00 to Tue 2027-02-02 00:00"]


def test_a_closed_pool_says_when_it_opens_and_an_invalid_one_has_no_week():
    windows = [{"start": "18:00", "end": "24:00"}]
    world = World(a=1).pool(schedule={"mode": "scheduled", "windows": windows})

    assert week(world)["next"] == "opens Mon 2027-01-04 18:00"
    assert week(world.change("pool", problem="spec.schedule.timezone: unknown")) is None


def test_a_workload_says_what_keeps_it_short():
    world = World(a=2).pool().workload("chat", 3).workload("lost", 1, profile="missing")

    chat, lost = workload_rows(world.settle().store_statuses().view())

    assert (chat["model"], chat["ready"], chat["desired"], chat["invalid"]) == ("chat", 2, 3, False)
    assert chat["summary"].endswith("no GPU is free to lend")
    assert lost["invalid"] and "no InferenceProfile 'missing'" in lost["summary"]


def test_a_workload_with_no_resource_is_known_by_its_borrowers():
    [row] = workload_rows(World(a=2).pool().workload("chat", 2).settle().remove("chat").view())

    assert (row["model"], row["ready"], row["desired"]) == ("chat", 2, None)


def test_a_backlog_does_not_hide_the_tenant_that_room_is_cleared_for():
    world = World(a=2).pool().workload("chat", 2).settle().tenant("zebra", 2)
    world.tenant("no-gpu", 0, requests={"cpu": 10**9})
    for index in range(30):
        world.tenant(f"huge-{index}", 16)
    world.think()

    shown = waiting(world.store_statuses())

    assert (shown["total"], len(shown["rows"])) == (31, 20)
    first, second, *_ = shown["rows"]
    assert (first["kind"], first["name"].endswith("/zebra"), first["gpus"]) == ("pod", True, 2)
    assert first["message"] == "room is being cleared for it on a"
    assert (second["gpus"], second["message"]) == (16, None)
