"""The pools and workloads of one run, made fit for a cluster that has only a history."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from gpupoold.api import names
from gpupoold.api.records import Node
from gpupoold.api.resources.crds import CustomResource
from gpupoold.api.resources.pool import GPUPool, PoolSpec, Workloads
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload, WorkloadSpec
from gpupoold.api.schema.convert import Invalid
from gpupoold.history.records import History, NodeSpan
from gpupoold.objects.files import read_declared
from gpupoold.policy.specs.workloads import resolve
from gpupoold.policy.state.selection import requirements, unmet
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import name_of

NAMESPACE = names.DEFAULT_NAMESPACE
MOST_SCENARIOS = 10

_R = TypeVar("_R", GPUPool, InferenceWorkload, InferenceProfile)

_DEFAULT_POOL = GPUPool("default", NAMESPACE, "pool", spec=PoolSpec(workloads=Workloads(True)))
# With an image of its own it runs on any vendor's cards.
_ANY_CARD = WorkloadSpec(model="any/model", replicas=1 << 30, cpu=0, memory=1, image="any")


@attrs.frozen
class Scenario:
    name: str
    pools: Sequence[GPUPool]
    workloads: Sequence[InferenceWorkload]  # merged with their profiles
    warnings: Sequence[str] = ()

    def resource_of(self, node: Node) -> str:
        """Under which the node's GPUs are counted."""
        offered = (pool.spec.resource for pool in self.pools)
        return next((each for each in offered if node.allocatable.get(each)), names.NVIDIA_GPU)

    def selects(self, node: Node) -> bool:
        return any(not unmet(pool.spec, node) for pool in self.pools)

    def nodes_of(self, history: History) -> list[NodeSpan]:
        """If only their sizes are known, all are taken to be nodes that the first pool selects."""
        if has_labels(history):
            return [*history.nodes]
        return [span._replace(node=self._adopted(span.node)) for span in history.nodes]

    def _adopted(self, node: Node) -> Node:
        spec = self.pools[0].spec
        asked = (each for each in requirements(spec) if each.operator in ("In", "Exists"))
        labels = {each.key: (*each.values, "")[0] for each in asked}
        allocatable = dict(node.allocatable)
        if not any(pool.spec.resource in allocatable for pool in self.pools):
            allocatable = {spec.resource if "/" in k else k: n for k, n in allocatable.items()}
        return attrs.evolve(node, labels=labels | dict(node.labels), allocatable=allocatable)


def has_labels(history: History) -> bool:
    return any(span.node.labels.keys() - {names.HOSTNAME} for span in history.nodes)


def read_scenarios(paths: Sequence[Path], start_time: float) -> list[Scenario]:
    """One for each path that holds a pool. What the other paths hold goes into all of them."""
    files = {name_of(path): read_declared([path], NAMESPACE) for path in paths}
    own = {name: found for name, found in files.items() if _only(GPUPool, found)}
    shared = [each for name, found in files.items() if name not in own for each in found]
    if len(own) > MOST_SCENARIOS:
        raise UserError(f"-f: at most {MOST_SCENARIOS} pool files can be compared")
    own = own or {"the default pool": [_DEFAULT_POOL]}
    return [_scenario(name, [*shared, *found], start_time) for name, found in own.items()]


def _scenario(name: str, resources: Sequence[CustomResource], start_time: float) -> Scenario:
    pools = _only(GPUPool, resources)
    profiles = _only(InferenceProfile, resources)
    specs: dict[str, WorkloadSpec] = {}
    for each in _only(InferenceWorkload, resources).values():
        try:
            workload = resolve(each.name, each.spec, profiles)
        except Invalid as error:
            raise UserError(f"{name}: InferenceWorkload {each.name}: {error}") from None
        if workload.startup_timeout <= start_time:
            cause = "its spec.startupTimeout would end every replica before --start-time"
            raise UserError(f"{name}: InferenceWorkload {each.name}: {cause}")
        specs[each.name] = workload.spec
    warnings = [*_warnings(pools, specs)]
    specs = specs or {"any-card": attrs.evolve(_ANY_CARD, startup_timeout=2 * start_time + 1)}
    workloads = [InferenceWorkload(n, NAMESPACE, n, spec=_fixed(spec)) for n, spec in specs.items()]
    return Scenario(name, [*map(_counted, pools.values())], workloads, warnings)


def _only(kind: type[_R], resources: Sequence[CustomResource]) -> dict[str, _R]:
    return {each.name: each for each in resources if isinstance(each, kind)}


def _counted(pool: GPUPool) -> GPUPool:
    """A history has no devices, no Secrets, and no priorities by which tenants evict each other."""
    preemption = attrs.evolve(pool.spec.preemption, min_candidate_nodes_percentage=100)
    spec = attrs.evolve(
        pool.spec, device_class_name=None, hf_token_secret_ref=None, preemption=preemption
    )
    return attrs.evolve(pool, namespace=NAMESPACE, spec=spec, pause=None)


def _fixed(spec: WorkloadSpec) -> WorkloadSpec:
    """Nor has it any requests, by which to scale."""
    isolation = None if spec.shares_card else spec.isolation
    return attrs.evolve(spec, autoscaling=None, isolation=isolation)


def _warnings(pools: dict[str, GPUPool], workloads: dict[str, WorkloadSpec]) -> Iterator[str]:
    for name, pool in pools.items():
        if pool.spec.device_class_name:
            yield f"Pool {name} lends devices through DRA; they are counted as {names.NVIDIA_GPU}."
        if pool.pause:
            yield f"Pool {name} is paused; it is simulated as if it were not."
        if not pool.spec.workloads.inference:
            yield f"Pool {name} lends nothing, since its spec.workloads.inference is not true."
    for name, spec in workloads.items():
        if spec.autoscaling:
            yield f"Workload {name} is simulated with the load for all of its replicas."
        if spec.shares_card:
            yield f"Workload {name} shares cards; here each of its replicas takes a whole one."
