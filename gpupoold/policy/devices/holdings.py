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
        self.of_borrower: dict[str, int] = {}
        self.lost: dict[str, str] = {}  # borrowers with a device that is tainted or gone, and which
        self.of_tenants = 0
        self.left_behind = 0  # by borrowers whose pods have gone before their claims
        releasing = allocated = 0
        for claim in catalog.allocated.get(node_name, {}).values():
            held = sum({node.bits.get(each, 0) for each in claim.devices}) & ~node.shareable
            allocated |= held
            if claim.borrower in borrowers:
                self.of_borrower[claim.borrower] = held
                for each in claim.devices:
                    if not node.bits.get(each, 0) & ~node.tainted:
                        self.lost[claim.borrower] = each
                continue
            if claim.reserved_for and leaving.issuperset(claim.reserved_for):
                releasing |= held
            if claim.borrower:
                self.left_behind |= held
            else:
                self.of_tenants |= held
        for name, borrower in borrowers.items():
            if name not in self.of_borrower and (lendable := node.lendable.get(borrower.resource)):
                # Its claim is not allocated yet, and these are the devices that it would get.
                free = each_of(node.first_fit(lendable.devices, allocated))
                self.of_borrower[name] = sum(islice(free, borrower.gpus))
                allocated |= self.of_borrower[name]
            if name in draining:
                releasing |= self.of_borrower.get(name, 0)
        self.free = node.all & ~allocated
        self.available = self.free | releasing  # once all that is on its way out has gone

    def without(self, gone: Iterable[Borrower]) -> int:
        """What is available once those have gone too."""
        devices = self.available
        for each in gone:
            devices |= self.of_borrower.get(each.name, 0)
        return devices
