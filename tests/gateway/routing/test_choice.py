"""Which replica a request gets, from the router alone."""

import json
import random
from collections import Counter

import pytest

from gpupoold.api.records import Borrower, EngineTraits, Shape
from gpupoold.gateway.metrics import GatewayMetrics
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.completions import Completions
from gpupoold.gateway.protocols.prefix import prefix_of
from gpupoold.gateway.routing.router import Router


def text(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


SYSTEM = text("system", 6000)


def turns(number, turn, size=1000):
    return [text(f"{number} {at}", size + number * 4 % 7 * 20) for at in range(2 * turn + 1)]


def messages(*texts, system=SYSTEM):
    said = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *said]}


def chat(number, turn=0):
    return messages(*turns(number, turn, size=20))


# In these, nothing marks the end of what all conversations share.
UNMARKED = {
    "a template in the first message": lambda n, t: messages(SYSTEM + "".join(turns(n, t))),
    "examples as turns": lambda n, t: messages(*turns(-1, 1), "Yes.", *turns(n, t)),
    "one text": lambda n, t: {"prompt": SYSTEM + "".join(turns(n, t))},
    "token ids": lambda n, t: {"prompt": list((SYSTEM + "".join(turns(n, t))).encode())},
    "one cache key for all": lambda n, t: {**chat(n, t), "prompt_cache_key": "app"},
}


def borrower(name, gpus=1, tflops=0):
    fixed = name, name, "pool", "pool", "chat", "m", "", 0, "node", "gpu"
    traits = EngineTraits(card_tflops=tflops)
    return Borrower(*fixed, Shape({"gpu": gpus}), 0, 30, address="a:1", ready=True, traits=traits)


class Fleet:
    def __init__(self, borrowers=None):
        self.router = Router({}, GatewayMetrics())
        for each in borrowers or map(borrower, "abcd"):
            self.router.borrower_changed(None, each)
        self.replicas = {each.name: each for each in self.router.replicas_of("m")}

    def pick(self, body, stays=False):
        protocol = ChatCompletions() if "messages" in body else Completions()
        request = protocol.parse(json.dumps({"model": "m", **body}).encode())
        replica = self.router.pick(request, (), resumes=False, local=False)
        replica.load += stays
        return replica.name

    def homes(self, count=200, shape=chat, turn=0):
        return [self.pick(shape(number, turn)) for number in range(count)]


def test_chats_with_one_system_prompt_are_spread_and_each_stays_where_it_began():
    fleet = Fleet()
    homes = fleet.homes()
    assert max(Counter(homes).values()) < 1.3 * 200 / 4
    assert homes == fleet.homes(turn=1) == fleet.homes(turn=9)


@pytest.mark.parametrize("shape", UNMARKED.values(), ids=UNMARKED)
def test_gateways_learn_where_conversations_part_and_then_agree(shape):
    one, other = Fleet(), Fleet(map(borrower, "dcba"))
    for number in range(1000, 1040):
        one.pick(shape(number, 0))
        other.pick(shape(number + 1000, 0))
    homes = one.homes(40, shape)
    assert max(Counter(homes).values()) < 20
    assert homes == one.homes(40, shape, turn=1) == other.homes(40, shape, turn=2)


def test_short_questions_after_one_long_prompt_are_spread():
    assert len(set(Fleet().homes(60, lambda n, _: {"prompt": SYSTEM + text(n, 10)}))) == 4


def test_a_conversation_that_grows_slowly_or_is_tried_again_is_not_taken_for_many():
    fleet, start = Fleet(), text("own", 100_000)
    prompts = [start + "and so on " * turn for turn in range(50) for _ in range(2)]
    assert len({fleet.pick({"prompt": prompt}) for prompt in prompts}) == 1


def test_a_cache_key_holds_together_what_begins_differently():
    def keyed(number, turn):
        return {**chat(10 * number + turn), "prompt_cache_key": f"session {number}"}

    fleet = Fleet()
    assert len(set(homes := fleet.homes(30, keyed))) == 4
    assert homes == fleet.homes(30, keyed, turn=1)


def test_one_prompt_under_many_salts_is_spread_since_they_share_no_cache():
    assert len(set(Fleet().homes(30, lambda n, _: {**chat(0), "cache_salt": str(n)}))) == 4


def test_a_message_is_the_same_as_a_string_and_in_parts():
    parts = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    assert prefix_of(messages(parts)) == prefix_of(messages(SYSTEM)) != ()


@pytest.mark.parametrize("odd", [None, 1, 1.5, True, {}, [], [None], [[1]], [{"text": 1}], [1, ""]])
def test_a_field_of_any_type_is_left_for_the_engine_to_judge(odd):
    assert prefix_of({"messages": odd}) == prefix_of({"prompt": odd}) == ()
    assert prefix_of({**chat(0), "prompt_cache_key": odd, "cache_salt": odd})
    assert prefix_of(messages(odd, odd))


def test_a_prefix_is_short_however_long_the_prompt():
    assert len(prefix_of(messages(*["x" * 100_000] * 100))) < 60


def test_a_drain_moves_only_that_replicas_share_and_spreads_it():
    fleet = Fleet()
    before = fleet.homes()
    fleet.replicas["a"].draining = True
    moves = {(old, new) for old, new in zip(before, fleet.homes(), strict=True) if old != new}
    assert moves == {("a", "b"), ("a", "c"), ("a", "d")}


def test_a_new_replica_takes_only_its_share_of_a_busy_fleet():
    fleet = Fleet()
    for replica in fleet.replicas.values():
        replica.load = 10
    before = fleet.homes(600)
    fleet.router.borrower_changed(None, borrower("e"))
    moved = [new for old, new in zip(before, fleet.homes(600), strict=True) if old != new]
    assert 0.15 < moved.count("e") / 600 < 0.25
    assert len(moved) / 600 < 0.3


@pytest.mark.parametrize("stays", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(
    ("cards", "shares"),
    [
        ([(1, 900), (1, 300)], [3, 1]),
        ([(4, 100), (1, 200), (2, 100)], [2, 1, 1]),
        ([(1, 0), (3, 0)], [1, 3]),
        ([(1, 0), (1, 300), (1, 300), (1, 900)], [1, 1, 1, 3]),
    ],
)
def test_replicas_are_weighed_by_their_cards(cards, shares, stays):
    fleet = Fleet([borrower(str(at), *each) for at, each in enumerate(cards)])
    got = Counter(fleet.pick({"prompt": text(n, 100)}, stays) for n in range(1000))
    expected = [share / sum(shares) for share in shares]
    assert [got[name] / 1000 for name in fleet.replicas] == pytest.approx(expected, abs=0.04)


def test_a_prompt_too_short_to_cache_goes_to_the_least_loaded_for_its_cards():
    fleet = Fleet([borrower("a", 3), borrower("b", 1)])
    assert Counter(fleet.pick({"prompt": "Hi"}, stays=True) for _ in range(8)) == {"a": 6, "b": 2}


def test_a_flood_of_one_prompt_stays_within_the_bound():
    fleet = Fleet()
    assert max(Counter(fleet.pick(chat(0), stays=True) for _ in range(400)).values()) < 130


def test_a_busy_replica_that_gets_too_much_sheds_the_same_conversations_at_each_turn():
    fleet = Fleet()
    homes = fleet.homes()
    fleet.replicas["a"].load = 3
    shed = []
    for turn in (1, 2):
        shed.append(set())
        for number in (n for n, home in enumerate(homes) if home == "a"):
            fleet.replicas["a"].sent, fleet.replicas["a"].due = 1150, 1000
            shed[-1].add((number, fleet.pick(chat(number, turn))))
    assert shed[0] == shed[1]
    assert 0.2 < sum(name != "a" for _, name in shed[0]) / len(shed[0]) < 0.7


def test_a_conversation_overflows_to_the_same_place_on_every_gateway_and_then_returns():
    home, places = Fleet().pick(chat(0)), set()
    for turn in range(5):
        fleet = Fleet()
        fleet.replicas[home].load = 50
        places.add(fleet.pick(chat(0, turn)))
        fleet.replicas[home].load = 0
        assert fleet.pick(chat(0, turn + 1)) == home
    assert len(places - {home}) == len(places) == 1
