"""The `operator` section of the overlay directory."""

from typing import Annotated

import attrs

from gpupoold.api.borrower_settings import BorrowerSettings
from gpupoold.api.schema.fields import Duration, Field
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
    replace_hung_after: Annotated[Duration, Field(maximum="24h")] = 60.0  # 0 replaces none
