"""What a workload says about a server that gpupoold does not know."""

from typing import Annotated

import attrs

from gpupoold.api.schema.fields import Duration, Field

HEALTH_PATH = "/[-A-Za-z0-9_.~/]{0,252}"
METRIC_NAME = "[A-Za-z_:][A-Za-z0-9_:]{0,199}"
MAX_LOAD_METRICS = 8
DEFAULT_PORT, DEFAULT_HEALTH_PATH = 8000, "/health"

_MetricName = Annotated[
    str, Field(pattern=METRIC_NAME, expects="a metric's name such as requests_running")
]


@attrs.frozen
class CustomEngine:
    command: Annotated[
        tuple[Annotated[str, Field(max_size=32_768)], ...] | None,
        "The program and its arguments. Required. $(MODEL), $(SERVED_NAME), $(PORT), $(GPUS) "
        "and $(MEMORY_FRACTION) are filled in.",
        Field(min_size=1, max_size=256),
    ] = None
    port: Annotated[
        int | None, "Where it serves HTTP. Default: 8000.", Field(minimum=1, maximum=65_535)
    ] = None
    health_path: Annotated[
        str | None,
        "Answers 200 once the model is loaded. Default: /health.",
        Field(pattern=HEALTH_PATH, expects="a path such as /health"),
    ] = None
    load_metrics: Annotated[
        tuple[_MetricName, ...] | None,
        "Gauges on /metrics whose sum is the requests in flight. Autoscaling needs them.",
        Field(max_size=MAX_LOAD_METRICS),
    ] = None
    continues: Annotated[
        bool | None,
        "It takes continue_final_message as vLLM does, so its streams may move. Default: false.",
    ] = None
    pre_stop_sleep: Annotated[
        Duration | None,
        "How long every drain waits before SIGTERM. It needs Kubernetes 1.30. Default: 0s.",
        Field(maximum="1h"),
    ] = None
