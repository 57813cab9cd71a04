"""A borrower as it is planned. Reading its rendered pod must give the same record."""

import math
from collections.abc import Mapping

import attrs

from gpupoold.api import names
from gpupoold.api.records import Borrower, RuntimeClass, Shape
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.start import Start, Workload
from gpupoold.borrower.prefetch import as_prefetch
from gpupoold.borrower.template import shape_with_template
from gpupoold.borrower.traits import planned_traits
from gpupoold.borrower.warmth import cache_key, image_key

# For each card. The clouds' smallest GPU machines have this much to spare.
_CPU = 2000
_MEMORY = 12 << 30


def borrower_shape(
    workload: Workload, pool: GPUPool, gpus: int, runtime_classes: Mapping[str, RuntimeClass]
) -> Shape:
    return shape_with_template(own_shape(workload, pool, gpus), workload, pool, runtime_classes)


def own_shape(workload: Workload, pool: GPUPool, gpus: int) -> Shape:
    """Before any template."""
    spec, resource = workload.spec, pool.spec.resource
    cpu, memory = _CPU * gpus if spec.cpu is None else spec.cpu, spec.memory or _MEMORY * gpus
    return Shape(
        requests={"pods": 1, **({"cpu": cpu} if cpu else {}), "memory": memory, resource: gpus},
        namespace=pool.namespace,
        labels={
            names.MANAGED_BY: names.MANAGER,
            names.POOL_LABEL: pool.name,
            names.WORKLOAD_LABEL: workload.name,
            "tensor-fusion.ai/enabled": "false",  # or its webhook would rewrite the GPU request
        },
        tolerations=pool.spec.borrower_tolerations,
    )


def as_borrower(start: Start, wall: float) -> Borrower:
    """The ledger holds this until the watch shows the pod."""
    workload, pool = start.workload, start.pool
    replica = Borrower(
        name=start.name,
        uid="",
        pool=pool.name,
        pool_uid=pool.uid,
        workload=workload.name,
        model=workload.model,
        served_names=workload.served_names,
        revision=workload.revision,
        warms=tuple(filter(None, (image_key(workload, start.size), cache_key(workload, pool)))),
        priority=start.priority_class.value,
        node=start.node,
        resource=pool.spec.resource,
        shape=start.size.shape,
        created=math.floor(wall),
        grace=math.ceil(pool.spec.preemption.grace_period),
        closes_at=start.closes_at,
        traits=planned_traits(start),
        movable=True,
        share=start.size.share and attrs.evolve(start.size.share, claim=start.claim),
    )
    return as_prefetch(replica, start.fetch) if start.fetch else replica
