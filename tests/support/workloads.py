"""Workloads, pools and nodes as records, read from their manifests by the operator's own code."""

from pathlib import Path

import msgspec

from gpupoold.api.resources.pool import GPUPool, PoolSpec
from gpupoold.api.resources.workload import InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import structure
from gpupoold.objects.nodes import NodeObject, read_node
from gpupoold.policy.specs.workloads import resolve
from gpupoold.sandbox import objects
from gpupoold.settings.files import read_documents

PROFILES = Path(__file__).parents[2] / "deploy" / "profiles"


def shipped_profile(name):
    (manifest,) = read_documents(PROFILES / f"{name}.yaml")
    return manifest


def resolved(shared=None, /, **fields):
    """The workload `chat`. `shared` is the spec of its profile."""
    profiles = {}
    if shared is not None:
        profiles["shared"] = InferenceProfile("shared", spec=structure(shared, WorkloadSpec))
        fields["profile"] = "shared"
    return resolve("chat", structure({"model": "org/chat", **fields}, WorkloadSpec), profiles)


def pool_record(**fields):
    spec = structure(objects.pool(**fields)["spec"], PoolSpec)
    return GPUPool("pool", "lilac-system", "pool-uid", spec=spec)


def node_record(product=objects.H100, gpus=8, **options):
    manifest = objects.node("node-1", gpus, product=product, **options)
    return read_node(msgspec.convert(manifest, NodeObject))
