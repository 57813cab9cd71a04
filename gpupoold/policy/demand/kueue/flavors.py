"""Which of its ClusterQueue's flavors Kueue could give each pod set of a Workload."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpupoold.api.records import Node, Resources, Selector, Shape
from gpupoold.api.records.demand import Quota
from gpupoold.api.records.kueue import ClusterQueue, Flavor, FlavorResource, Workload
from gpupoold.policy.demand.kueue.queues import Member, Queues
from gpupoold.policy.demand.kueue.quota import Left, Quotas
from gpupoold.policy.demand.reshape import devices
from gpupoold.policy.selectors import matches, untolerated

_TOPOLOGY = re.compile(r'topology "([^"]+)"')
_NO_QUOTA = re.compile(r"quota for \S+ in flavor ([\w.-]*\w)")

FlavorsByPodSet = Mapping[str, tuple[str, ...]]


class Choice(NamedTuple):
    """What a pod set asks of one resource group, all of which must come from one flavor."""

    pod_set: str
    resources: Resources
    flavors: tuple[str, ...]


def choices(queues: Queues, queue: ClusterQueue, workload: Workload) -> list[Choice]:
    """Whatever the quota. Kueue's configuration may ignore a resource that no group covers."""
    flavors = {name: queues.flavors[name] for name in queue.flavors}
    implied = all(each.topology for each in flavors.values())
    found = []
    for name, request in workload.requests.items():
        shape = workload.templates[name].shape
        for group in queue.groups:
            if not (asked := {r: n for r, n in request.resources.items() if r in group.resources}):
                continue
            usable = [flavors[each] for each in group.flavors if _admits(flavors[each], shape)]
            if request.levels is None:
                usable = [each for each in usable if implied or not each.topology]
            elif not group.resources.isdisjoint(shape.requests.keys() - {"pods"}):
                usable = [each for each in usable if _has_levels(queues, each, request.levels)]
            found.append(Choice(name, asked, tuple(each.name for each in usable)))
    return found


def _has_levels(queues: Queues, flavor: Flavor, levels: Sequence[str]) -> bool:
    known = queues.levels(flavor)
    return bool(flavor.topology) and (known is None or all(each in known for each in levels))


def _admits(flavor: Flavor, shape: Shape) -> bool:
    """Only the flavor's own taints and label keys count."""

    def holds(selector: Selector) -> bool:
        labels = flavor.node_labels
        return matches(tuple(each for each in selector if each.key in labels), labels)

    tainted = Node(flavor.name, {}, taints=flavor.node_taints)
    return (
        not untolerated(tainted, shape.tolerations + flavor.tolerations)
        and holds(shape.node_selector)
        and any(map(holds, shape.node_affinity or ((),)))
    )


def within_quota(asked: Sequence[Choice], left: Left) -> list[Choice] | None:
    """Each choice with only the flavors that have the quota, or None if one has no such flavor.

    Kueue goes on to the next flavor when a topology has no room, whatever the queue's
    flavorFungibility, so room on any of them will do.
    """
    assumed: dict[FlavorResource, int] = {}
    found = []
    for choice in asked:
        flavors = []
        for flavor in choice.flavors:
            for resource, amount in choice.resources.items():
                if amount + assumed.get(key := (flavor, resource), 0) > left[key]:
                    break
            else:
                flavors.append(flavor)
        if not flavors:
            return None
        for resource, amount in choice.resources.items() if len(flavors) == 1 else ():
            assumed[flavors[0], resource] = assumed.get((flavors[0], resource), 0) + amount
        found.append(Choice(choice.pod_set, choice.resources, tuple(flavors)))
    return found


def quotas_of(
    chosen: Sequence[Choice], left: Left, quotas: Quotas, member: Member
) -> tuple[Quota, ...]:
    """What it takes from the other Workloads of its queue, and from those of its cohort."""
    totals = Counter[tuple[tuple[str, ...], str]]()
    for choice in chosen:
        totals.update({(choice.flavors, name): n for name, n in choice.resources.items()})
    found = []
    for (flavors, resource), asked in totals.items():
        keys = [(flavor, resource) for flavor in flavors]
        what = f"{resource} of flavor {' or '.join(flavors)}"
        ours = sum(left[key] for key in keys)
        found.append(Quota(f"{what} in ClusterQueue {member.record.name}", asked, ours))
        if member.parent and ours == sum(quotas.available(member, key) for key in keys):
            asked -= sum(quotas.guaranteed(member, key) for key in keys)
            shared = sum(quotas.available(quotas.root, key) for key in keys)
            if 0 < asked <= shared:
                found.append(Quota(f"{what} in Cohort {quotas.root.record.name}", asked, shared))
    return tuple(found)


def placing(queues: Queues, chosen: Sequence[Choice]) -> FlavorsByPodSet:
    """The flavors that decide each pod set's nodes: those with a topology, or else its devices'."""

    def weight(choice: Choice) -> tuple[bool, bool]:
        return in_topology(queues, choice.flavors), bool(devices(choice.resources))

    return {each.pod_set: each.flavors for each in sorted(chosen, key=weight)}


def in_topology(queues: Queues, flavors: Iterable[str]) -> bool:
    return any(queues.flavors[name].topology for name in flavors if name in queues.flavors)


def from_message(queues: Queues, workload: Workload) -> FlavorsByPodSet:
    """For want of its queue. Kueue names the topology that had no room, but not the flavor."""
    topologies, exhausted = (each.findall(workload.message) for each in (_TOPOLOGY, _NO_QUOTA))
    flavors = [name for name, flavor in sorted(queues.flavors.items()) if flavor.topology]
    flavors = [name for name in flavors if name not in exhausted]
    named = [name for name in flavors if queues.flavors[name].topology in topologies]
    # A pod set without devices, such as a head, may well have a flavor of another kind.
    return {
        name: tuple(named if topologies else flavors)
        for name, each in workload.templates.items()
        if devices(each.shape.requests) or each.shape.claims
    }
