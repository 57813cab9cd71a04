"""Chooses among replicas by weighted rendezvous hashing, within two bounds on load.

A key ranks the replicas in an order that depends on their names and weights alone. So gateways
agree, and a replica that leaves or joins moves only its own share of the keys.
"""

from collections.abc import Sequence
from math import log
from statistics import median_low

from gpupoold.gateway.routing.upstream import Upstream, load_of

# A replica is passed over while its open requests exceed its share by this factor, and by some
# room. The room grows with the request, since a longer prompt has more to lose by a cache miss.
_OPEN_BOUND = 1.25
_ROOM = 4
_BYTES_PER_ROOM = 2 << 10
# Open requests are too few to show a lasting excess, so what it was sent of late is bounded too.
# Past this bound its weight falls, by half for each further 5%. It so loses the keys that it won
# most narrowly, which are the same at each turn and on each gateway.
_RECENT_BOUND = 1.1
_RECENT_ROOM_IN_REQUESTS = 2
_STEEPNESS = 15
_RECENT = 100  # requests for each replica

_MASK = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, as in Fibonacci hashing


def shares_of(replicas: Sequence[Upstream]) -> list[float]:
    """By their cards. One that is not known counts as the median of those that are."""
    usual = median_low([each.card_tflops for each in replicas if each.card_tflops] or [1])
    weights = [(each.card_tflops or usual) * each.cards for each in replicas]
    total = sum(weights)
    return [weight / total for weight in weights]


def least_loaded(replicas: Sequence[Upstream], shares: Sequence[float]) -> Upstream:
    pairs = zip(replicas, shares, strict=True)
    return min(pairs, key=lambda pair: (pair[0].load / pair[1], pair[0].last_used))[0]


def by_key(replicas: Sequence[Upstream], shares: Sequence[float], key: int, size: int) -> Upstream:
    """For a body of `size` bytes. Some replica is always within its share, so one is found."""
    most = _OPEN_BOUND * sum([each.load for each in replicas])
    room, recent_room = _ROOM + size // _BYTES_PER_ROOM, _RECENT_ROOM_IN_REQUESTS * load_of(size)
    key = key * _ODD & _MASK
    best, least = replicas[0], float("inf")
    for replica, share in zip(replicas, shares, strict=True):
        if replica.load > most * share + room:
            continue
        mixed = (key ^ replica.seed) * _ODD & _MASK
        uniform = ((mixed ^ mixed >> 32) * _ODD >> 12 & _MASK >> 12) + 0.5
        rank = log(-log(uniform / (1 << 52)) / share)
        if replica.load > 1 and replica.due:  # one that is all but idle has no excess to shed
            excess = (replica.sent - recent_room) / replica.due - _RECENT_BOUND
            rank += _STEEPNESS * excess if excess > 0 else 0
        if rank < least:
            best, least = replica, rank
    return best


def record(
    replicas: Sequence[Upstream], shares: Sequence[float], chosen: Upstream, load: int
) -> None:
    """Each is due a share only of what it could have had, so a new replica has no arrears."""
    kept = 1 - 1 / (_RECENT * len(replicas))
    for replica, share in zip(replicas, shares, strict=True):
        replica.sent *= kept
        replica.due = replica.due * kept + share * load
    chosen.sent += load
