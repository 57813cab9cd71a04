"""What is forgotten when this process stops leading."""

import math
from collections.abc import Mapping

import attrs

from gpupoold.policy.drains import Drains
from gpupoold.policy.lending.availability import (
    Availability,
    Secrets,
)
from gpupoold.policy.lending.desired import Desired, SyncState
from gpupoold.policy.lending.hangs import Hangs
from gpupoold.policy.observed import Observed
from gpupoold.policy.prefetch.prefetcher import Prefetcher
from gpupoold.policy.reasons import Cause
from gpupoold.policy.reclaim.reclaimer import Reclaimer
from gpupoold.policy.report.overlap import Losses
from gpupoold.policy.settings import OperatorSettings


@attrs.define
class Leadership:
    reclaimer: Reclaimer
    drains: Drains
    desired: Desired
    prefetcher: Prefetcher
    hangs: Hangs
    sync: SyncState | None = None
    secrets: Secrets = attrs.Factory(dict)
    availability: Mapping[str, Availability] = attrs.Factory(dict)
    unplaced: Mapping[str, Cause] = attrs.Factory(dict)
    losses: Losses = attrs.Factory(Losses)
    resumed: bool = False  # the waits of an earlier leader
    planned: tuple[int, ...] | None = None  # the versions that the last plan saw
    plan_at: float = -math.inf  # when the next one is due in any case

    @classmethod
    def of(cls, observed: Observed, settings: OperatorSettings) -> "Leadership":
        reclaimer = Reclaimer(observed, settings.reclaim)
        prefetcher = Prefetcher(observed.runtime_classes)
        hangs = Hangs(observed.ledger, settings.replace_hung_after)
        drains = Drains(observed, reclaimer.drain_ended)
        return cls(reclaimer, drains, Desired(observed), prefetcher, hangs)
