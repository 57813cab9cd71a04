"""Every cause that a decision can give, and the sentence for each.

A decision returns a value such as `Why.OVER_POOL_LIMIT(8)`. Code looks at its `why`, and `str()`
makes the sentence that goes into a status, an Event, the log or `explain`.
"""

from enum import Enum, unique

import attrs

from gpupoold.api.names import DrainReason as Reason

_SECRET = "spec.hfTokenSecretRef"


@unique
class Why(Enum):
    """A row is a sentence, any drain that it causes, and any reason of its condition or Event."""

    # Why a pool starts no borrower.
    POOL_DELETING = "the pool is being deleted", Reason.POOL_REMOVED, "Removed"
    POOL_INVALID = "{}", Reason.INFERENCE_DISABLED, "Invalid"
    POOL_TEMPLATE_INVALID = "{}", None, "Invalid"
    PAUSED = "the {} is set", Reason.INFERENCE_DISABLED, "Paused"
    PAUSED_UNTIL = "the {} is set until {}", Reason.INFERENCE_DISABLED, "Paused"
    DISABLED = "spec.workloads.inference is not true", Reason.INFERENCE_DISABLED, "Disabled"
    CLOSED = "the schedule is closed", Reason.SCHEDULE_INACTIVE, "Closed"
    CLOSED_UNTIL = "the schedule is closed until {}", Reason.SCHEDULE_INACTIVE, "Closed"
    CLOSING = "the schedule closes at {}", Reason.SCHEDULE_INACTIVE, "Closing"
    DISCONNECTED = "no sync with the control plane: {}", Reason.DISCONNECTED, "Disconnected"
    DEGRADED = "no sync with the control plane: {}", None, "Degraded"
    STALE_CACHE = "{} is not being watched just now", None, "StaleCache"
    DRA_UNREADABLE = "spec.deviceClassName: {}", Reason.NODE_UNAVAILABLE, "DRAUnavailable"
    SECRET_UNCHECKED = _SECRET + ": not checked yet", None, "SecretMissing"
    SECRET_ABSENT = _SECRET + ": there is no Secret {!r} in {}", None, "SecretMissing"
    SECRET_UNREADABLE = _SECRET + ": cannot read Secret {!r}: {}", None, "SecretMissing"
    SECRET_EMPTY = _SECRET + ".key: Secret {!r} has no value for {!r}", None, "SecretMissing"
    SECRET_FORBIDDEN = (
        _SECRET + ": grant the operator `get` on Secret {!r} in {}",
        None,
        "SecretMissing",
    )
    PRIORITY_CLASS_MISSING = (
        "PriorityClass {} is missing or has been altered;"
        " run `gpupoold manifests | kubectl apply -f -`",
        None,
        "PriorityClassMissing",
    )
    LOWEST_CLASS_MISSING = (
        "a tenant has priority {}, and only PriorityClass {} is below that;"
        " run `gpupoold manifests | kubectl apply -f -`",
        Reason.TENANT_RECLAIM,
        "TenantPriority",
    )
    TENANT_AT_LOWEST = (
        "a tenant has priority {}, which no borrower can be below; raise its PriorityClass by one",
        Reason.TENANT_RECLAIM,
        "TenantPriority",
    )

    # Why one borrower is drained.
    FOR_TENANT = "for {}", Reason.TENANT_RECLAIM
    FOR_UNCLEAR_CLAIM = (
        "for {}, whose ResourceClaim cannot be judged ({}), so the whole node is cleared",
        Reason.TENANT_RECLAIM,
    )
    FOR_RETRY = "for {}, which has left other room unused", Reason.TENANT_RECLAIM
    PREEMPTED = "preempted by the scheduler", Reason.TENANT_RECLAIM
    TENANT_TOOK_ROOM = "a tenant took its room before it was bound", Reason.TENANT_RECLAIM
    TENANT_RESIZED = "a tenant on its node needs its {}", Reason.TENANT_RECLAIM
    NOT_BELOW_TENANT = "a tenant has priority {}, and would be evicted first", Reason.TENANT_RECLAIM
    POOL_DELETED = "its pool was deleted", Reason.POOL_REMOVED
    NODE_LEFT_POOL = "the node is no longer in the pool", Reason.NODE_UNAVAILABLE
    NODE_SKIPPED = "the node is skipped: {}", Reason.NODE_UNAVAILABLE
    DEVICE_LOST = "its device {} is tainted, or no longer offered", Reason.NODE_UNAVAILABLE
    NODE_FAULT = "it failed, and its node is to blame ({})", Reason.NODE_UNAVAILABLE
    OVER_NODE_CAPACITY = "the node has only {} GPUs", Reason.OVER_CAPACITY
    OVER_POOL_LIMIT = "the pool may lend {} GPUs", Reason.OVER_CAPACITY
    OVER_REPLICAS = "{} replicas are wanted", Reason.SCALE_DOWN
    SPREAD = "{} replicas are wanted, and a newer one runs on a second {}", Reason.SCALE_DOWN
    WORKLOAD_DELETED = "its workload is gone", Reason.SCALE_DOWN
    NOT_ALLOWED = "the control plane may not keep it running", Reason.SCALE_DOWN
    DISPLACED = "for workload {}", Reason.DISPLACED
    SPEC_CHANGED = "its workload's spec changed", Reason.SPEC_CHANGED
    ROLLOUT_LOWERED = "spec.rollout.enabledReplicas was lowered", Reason.SPEC_CHANGED
    MOVED_TO_POOL = "its workload moved to pool {}", Reason.SPEC_CHANGED
    GRACE_SHORTENED = "its pool's grace period was shortened", Reason.SPEC_CHANGED
    CLOSE_CHANGED = "its deadline is not its pool's next close", Reason.SPEC_CHANGED
    NOT_REPLACED = "it would outlast its pool's close, and nothing replaced it", Reason.SPEC_CHANGED
    CLOSE_MOVED = "its deadline was set for a close that has moved", Reason.SPEC_CHANGED
    NO_LONGER_GATED = "its pod is gated, and a new one would not be", Reason.SPEC_CHANGED
    FAILED = "{}", Reason.UNHEALTHY
    CLAIM_NOT_CREATED = (
        "its ResourceClaim could not be created or joined: {:.468}",
        Reason.UNHEALTHY,
    )
    CLAIM_MISSING = "it has no ResourceClaim, as when the operator stops", Reason.NODE_UNAVAILABLE
    ENGINE_ENDED = "the engine ended", Reason.UNHEALTHY
    NEVER_READY = "not ready in {}", Reason.UNHEALTHY
    NO_LONGER_READY = "no longer ready", Reason.UNHEALTHY
    HUNG = "its engine passes its health check, but has generated nothing for {}", Reason.UNHEALTHY
    ALTERED = (
        "something, such as a mutating webhook, changed the pod's {}; exempt namespace {} from it",
        Reason.UNHEALTHY,
    )

    # What became of a create or a drain.
    LENT = "{} x {} for {}", None, "Lent"
    LENT_SHARE = "{}Mi of the card of ResourceClaim {} for {}", None, "Lent"
    CREATE_REFUSED = "{} refused the pod: {:.468}", None, "FailedCreate"
    CREATE_FAILED = "the request to create the pod failed: {:.468}", None, "FailedCreate"
    GATED = (
        "its pod is held by the scheduling gate {}; exempt namespace {} from whatever sets that"
        " (Kueue: managedJobsNamespaceSelector)",
        None,
        "SchedulingGated",
    )
    NOT_SCHEDULED = (
        "scheduler {} has neither bound nor refused its pod; check that it runs",
        None,
        "NotScheduled",
    )
    FORCE_DELETED = (
        "still there after its grace period; its process may yet hold the GPUs",
        None,
        "ForceDeleted",
    )
    STUCK_AFTER_FORCE = "still there after a forced delete", None, "DrainStuck"
    STUCK_UNFORCED = "still there after its grace period; forceDelete is false", None, "DrainStuck"

    # What became of a pod that prefetches, and how its pool is doing.
    PREFETCH_BEGUN = "for workload {}", None, "Prefetching"
    PREFETCHED = "{} of workload {}", None, "Prefetched"
    PREFETCH_STOPPED = "{}", None, "PrefetchStopped"
    PREFETCH_FAILED = "cannot get {} of workload {} onto {}: {}", None, "PrefetchFailed"
    PREFETCH_DISABLED = "the pool does not prefetch; see spec.prefetch.enabled"
    PREFETCH_NOT_DUE = "a prefetch begins {} before the pool opens"
    PREFETCH_OVER = "the pool is about to open"
    PREFETCH_UNDER_WAY = "{} of {} likely nodes are warm so far"
    PREFETCH_DONE = "{} of {} likely nodes are warm"
    REPLICA_REFUSED = "a replica of workload {} was refused, and may need the quota"
    NODE_UNWELL = "it has had a fault ({})"

    # Why a node is skipped.
    OPTED_OUT = "{} {}={}"
    SCALING_DOWN = "{} is removing it"
    NODE_DELETING = "being deleted"
    DRIVER_UPGRADE = "its GPU driver is being upgraded"
    RECONFIGURING = "its GPUs are being reconfigured, or that has failed ({})"
    FOR_VIRTUAL_MACHINES = "its GPUs are for virtual machines ({})"
    CORDONED = "cordoned"
    NODE_NOT_READY = "not ready"
    NODE_PRESSURE = "it reports {}"
    GPUS_SHARED = "its GPUs are shared ({})"
    MORE_THAN_CARDS = "it offers {} of {}, more than {} accounts for, so they may be shared"
    HELD_THROUGH_RESOURCE = "a tenant holds GPUs on it through {}, which the pool does not count"
    HELD_BY_TENSORFUSION = "a TensorFusion worker holds GPUs on it"
    HELD_THROUGH_DRA = "a tenant holds devices on it through DRA"
    LENT_THROUGH_DRA = "a borrower holds its GPUs through DRA"
    SAME_DEVICES = "pool {} has the same cards there, under another DeviceClass"
    ALSO_A_RESOURCE = "its GPUs are also handed out as {}, which names no card"
    HELD_BY_UNREADABLE = "a pod on it cannot be read, and may hold any of its GPUs"
    TOO_MANY_GPUS = "it offers over {} GPUs, which cannot be whole cards"
    KUEUE_PREEMPTS = (
        "Kueue may preempt in its ResourceFlavor {}, and would evict a tenant in a borrower's"
        " place; spec.preemption.allowKueueEvictions accepts that"
    )
    SAMPLING = (
        "few nodes are idle, so kube-scheduler's sample could miss a borrower here and evict a"
        " tenant; see spec.preemption.minCandidateNodesPercentage"
    )
    TAINTED = "spec.tolerations does not cover its taint {}"

    # Why a node keeps its borrowers but gets no new one, each with its fault first; those faults.
    NODE_IN_DOUBT = "{}; its borrowers stay a little longer, in case that passes"
    NODE_RECOVERING = "after a fault ({}), it is lent again once it has been well for {}"
    NODE_RELAPSED = "after repeated faults ({}), it is lent again once it has been well for {}"
    NODE_TAINT = "it has the taint {}"
    NO_DEVICES = "its device plugin offers no GPU"
    FEWER_DEVICES = "its device plugin offers {} of {} GPUs"
    LABELS_GONE = "labels such as {} have vanished"
    EARLIER_FAULT = "seen by an earlier leader"

    # Why an object is set aside.
    UNREADABLE = "it cannot be read, and is left out: {}"
    UNREADABLE_ON_NODE = "it cannot be read, so nothing is lent on node {}: {}"
    PARTLY_READ = "it is judged without what cannot be read: {}"
    UNJUDGED = "gpupoold failed to judge it ({}); the operator's log has the details"

    # Why a workload gets no more replicas.
    AWAITING_DRAIN = "waiting for a drain to end, or for a tenant to be placed"
    AWAITING_TURN = "the engines of a shared card start in turn, and it waits for another"
    BACKING_OFF = "backing off after a failure: {}"
    QUOTA_KEPT = "a ResourceQuota is used up, and the room being freed is another workload's"
    NO_POOL = "there is no pool"
    NO_SUCH_POOL = "there is no pool {}"
    POOL_BLOCKED = "pool {}: {}"
    TOO_LATE = "it closes at {}, and a replica takes {} or more to become ready"
    BOTH = "{}; {}"
    NO_FREE_GPU = "no GPU is free to lend"
    POOL_AT_LIMIT = "pool {} may lend only {} GPUs"
    CARDS_FULL = "{}, and no card with isolation {} has room for a replica"
    OTHER_MODE = "its card is shared with isolation {}, so the new spec needs another card"
    FRAGMENTED = "needs {} GPUs on one node; no suitable node has more than {} free"
    ROOM_WITHHELD = "a waiting tenant could use the free room, or a replica just failed there"
    NO_CPU_OR_MEMORY = "the nodes with free GPUs lack the CPU, memory or disk for a replica"
    CREATES_FAIL = "its pods cannot be created here; the pool's status says why"
    REPLICAS_FAIL = "its replicas fail here; the pool's events say why"

    # Why a workload cannot run on a kind of card.
    WRONG_VENDOR = "needs vendor {}; the idle cards are {}"
    NO_IMAGE = "needs spec.image to run on {} cards"
    IMAGE_FOR_OTHER_VENDOR = "its image is for {} cards, not {}"
    IMAGE_FOR_OTHER_CARDS = "its image is for {}, not {}: set spec.image to one for it"
    CARD_TOO_OLD_FOR_IMAGE = (
        "its image needs compute capability {} or later, not {}: set spec.image to one built for it"
    )
    DRIVER_TOO_OLD_FOR_IMAGE = (
        "its image needs NVIDIA driver {} or later, not {}: "
        "upgrade the driver, {}or set spec.image to one built for an older CUDA"
    )
    WRONG_GPU_MODEL = "needs gpuModel {}; an idle card is {}"
    PART_OF_CARD = "needs gpuModel {}; an idle GPU is a part of one: set resources.vram to use it"
    UNLABELLED = "needs {}; no label of the idle nodes gives their {}"
    UNKNOWN_CARD = "needs {:g} TFLOPS a card; {} is not in the table: add it to operator.cards"
    CARD_TOO_OLD = "needs compute capability {}; the newest idle card has {}.{}"
    SLICE_TOO_SMALL = "needs {:g}% of a card; the largest idle slice has {:.0f}%"
    CARD_TOO_SLOW = "needs {:g} TFLOPS a card; the fastest idle card has {}"
    TOO_LITTLE_VRAM = "needs {}Mi a card; the largest idle card has {}Mi"
    TOO_MUCH_VRAM = "needs at most {}Mi a card; an idle card has {}Mi"
    NEEDS_DRA = (
        "isolation {} needs a pool with spec.deviceClassName; a device plugin gives each pod a"
        " GPU of its own, so only partitioned works there"
    )
    NEEDS_MPS = "isolation {} needs NVIDIA's MPS; the idle cards are {}"
    NEEDS_WHOLE_CARD = "isolation {} needs a whole card; the idle GPUs are parts of one"
    NEEDS_SLICE = "isolation partitioned needs a MIG slice; the idle GPUs are none"
    ONE_SLICE_ONLY = "needs {} cards; an engine can use only one MIG slice"
    TOO_FEW_CARDS = "needs {} cards on one node; the node with the most has {}"

    # Why a template keeps a workload out of a pool, or off its nodes.
    TEMPLATE_CONFLICT = "in pool {}, {}"
    TEMPLATE_AFFINITY = (
        "needs a node that meets the nodeSelector, affinity and runtime class in spec.podTemplate,"
        " its own and its pool's"
    )
    TEMPLATE_DEVICE = "needs a node with {} of {} to spare"
    TEMPLATE_CLAIM_UNBOUND = "needs PersistentVolumeClaim {}; one is missing, or waits for a volume"
    TEMPLATE_VOLUME = "needs a node that can mount PersistentVolumeClaim {}"

    # Why a tenant's pod does not fit on a node.
    INSUFFICIENT = "too little {}"
    NODE_AFFINITY = "ruled out by its node selector or affinity"
    UNTOLERATED_TAINT = "it does not tolerate the taint {}"
    POD_AFFINITY = "ruled out by {}"
    PORT_TAKEN = "a host port that it needs is taken"
    TOPOLOGY_SPREAD = "ruled out by its topology spread constraints"
    CLAIM_UNBOUND = "one of its PersistentVolumeClaims is missing, or waits for a volume"
    RESOURCE_CLAIM_MISSING = "its ResourceClaim or ResourceClaimTemplate {} is missing"
    ALLOCATED_ELSEWHERE = "one of its ResourceClaims is allocated on another node"
    NO_DEVICES_FOR_CLAIM = "too few devices match its ResourceClaims and are not held by tenants"
    VOLUME_ELSEWHERE = "one of its volumes cannot be reached from there"
    NO_VOLUME = "no volume is available there for one of its claims, and none can be provisioned"

    def __init__(self, sentence: str, drain: Reason | None = None, reason: str = "") -> None:
        self.sentence, self.drain, self.reason = sentence, drain, reason

    def __call__(self, *facts: object, quoting: str = "") -> "Cause":
        return Cause(self, facts, quoting)


AWAITING = Why.AWAITING_DRAIN, Why.AWAITING_TURN  # a replica has a place, but cannot start yet


@attrs.frozen
class Cause:
    why: Why
    facts: tuple[object, ...]  # one for each {} of the sentence
    quoting: str = ""  # what the kubelet or the engine said, if that helps

    def __str__(self) -> str:
        sentence = self.why.sentence.format(*self.facts)
        return f"{sentence}: {self.quoting}" if self.quoting else sentence
