"""What gpupoold knows about an inference engine. Each module here fills in one `Engine`."""

from collections.abc import Mapping

import attrs

from gpupoold.api.records import EngineTraits
from gpupoold.engines.flags import Flags


@attrs.frozen
class Needs:
    """What a default image asks of a node."""

    driver: int = 0  # the least major version
    capability: tuple[int, int] = (0, 0)
    models: tuple[str, ...] = ()  # the only cards that it is built for, if any


CUDA_13 = Needs(driver=580, capability=(7, 5))


@attrs.frozen
class Engine:
    images: Mapping[str, str]  # the default for each GPU vendor
    command: tuple[str, ...]  # takes the model and then flags, unless the engine is a custom one
    user: int  # the UID that it runs as, in group 0
    port: int
    env: Mapping[str, str]
    flags: Flags

    health_path: str
    startup_script: str  # these two are in borrower/scripts
    pre_stop_script: str
    load_gauges: tuple[str, ...]  # on /metrics; their sum is the number of requests in flight

    kv_cache_gauge: str = ""  # the part of its KV cache that is in use, from 0 to 1
    sizes_by_free_memory: bool = False  # its memory fraction is of that, and not of the card's
    continues: bool = False  # it can go on with an answer that another engine began
    has_python: bool = True  # without it, none of borrower/scripts can run in its image
    is_entry_point: bool = False  # its images run `command` by themselves
    needs: Mapping[str, Needs] = attrs.Factory(dict)  # of each of `images`
    forward_compatibility: str = ""  # the variable that lets its image run on an older driver
    # Each variable that says where it keeps compiled kernels, and a subdirectory to give it.
    compile_caches: Mapping[str, str] = attrs.Factory(dict)

    @property
    def traits(self) -> EngineTraits:
        return EngineTraits(self.continues, self.health_path, self.load_gauges)
