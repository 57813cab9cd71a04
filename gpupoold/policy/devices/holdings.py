"""Who has which of a node's devices."""

from collections.abc import Container, Iterable, Mapping
from itertools import islice

from gpupoold.api.records import Borrower
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.devices.node import each_of


class Holdings:
    """It holds until the node changes."""

    def __init__(
        self,
        catalog: Catalog,
        node_name: str,
        borrowers: Mapping[str, Borrower],
        draining: Container[str],
    ) -> None:
        node, leaving = catalog.on(node_name), catalog.leaving
        # These three are by `Borrower.claim`.
        self._lent: dict[str, int] = {}
        self._staying: dict[str, int] = {}  # how many of its borrowers are not draining
        self.lost: dict[str, str] = {}  # a device that is tainted or gone
        for name, each in borrowers.items():
            self._staying[each.claim] = self._staying.get(each.claim, 0) + (name not in draining)
        self.of_tenants = 0
        self.left_behind = 0  # by borrowers whose pods have gone before their claims
        releasing = allocated = 0
        for claim in catalog.allocated.get(node_name, {}).values():
            held = sum({node.bits.get(each, 0) for each in claim.devices}) & ~node.shareable
            allocated |= held
            if claim.borrower in self._staying:
                self._lent[claim.borrower] = held
                for device in claim.devices:
                    if not node.bits.get(device, 0) & ~node.tainted:
                        self.lost[claim.borrower] = device
                continue
            if claim.reserved_for and leaving.issuperset(claim.reserved_for):
                releasing |= held
            if claim.borrower:
                self.left_behind |= held
            else:
                self.of_tenants |= held
        for each in borrowers.values():
            if each.claim not in self._lent and (lendable := node.lendable.get(each.resource)):
                # Its claim is not allocated yet, and these are the devices that it would get.
                free = each_of(node.first_fit(lendable.devices, allocated))
                self._lent[each.claim] = sum(islice(free, each.gpus))
                allocated |= self._lent[each.claim]
            if not self._staying[each.claim]:
                releasing |= self._lent.get(each.claim, 0)
        self.free = node.all & ~allocated
        self.available = self.free | releasing  # once all that is on its way out has gone

    def without(self, gone: Iterable[Borrower]) -> int:
        """What is available once those have gone too. A shared card waits for its last borrower."""
        devices, counts = self.available, dict[str, int]()
        for each in gone:
            count = counts[each.claim] = counts.get(each.claim, 0) + 1
            if count >= self._staying.get(each.claim, 0):
                devices |= self._lent.get(each.claim, 0)
        return devices
