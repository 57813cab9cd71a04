"""Closed loops of clients, on an engine that orders its queue as vLLM does."""

import heapq
import itertools
from collections import defaultdict, deque

import pytest

from gpupoold.gateway.teams.fair_queue import FairQueue

START = 2_000_000_000
SLOTS = 8


def waits(clients, rate, gateway_of=lambda team, number: number % 3, fair=True):
    """Each team's waits, for up to half an hour after a reclaim has cut the rate to a tenth."""
    gateways, queue, begun = defaultdict(FairQueue), [], set()
    running, cut = deque(), START + min(60, 300 / rate)
    numbers, waited, now = itertools.count(), defaultdict(list), START

    def send(team, client):
        gateway = gateways[gateway_of(team, client)]
        place = gateway.join(team, 1, now)
        place.begun = lambda: place in begun
        heapq.heappush(queue, (place.priority * fair, next(numbers), now, place, gateway, client))

    for team, count in clients.items():
        for client in range(count):
            send(team, client)
    while now < cut + min(1800, 9000 / rate):
        *_, arrived, place, gateway, client = heapq.heappop(queue)
        begun.add(place)
        if now > cut:
            waited[place.team].append(now - arrived)
        now += 1 / rate if now > cut else 0.1 / rate
        running.append((place, gateway, client))
        if len(running) == SLOTS:
            place, gateway, client = running.popleft()
            gateway.leave(place)
            send(place.team, client)
    return waited


@pytest.mark.parametrize("rate", [0.5, 5])
def test_a_quiet_team_goes_ahead_of_a_flood(rate):
    clients = {"flood": 600, "quiet": 1}
    assert max(waits(clients, rate, fair=False)["quiet"]) > 300 / rate
    waited = waits(clients, rate)
    assert sum(waited["quiet"]) / len(waited["quiet"]) < 10 / rate
    assert len(waited["flood"]) > len(waited["quiet"])


@pytest.mark.parametrize("rate", [1, 5, 50, 200])
def test_floods_of_any_size_are_served_about_equally(rate):
    served = list(map(len, waits({"a": 60, "b": 150, "c": 300}, rate).values()))
    assert max(served) < 2 * min(served)


def test_many_quiet_teams_do_not_shut_out_a_busy_one():
    waited = waits({"busy": 30, **dict.fromkeys(map(str, range(20)), 1)}, 5)
    assert len(waited["busy"]) > len(waited["0"]) / 2


def test_a_team_is_not_left_behind_a_flood_that_its_gateway_does_not_see():
    waited = waits({"flood": 100, "quiet": 1}, 5, gateway_of=lambda team, _: team)
    assert max(waited["quiet"]) < min(waited["flood"][200:])


def test_long_replies_that_joined_at_the_front_do_not_hold_it_back():
    queue, places = FairQueue(), deque()
    queue.join("flood", 1000, START).begun = lambda: True
    for now in range(START, START + 3600, 10):
        places.append(queue.join("unstreamed", 1, now))
        if len(places) > 6:
            queue.leave(places.popleft())
    assert places[-1].priority > FairQueue().join("a", 1, now - 80).priority


@pytest.mark.parametrize("now", [0, START, 1e11])
def test_a_priority_is_behind_probes_and_fits_vllm_whatever_the_clock_says(now):
    assert 0 < FairQueue().join("a", 1, now).priority < 2**31
