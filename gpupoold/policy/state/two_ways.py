"""The nodes whose cards can be had in two ways, and must not be given away twice.

A device plugin and DRA each know nothing of the cards that the other has handed out. Two
DeviceClasses can have the same devices, or a card and its partitions.
"""

from collections.abc import Iterable
from itertools import takewhile

from gpupoold.api.names import is_device_resource
from gpupoold.api.records import Node
from gpupoold.api.resources.pool import GPUPool
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.reasons import Cause, Why
from gpupoold.policy.state.node_info import NodeInfo
from gpupoold.policy.state.sharing import may_be_card, uncounted


def other_way(resource: str, node: Node, info: NodeInfo, catalog: Catalog) -> Cause | None:
    """Why a pool of that resource must skip the node."""
    if is_device_resource(resource):
        return _also_a_resource(resource, node, info)
    return _also_devices(resource, info, catalog)


def lent_by_earlier(pool: GPUPool, owners: Iterable[GPUPool], info: NodeInfo) -> Cause | None:
    """`owners` are the pools that have the node, in the order in which they are given nodes."""
    devices = info.devices
    if not (own := devices.lendable.get(pool.spec.resource)):
        return None
    for other in takewhile(lambda each: each.uid != pool.uid, owners):
        theirs = devices.lendable.get(other.spec.resource)
        if theirs and theirs.devices & devices.overlapping(own.devices):
            return Why.SAME_DEVICES(other.name)
    return None


def _also_a_resource(resource: str, node: Node, info: NodeInfo) -> Cause | None:
    borrowers = *info.live.values(), *info.draining.values(), *info.stuck.values()
    names = [*node.allocatable, *(each.resource for each in borrowers if each.gpus)]
    for tenant in info.tenants.values():  # its device plugin may have been removed since
        by_claim = info.extended if tenant.device_claims else ()
        names += (name for name in tenant.shape.requests if "/" in name and name not in by_claim)
    others = (name for name in dict.fromkeys(names) if not is_device_resource(name))
    name = next((each for each in others if uncounted({each: 1}, resource)), "")
    return Why.ALSO_A_RESOURCE(name) if name else None


def _also_devices(resource: str, info: NodeInfo, catalog: Catalog) -> Cause | None:
    for claim in catalog.allocated.get(info.name, {}).values():
        if any(may_be_card(each.partition("/")[0], resource) for each in claim.devices):
            return Why.LENT_THROUGH_DRA() if claim.borrower else Why.HELD_THROUGH_DRA()
    for tenant in info.tenants.values() if catalog.unreadable else ():
        # Beside a plain request, a claim that cannot be read is taken to be for something else.
        if tenant.device_claims and resource not in tenant.shape.requests:
            return Why.HELD_THROUGH_DRA()
    return None
