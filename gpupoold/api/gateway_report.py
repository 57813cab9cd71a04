"""What the operator learns from a gateway's metrics.

Each figure is an age or a present count, and not a total or a time. So one reading says it all,
whichever side has restarted and however their clocks differ.
"""

from collections.abc import Mapping
from typing import NamedTuple

IDLE_SECONDS = "gpupoold_gateway_model_idle_seconds"
HUNG_SECONDS = "gpupoold_gateway_replica_hung_seconds"
BATCH_BACKLOG = "gpupoold_gateway_batch_backlog"
IN_FLIGHT = "gpupoold_gateway_model_requests_in_flight"
LONGEST_IDLE = 30 * 24 * 3600  # also where there has been no request; above any `sleepAfter`


class GatewayReport(NamedTuple):
    idle: Mapping[str, float] = {}  # since the last request ended, for each model that it knows
    hung: Mapping[str, float] = {}  # for how long each of these borrowers has generated nothing
    backlog: Mapping[str, float] = {}  # the batch requests that are left, by model
    in_flight: Mapping[str, float] = {}  # the interactive ones that are open, by model
