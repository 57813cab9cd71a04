"""The cards that borrowers share, and what one plan packs onto them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import attrs

from gpupoold.api.records import MOST_SHARES, Borrower, Resources, Share
from gpupoold.policy.lending.snapshot import Snapshot


@attrs.define
class _Room:
    vram: int
    compute: int = 100
    pods: int = MOST_SHARES

    def add(self, share: Share, sign: int) -> None:
        self.vram += sign * share.vram
        self.compute += sign * share.compute
        self.pods += sign

    def count(self, share: Share) -> int:
        by_compute = self.compute // share.compute if share.compute else self.pods
        return max(0, min(self.vram // share.vram, by_compute, self.pods))


@attrs.define(eq=False)
class SharedCard:
    claim: str
    pool: str
    node: str
    isolation: str
    now: _Room
    after_drains: _Room
    replicas: int = 0  # that stay; with none, the card is being given up
    starting: bool = False  # it is another engine's turn to start
    closed: bool = False  # to further pods

    def is_open_to(self, share: Share) -> bool:
        return self.isolation == share.isolation and self.replicas > 0 and not self.closed

    def room_for(self, share: Share, after_drains: bool = True) -> int:
        room = self.after_drains if after_drains else self.now
        return room.count(share) if self.is_open_to(share) else 0

    def lacks(self, share: Share, after_drains: bool) -> Resources:
        room = self.after_drains if after_drains else self.now
        missing = share.vram - room.vram, share.compute - room.compute, 1 - room.pods
        return dict(zip(Share(self.claim).amounts, missing, strict=True))


class SharedCards:
    def __init__(self, snapshot: Snapshot) -> None:
        self.by_claim: dict[str, SharedCard] = {}
        self.holders = Counter[str]()  # by claim: the borrowers that are not on their way out
        self._of_workload = defaultdict[str, Counter[str]](Counter)  # its replicas, by claim
        ledger, bound = snapshot.ledger, set[str]()
        for each in ledger.replicas.sharing.values():
            if share := each.share:
                card = self.by_claim.get(share.claim) or self._add(share, each.pool, each.node)
                self._put(card, each.workload, share)
                card.starting |= snapshot.health.is_starting(each, snapshot.now)
                claim = ledger.catalog.claims.get(f"{each.shape.namespace}/{share.claim}")
                card.closed |= share.isolation != card.isolation or bool(claim and claim.deleting)
                bound.update([share.claim] * each.bound)
        for drain in ledger.drains.values():
            if (share := drain.borrower.share) and (left := self.by_claim.get(share.claim)):
                left.now.add(share, -1)
                left.closed |= drain.stuck  # no drain of the others would free it
                self.holders[share.claim] += drain.stuck
        for card in self.by_claim.values():  # until a pod is bound, its claim may not exist
            card.closed |= not (card.starting or card.claim in bound)

    def only_card(self, workload: str, without: Borrower | None) -> str:
        """The claim of the card that has all of its replicas, or all but that one."""
        cards = self._of_workload[workload] - Counter([without.claim] if without else [])
        return next(iter(cards)) if len(cards) == 1 else ""

    def take(
        self, card: SharedCard | None, workload: str, share: Share, pool: str, node: str
    ) -> bool:
        """Returns whether that takes a GPU that no borrower keeps."""
        unnamed = attrs.evolve(share, claim=f"new card {len(self.by_claim)}")
        card = card or self._add(unnamed, pool, node)
        self._put(card, workload, share)
        card.starting = True
        return card.replicas == 1

    def free(self, borrower: Borrower) -> bool:
        """Returns whether that frees its card."""
        assert borrower.share
        card = self.by_claim[borrower.claim]
        card.after_drains.add(borrower.share, 1)
        card.replicas -= 1
        self.holders[card.claim] -= 1
        self._of_workload[borrower.workload][card.claim] -= 1
        return not self.holders[card.claim]

    def _add(self, share: Share, pool: str, node: str) -> SharedCard:
        rooms = _Room(share.card_vram), _Room(share.card_vram)
        self.by_claim[share.claim] = SharedCard(share.claim, pool, node, share.isolation, *rooms)
        return self.by_claim[share.claim]

    def _put(self, card: SharedCard, workload: str, share: Share) -> None:
        card.now.add(share, -1)
        card.after_drains.add(share, -1)
        card.replicas += 1
        self.holders[card.claim] += 1
        self._of_workload[workload][card.claim] += 1


def fullest_first(cards: Iterable[SharedCard]) -> list[SharedCard]:
    """So that room stays in large pieces, and other cards have a chance to empty."""
    return sorted(cards, key=lambda each: (each.after_drains.vram, each.node, each.claim))
