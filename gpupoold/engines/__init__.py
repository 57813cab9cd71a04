"""What gpupoold knows about an inference engine. Each module here fills in one `Engine`."""

from collections.abc import Mapping

import attrs

from gpupoold.engines.flags import Flags


@attrs.frozen
class Engine:
    images: Mapping[str, str]  # the default for each GPU vendor
    command: tuple[str, ...]  # the images' entry point, which takes the model and then flags
    user: int  # the UID that the images are built for, in group 0
    port: int
    env: Mapping[str, str]
    flags: Flags

    health_path: str
    startup_script: str  # these two are in borrower/scripts
    pre_stop_script: str
    load_gauges: tuple[str, ...]  # on /metrics; their sum is the number of requests in flight
