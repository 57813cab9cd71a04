"""Whatever a watch line holds, it is taken in, skipped, or ends that watch. No loop dies of it."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.controller.informers import Informers
from gpupoold.kube.client import ApiError
from gpupoold.policy.core import Core
from gpupoold.policy.settings import OperatorSettings
from tests.objects.test_pods import LABELS, OWNER
from tests.support import node, pool, workload
from tests.support import scheduler_objects as o

TERM = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "x"}}}
RULE = {"matchExpressions": [{"key": "cards", "operator": "Gt", "values": ["1"]}]}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TENANT = o.kai_pod(
    "group",
    0,
    notes={"gpu-fraction": "0.5", "gpu-memory": "2000"},
    affinity={
        "podAntiAffinity": {REQUIRED: [TERM]},
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [RULE]}},
    },
)
BORROWER = o.pod("chat-1", 2, nodeName="n", labels=LABELS, terminationGracePeriodSeconds=30)
BORROWER["metadata"] |= {
    "namespace": "lilac-system",
    "ownerReferences": [OWNER | {"controller": True}],
    "creationTimestamp": "2027-01-01T00:00:00Z",
    "annotations": {"gpupoold.dev/closes-at": "2027-01-01T07:00:00Z"},
}
BORROWER["status"] |= {
    "conditions": [o.condition("Ready", "False", "")],
    "containerStatuses": [{"restartCount": 1, "state": {"terminated": {"exitCode": 1}}}],
}
WINDOWS = {"mode": "scheduled", "windows": [{"days": ["mon"], "start": "09:00", "end": "13:00"}]}
OBJECTS = {
    "tenant": ("pods", TENANT),
    "borrower": ("pods", BORROWER),
    "node": ("nodes", node("n", 8)),
    "pool": ("gpupools", pool(schedule=WINDOWS, capacity={"maxGPUs": 4})),
    "workload": ("inferenceworkloads", workload(memory="4Gi", startupTimeout="5m")),
}
each_kind = pytest.mark.parametrize(("resource", "made"), OBJECTS.values(), ids=OBJECTS)
WORDS = ["", "0", "-1", "1e999", "nan", "9" * 5000, "4Gi", "DELETED", "ERROR", "BOOKMARK", "\0"]
VALUES = st.sampled_from([None, True, -1, 0, 0.5, 10**30, [], {}, [None], [{}], *WORDS]) | st.text()


def event(made):
    meta = {**made["metadata"], "uid": "u", "resourceVersion": "7"}
    return json.loads(json.dumps({"type": "MODIFIED", "object": {**made, "metadata": meta}}))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def feed(resource, made, line):
    """The damaged line between two sound ones, after which all must be as before."""
    core = Core("lilac-system", OperatorSettings())
    (informer,) = (
        each for each in Informers(None, core).required if each.path.endswith(f"/{resource}")
    )
    sound = json.dumps(event(made)).encode()
    assert informer._apply_event(sound) == "7"
    record = informer.records["u"]
    try:
        informer._apply_event(line)
    except (ApiError, msgspec.DecodeError, UnicodeError):
        assert informer.records == {"u": record}
    core.catch_up(0)
    core.observed.tidy(0)
    informer._apply_event(sound)
    assert informer.records["u"] == record


@each_kind
@settings(max_examples=200)
@given(data=st.data())
def test_a_field_may_hold_anything(resource, made, data):
    damaged = event(made)
    fields = list(places(damaged))
    parent, key = fields[data.draw(st.integers(0, len(fields) - 1))]
    parent[key] = data.draw(VALUES)
    feed(resource, made, json.dumps(damaged).encode())


@each_kind
@settings(max_examples=100)
@given(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=3))
def test_any_bytes_may_be_damaged(resource, made, share, cut, noise):
    line = json.dumps(event(made)).encode()
    at = int(share * len(line))
    feed(resource, made, line[:at] + noise + line[at + cut :])
