"""Picks the devices of a class that a node lends, and tells what cards they are."""

import json
from collections.abc import Iterator
from functools import lru_cache

from gpupoold.api.names import vendor_of
from gpupoold.api.records import DeviceCard
from gpupoold.api.records.devices import DeviceKind
from gpupoold.policy.devices.node import Lendable, NodeDevices

_TELLING = "type", "productName", "profile", "partitionProfile"


def lendable_among(node: NodeDevices, devices: int) -> Lendable | None:
    """Sizing knows one card for each node, so of unlike ones it takes those with most memory."""
    if devices & node.shareable:  # a tenant could be given a card that a borrower is on
        return None
    alike: dict[DeviceCard, int] = {}
    for each in node.among(devices):
        if card := card_of(each.kind):
            alike[card] = alike.get(card, 0) | node.bits[each.id]

    def worth(card: DeviceCard) -> tuple[int, int, int]:
        count = node.first_fit(alike[card]).bit_count()
        return count * card.memory, card.memory, count

    if not (best := max(alike, key=worth, default=None)):
        return None
    usable = alike[best] & ~node.tainted
    return Lendable(usable, node.first_fit(usable).bit_count(), best)


@lru_cache(maxsize=4096)
def card_of(kind: DeviceKind) -> DeviceCard | None:
    """By the names that NVIDIA's and AMD's drivers use. None for a virtual machine's device."""
    own = {name.removeprefix(f"{kind.driver}/"): value for name, value in kind.attributes}
    if own.get("type") == "vfio":
        return None
    texts = {name: value for name in _TELLING if isinstance(value := own.get(name), str)}
    memory = dict(kind.capacity).get(f"{kind.driver}/memory", 0)
    product = texts.get("productName", "").replace(" ", "-")
    if texts.get("type") == "mig":
        product += f"-MIG-{texts.get('profile', '')}"
    capability, driver = own.get("cudaComputeCapability"), own.get("driverVersion")
    return DeviceCard(
        vendor=vendor_of(kind.driver),
        product=product,
        memory=memory,
        capability=capability[:2] if isinstance(capability, tuple) else None,
        driver=driver[0] if capability and isinstance(driver, tuple) else None,
        partition=texts.get("partitionProfile", ""),
        selector=" && ".join(_tests(kind.driver, texts, memory)),
    )


def _tests(driver: str, texts: dict[str, str], memory: int) -> Iterator[str]:
    """A selector that fails on any device stops the whole allocation, so each is guarded."""
    domain = json.dumps(driver)
    yield f"device.driver == {domain}"
    for name, text in texts.items():
        field = f"device.attributes[{domain}].{name}"
        yield f"has({field}) && {field} == {json.dumps(text, ensure_ascii=False)}"
    if memory:
        field = f"device.capacity[{domain}].memory"
        yield f'has({field}) && {field}.compareTo(quantity("{memory}")) == 0'
