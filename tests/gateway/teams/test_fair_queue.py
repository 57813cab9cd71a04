"""Closed loops of clients, on an engine that orders its queue as vLLM does."""

import heapq
import itertools
from collections import defaultdict, deque

import pytest

from gpupoold.gateway.teams.fair_queue import FairQueue

START = 2_000_000_000
SLOTS = 8


def waits(clients, rate, gateway_of=lambda team, number: number % 3, fair=True):
    """Each team's waits, in the half hour after a reclaim has cut the fleet's rate to a tenth."""
    gateways, queue, begun = defaultdict(FairQueue), [], set()
    running = deque()
    numbers, waited, now = itertools.count(), defaultdict(list), START

    def send(team, client):
        gateway = gateways[gateway_of(team, client)]
        place = gateway.join(team, 1, now)
        place.begun = lambda: place in begun
        heapq.heappush(queue, (place.priority * fair, next(numbers), place, gateway, client))

    for team, count in clients.items():
        for client in range(count):
            send(team, client)
    while now < START + 1860:
        *_, place, gateway, client = heapq.heappop(queue)
        begun.add(place)
        if now > START + 60:
            waited[place.team].append(now - place.arrived)
        now += 1 / rate if now > START + 60 else 0.1 / rate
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


@pytest.mark.parametrize("rate", [1, 5])
def test_floods_of_any_size_are_served_about_equally(rate):
    served = list(map(len, waits({"a": 60, "b": 150, "c": 300}, rate).values()))
    assert max(served) < 2 * min(served)


def test_many_quiet_teams_do_not_shut_out_a_busy_one():
    waited = waits({"busy": 30, **dict.fromkeys(map(str, range(20)), 1)}, 5)
    assert len(waited["busy"]) > len(waited["0"]) / 2


def test_a_team_is_not_left_behind_a_flood_that_its_gateway_does_not_see():
    waited = waits({"flood": 100, "quiet": 1}, 5, gateway_of=lambda team, _: team)
    assert max(waited["quiet"]) < min(waited["flood"][200:])


@pytest.mark.parametrize("now", [0, START, 1e11])
def test_a_priority_is_behind_probes_and_fits_vllm_whatever_the_clock_says(now):
    assert 0 < FairQueue().join("a", 1, now).priority < 2**31
