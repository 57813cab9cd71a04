"""What gpupoold knows about an inference engine. Each module here fills in one `Engine`."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import attrs


@attrs.frozen
class Engine:
    images: Mapping[str, str]  # the default for each GPU vendor
    command: tuple[str, ...]  # the images' entry point, which takes the model and then flags
    user: int  # the UID that the images are built for, in group 0
    port: int
    env: Mapping[str, str]

    # The flags that gpupoold sets, unless the workload's `args` do.
    served_name_flag: str
    port_flag: str
    tensor_parallel_flag: str
    memory_fraction_flag: str
    shutdown_timeout_flag: str  # lets the requests in flight finish after SIGTERM

    other_parallel_flags: tuple[str, ...]  # the other ways to spread a model over cards
    short_flags: Mapping[str, str]  # to their long spellings
    # What a workload may not set, each with the reason to give.
    reserved_flags: Mapping[str, str]
    reserved_env: Mapping[str, str]

    health_path: str
    startup_script: str  # these two are in borrower/scripts
    pre_stop_script: str
    load_gauges: tuple[str, ...]  # on /metrics; their sum is the number of requests in flight

    def flags_in(self, args: Iterable[str] | None) -> dict[str, str]:
        """Maps the long spelling of each flag in `args` to the word that follows it."""
        flags = {}
        for word, following in pairwise((*(args or ()), "")):
            if word.startswith("-"):
                flag, equals, value = word.partition("=")
                long = self.short_flags.get(flag, flag.replace("_", "-"))
                flags[long] = value if equals else following
        return flags

    def tensor_parallel_only(self, flags: Mapping[str, str]) -> bool:
        """If so, the tensor-parallel size must be the number of cards."""
        return all(flags.get(flag, "1") == "1" for flag in self.other_parallel_flags)
