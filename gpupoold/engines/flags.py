"""An engine's command line: what gpupoold sets, and what a workload may not."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import attrs


@attrs.frozen
class Flags:
    # The flags that gpupoold sets, unless the workload's `args` do.
    served_name_flag: str
    port_flag: str
    tensor_parallel_flag: str
    memory_fraction_flag: str

    other_parallel_flags: tuple[str, ...]  # the other ways to spread a model over cards
    short_flags: Mapping[str, str]  # to their long spellings
    # What a workload may not set, each with the reason to give.
    reserved_flags: Mapping[str, str]
    reserved_env: Mapping[str, str]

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
