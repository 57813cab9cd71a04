"""More manifests for DRA, and a `World` that takes manifests through the readers."""

import json
from itertools import islice

import msgspec

from gpupoold.api import names
from gpupoold.api.records.devices import ResourceClaim
from gpupoold.objects.dra import TAINT_RULES, dra_sources
from gpupoold.objects.nodes import NodeObject, read_node
from gpupoold.sandbox import devices, objects
from gpupoold.sandbox.cluster import collection_of
from gpupoold.sandbox.devices import CLASS, DRIVER
from tests.support import feed
from tests.support.world import World

ATTRIBUTES = f"device.attributes['{DRIVER}']"
RESOURCE = names.device_resource(CLASS)
SAME_ROOT = {"matchAttribute": devices.PCIE_ROOT}
NIC = "dra.net"
_SOURCES = {each.resource: each for each in (*dra_sources("ours"), TAINT_RULES)}


def uuid_in(node, *indexes):
    return f"{ATTRIBUTES}.uuid in {[f'GPU-{node}-{each}' for each in indexes]}"


def first_available(*requests):
    alternatives = [each["exactly"] | {"name": f"way-{n}"} for n, each in enumerate(requests)]
    return {"name": "gpus", "firstAvailable": alternatives}


def claimant(name, *sources, **fields):
    """A tenant with these claims and templates."""
    keys = {"ResourceClaim": "resourceClaimName"}
    claims = [
        {"name": f"c{n}", keys.get(e["kind"], "resourceClaimTemplateName"): e["metadata"]["name"]}
        for n, e in enumerate(sources)
    ]
    return objects.tenant(name, 0, resourceClaims=claims, **fields)


def nic_class():
    spec = {"selectors": devices.selectors(f"device.driver == '{NIC}'")}
    return devices.device_class(NIC) | {"spec": spec}


def nics(node, *roots):
    cards = (
        {"name": f"nic-{n}", "attributes": {devices.PCIE_ROOT: {"string": f"pci0000:{n:02}"}}}
        for n in roots
    )
    return devices.resource_slice(node, cards, NIC)


def partitioned(node, cards):
    """Each card can be had whole or as two halves, as under NVIDIA's dynamic MIG."""

    def counters(*halves):
        return {f"memory-slice-{half}": {"value": "1"} for half in halves}

    def part(card, *halves):
        device = devices.gpu(node, card)
        device["consumesCounters"] = [{"counterSet": f"set-{card}", "counters": counters(*halves)}]
        if len(halves) == 1:
            del device["attributes"]["uuid"]
            device["attributes"] |= {"type": {"string": "mig"}, "profile": {"string": "3g.40gb"}}
            device |= {"name": f"gpu-{card}-mig-{halves[0]}"}
            device |= {"capacity": {"memory": {"value": "40448Mi"}}}
        return device

    parts = [part(card, *halves) for card in range(cards) for halves in ((0, 1), (0,), (1,))]
    sets = [{"name": f"set-{card}", "counters": counters(0, 1)} for card in range(cards)]
    return devices.resource_slice(node, parts, sharedCounters=sets)


def taint_rule(name, **selector):
    spec = {"deviceSelector": selector, "taint": {"key": "repair", "effect": "NoSchedule"}}
    meta, api = {"name": name}, "resource.k8s.io/v1alpha3"
    return {"apiVersion": api, "kind": "DeviceTaintRule", "metadata": meta, "spec": spec}


def allocated(node, *indexes, **fields):
    """The status of a claim that has those cards of the node, or its first."""
    where = {"request": "gpus", "driver": DRIVER, "pool": node}
    results = [where | {"device": f"gpu-{each}", **fields} for each in indexes or [0]]
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
    return {
        "allocation": {
            "devices": {"results": results},
            "nodeSelector": {"nodeSelectorTerms": terms},
        }
    }


def read(made):
    if made["kind"] == "Node":
        return read_node(msgspec.json.decode(json.dumps(made), type=NodeObject))
    if not made["apiVersion"].startswith("resource.k8s.io"):
        return feed.read(made)
    source = _SOURCES[collection_of(made).rpartition("/")[2]]
    return source.record(msgspec.json.decode(json.dumps(made), type=source.wire))


class DraWorld(World):
    """Its nodes have devices, and its pool lends them. A borrower gets the first that are free."""

    def __init__(self, **nodes):
        super().__init__()
        self._records = {}
        self.put(*devices.installation())
        self.put(*devices.with_claims(*(objects.node(name, n) for name, n in nodes.items())))
        self.pool(deviceClassName=CLASS)

    def lent_in_full(self, **spec):
        return self.workload("chat", 100, **spec).settle()

    def put(self, *manifests):
        for each in manifests:
            self._store((each["kind"], each["metadata"]["name"]), read(each))
        return self

    def delete(self, made):
        self._store((made["kind"], made["metadata"]["name"]), None)

    def refused(self, *pods):
        """Returns the devices of the borrowers that are drained for them."""
        verdict = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        self.put(*(pod | {"status": {"conditions": [verdict]}} for pod in pods)).think()
        return self.draining()

    def draining(self):
        claims = {each.borrower.claim for each in self.ledger.drains.values()}
        held = (self._records["claim", name].devices for name in claims)
        return sorted(each.removeprefix(f"{DRIVER}/") for ids in held for each in ids)

    def allocate(self, name, *held, pods=(), driver=DRIVER, borrower=""):
        """Each of `held` is NODE/DEVICE."""
        ids, node = tuple(f"{driver}/{each}" for each in held), held[0].partition("/")[0]
        full = f"{'ours' if borrower else 'default'}/{name}"
        key = ("ResourceClaim" if ("ResourceClaim", name) in self._records else "claim"), name
        self._store(key, ResourceClaim(full, None, ids, node, tuple(pods), borrower))
        return self

    def deallocate(self, name):
        self._store(("claim", name), None)

    def start_all(self):
        for each in [each for each in self.ledger.live.values() if not each.ready]:
            node = self.ledger.catalog.on(each.node)
            is_allocated = each.share and self._records.get(("claim", each.claim))
            if not is_allocated and (lendable := node.lendable.get(each.resource)):
                claims = self.ledger.catalog.allocated.get(each.node, {}).values()
                taken = sum(node.bits.get(one, 0) for claim in claims for one in claim.devices)
                free = islice(node.among(node.first_fit(lendable.devices, taken)), each.gpus)
                held = (one.id.removeprefix(f"{DRIVER}/") for one in free)
                self.allocate(each.claim, *held, pods=[each.name], borrower=each.claim)
        super().start_all()

    def end_drains(self, *names):
        for name in names or list(self.ledger.drains):
            claim = self.ledger.borrower(name).claim
            super().end_drains(name)
            is_used = any(each.claim == claim for each in self.ledger.borrowers())
            if self._records.get(("claim", claim)) and not is_used:
                self.deallocate(claim)

    def gpus(self, pool="pool"):
        return {state: n for state, n in self.view().pools[pool].gpus._asdict().items() if n}

    def _store(self, key, new):
        old, self._records[key] = self._records.get(key), new
        self.observe(old, new)


async def cards_by_pod(cluster, namespace):
    """The GPUs that are allocated, as NODE/DEVICE, by the name of each pod that has them."""
    found = {}
    for each in await cluster.items(names.DRA_API, "ResourceClaim", namespace):
        status = each.get("status", {})
        results = status.get("allocation", {}).get("devices", {}).get("results", ())
        cards = {f"{one['pool']}/{one['device']}" for one in results if one["driver"] == DRIVER}
        for pod in status.get("reservedFor", ()):
            found.setdefault(pod["name"], set()).update(cards)
    return found
