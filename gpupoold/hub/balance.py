"""Decides how one workload's replicas are divided among the live clusters.

A running replica is never moved. Only those that are new, lost or stuck are assigned.
"""

from collections.abc import Callable, Sequence

from gpupoold.hub.apportion import Party, apportion
from gpupoold.hub.member import Share

Limit = Callable[[Share], int]


def _stuck(share: Share) -> int:
    return max(0, share.assigned - share.placed) if share.stuck else 0


# The replicas that cost least to give up come first.
_EXPENDABLE: tuple[Limit, ...] = (
    _stuck,
    lambda share: share.assigned - share.placed,
    lambda share: share.assigned - share.ready,
    lambda share: share.assigned,
)


def settled(shares: Sequence[Share], wanted: int) -> bool:
    return wanted == sum([share.assigned for share in shares if not share.stuck])


def trim(shares: Sequence[Share], wanted: int) -> None:
    excess = sum(share.assigned for share in shares) - wanted
    for limit in _EXPENDABLE:
        excess -= _move(-1, excess, shares, limit)


def fill(shares: Sequence[Share], wanted: int, now: float) -> None:
    def room(share: Share) -> int:
        if share.stuck or now < share.backoff_until:
            return 0
        fits = min(share.report.capacity, share.placed + share.report.room) - share.assigned
        gpus = share.report.gpus  # none on a shared card, which may be lent already
        return min(fits, share.cluster.spare // gpus) if gpus else fits

    missing = wanted - sum(share.assigned for share in shares)
    stuck = sum(_stuck(share) for share in shares)
    # 1. Free GPUs take the missing replicas, and then those that are stuck elsewhere.
    missing -= _move(+1, missing + stuck, shares, room)
    _move(-1, -missing, shares, _stuck)
    # 2. The rest go where other workloads hold the GPUs. There the cluster decides, by QoS and
    #    fair share. A replica that loses waits there, and starts as soon as GPUs come free.
    _move(+1, missing, shares, lambda share: share.report.capacity - share.assigned)


def _move(sign: int, count: int, shares: Sequence[Share], limit: Limit) -> int:
    """Gives or takes up to `count`, evening out the load by capacity. Returns how many."""
    if count <= 0:
        return 0
    open_ = [(share, most) for share in shares if (most := limit(share)) > 0]
    parties = [Party(sign * s.assigned, max(1, s.report.capacity), most) for s, most in open_]
    amounts = apportion(count, parties)
    for (share, _), amount in zip(open_, amounts, strict=True):
        if amount:
            share.assign(share.assigned + sign * amount)
    return sum(amounts)
