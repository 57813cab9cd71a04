"""Takes API objects through the real readers into `Demands`, as the informers would."""

import json
import random

import msgspec

from gpupoold.objects.pods import Pod, read_pod
from gpupoold.objects.schedulers.integrations import SOURCES
from gpupoold.policy.demand.tracker import Demands
from gpupoold.policy.state.set_aside import SetAside
from tests.support.scheduler_objects import GPU, plural
from tests.support.world import strict


def read(made):
    made = made | {"metadata": {"uid": f"uid-{made['metadata']['name']}", **made["metadata"]}}
    if made["kind"] == "Pod":
        return read_pod(msgspec.json.decode(json.dumps(made), type=Pod), "lilac-system")
    group, version = made["apiVersion"].split("/")
    [source] = [
        each
        for each in SOURCES
        if (each.group, each.resource) == (group, plural(made["kind"])) and version in each.versions
    ]
    return source.record(msgspec.json.decode(json.dumps(made), type=source.wire))


def key_of(made):
    return made["apiVersion"], made["kind"], made["metadata"]["name"]


class Feed:
    def __init__(self, *objects):
        self.demands = Demands(strict(SetAside()))
        self._records = {}
        self.put(*objects)

    def put(self, *objects):
        for made in objects:
            self._store(made, read(made))
        return self.demands.refresh()

    def delete(self, *objects):
        for made in objects:
            self._store(made, None)
        return self.demands.refresh()

    def _store(self, made, new):
        key = key_of(made)
        old, self._records[key] = self._records.get(key), new
        is_pod = made["kind"] == "Pod"
        (self.demands.tenant_changed if is_pod else self.demands.group_changed)(old, new)

    @property
    def only(self):
        [demand] = self.demands.current.values()
        return demand

    @property
    def summary(self):
        """Each demand as "PODSxGPUS+... WHEN"."""
        return sorted(map(_describe, self.demands.current.values()))


def _describe(demand):
    likeliest = (*demand.preferred, demand.pod_sets)[0]
    pod_sets = sorted(f"{m.count}x{m.shape.requests.get(GPU, 0)}" for m in likeliest)
    when = f"on {demand.nominated}" if demand.nominated else "now" if demand.urgent else "soon"
    return f"{'+'.join(pod_sets)} {when}"


def assert_order_is_of_no_account(objects):
    """And that nothing is left once they are all deleted."""
    shuffled = random.Random(0).sample(objects, len(objects))
    feed = Feed(*shuffled)
    assert feed.demands.current == Feed(*objects).demands.current
    for made in shuffled:
        feed.delete(made)
    assert not any(vars(feed.demands)[name] for name in ("current", "_jobs", "_unbound"))
