"""Plays another scheduler's part on the real API server: its CRDs, verdicts and bindings."""

from collections import Counter

from gpupoold.api import names
from gpupoold.sandbox.cluster import path_to
from tests.support.scheduler_objects import plural

_CLUSTER_WIDE = ("ClusterQueue", "Cohort", "Queue", "ResourceFlavor", "Topology")
_UNTIL_JUDGED = [{"name": "gpupoold.dev/test"}]


def crd(group, kind, *versions):
    """The first version is the stored one. Without a status subresource, one write does it all."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural(kind)}.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster" if kind in _CLUSTER_WIDE else "Namespaced",
            "names": {"kind": kind, "plural": plural(kind)},
            "versions": [
                {"name": name, "served": True, "storage": name == versions[0], "schema": schema}
                for name in versions
            ],
        },
    }


KUEUE = crd("kueue.x-k8s.io", "Workload", "v1beta2", "v1beta1")
CRDS = [
    KUEUE,
    crd("kueue.x-k8s.io", "ResourceFlavor", "v1beta2", "v1beta1"),
    crd("scheduling.volcano.sh", "PodGroup", "v1beta1"),
    crd("scheduling.volcano.sh", "Queue", "v1beta1"),
    crd("batch.volcano.sh", "Job", "v1alpha1"),
    crd("scheduling.x-k8s.io", "PodGroup", "v1alpha1"),
    crd("scheduling.run.ai", "PodGroup", "v2alpha2"),
    crd("scheduling.run.ai", "Queue", "v2"),
    crd("kai.scheduler", "Topology", "v1alpha1"),
]


async def submit(cluster, *objects):
    """A pod stays gated until it has its verdict, so that no slow moment shows it without one."""
    pods = [each for each in objects if each["kind"] == "Pod"]
    for made in objects:
        if made not in pods:
            await cluster.create(made)
    for pod in pods:
        gates = pod["spec"].get("schedulingGates") or _UNTIL_JUDGED
        await cluster.create(pod | {"spec": pod["spec"] | {"schedulingGates": gates}})
        if "schedulerName" in pod["spec"]:
            await cluster.patch(pod, status={"conditions": pod["status"].get("conditions")})
    for pod in pods:
        if not pod["spec"].get("schedulingGates"):
            await ungate(cluster, pod)


async def ungate(cluster, pod):
    await cluster.patch(pod, spec={"schedulingGates": None})


async def restate(cluster, made):
    await cluster.client.patch(path_to(made), {"status": made["status"]})


async def bind(cluster, pod, node):
    binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
    await cluster.client.create(f"{path_to(pod)}/binding", {"kind": "Binding", **binding})


def drained(cluster):
    """How many borrowers the operator has drained on each node."""
    pods = {write.name: write.response["metadata"] for write in cluster.drains()}
    return Counter(meta["annotations"][names.NODE] for meta in pods.values())


def starts(cluster):
    return sum(each.granted for each in cluster.operator_writes(verb="create", resource="pods"))
