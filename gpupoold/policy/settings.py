"""The `operator` section of the overlay directory."""

import attrs

from gpupoold.api.borrower_settings import BorrowerSettings
from gpupoold.policy.cards import Card
from gpupoold.policy.reclaim.settings import ReclaimSettings
from gpupoold.policy.specs.allowlist import RemoteSettings
from gpupoold.policy.state.flaps import NodeSettings


@attrs.frozen
class OperatorSettings:
    borrowers: BorrowerSettings = attrs.Factory(BorrowerSettings)
    cards: tuple[Card, ...] = ()
    nodes: NodeSettings = attrs.Factory(NodeSettings)
    reclaim: ReclaimSettings = attrs.Factory(ReclaimSettings)
    remote: RemoteSettings = attrs.Factory(RemoteSettings)
