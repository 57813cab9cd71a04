"""An engine's command line: what gpupoold sets, and what a workload may not."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import attrs

from gpupoold.engines.parser import Parsed, Parser

FIXED_PORT = "the engine must listen on the port that gpupoold gives it"
EVERY_ADDRESS = "the gateway and the probes use the pod's address; give 0.0.0.0 or ::"
NO_KEY = "the gateway and the probe send no key; give the gateway the keys"
NO_TLS = "the gateway and the probes speak plain HTTP"
NO_API = "the engine would not serve OpenAI's API"
NO_TEXT = "the engine would take no text"
ONE_NODE = "a replica is one pod on one node"
HIDES_ROUTES = "the engine would no longer find the routes under that path"
AWAITS_CALL = "the engine would wait for a call that nobody makes"
OWN_CARDS = "the pod has only its own cards, which are numbered from 0"
UNREAD_FILE = "gpupoold cannot read the file, so it checks no flag and serves no adapter in it"

ANY_ADDRESS = r"|0\.0\.0\.0|0|[0:]*::[0:]*"
# Starlette strips a root path from the requests that begin with it, and leaves others alone.
OTHER_PATH = r"(?!/(v1|health|metrics|load)(/|$)).*"


@attrs.frozen
class Adapters:
    """How an engine loads LoRA adapters."""

    flag: str
    enabling_flag: str
    name_of: Callable[[str], object]  # of one of the flag's values
    asked_as: str = "{adapter}"  # what a request calls it; `{model}` is the first served name


@attrs.frozen
class Flags:
    """The defaults describe an engine of whose flags nothing is known."""

    parser: Parser = attrs.Factory(Parser)

    # The flags that gpupoold sets, unless the workload's `args` do.
    model_flag: str = ""  # without one, the model is the first argument
    served_name_flag: str = ""
    port_flag: str = ""
    tensor_parallel_flag: str = ""
    memory_fraction_flag: str = ""
    kv_cache_flag: str = ""  # it takes bytes
    always: Mapping[str, str | bool] = attrs.Factory(dict)  # True stands for a switch
    for_object_store: Mapping[str, str] = attrs.Factory(dict)
    for_priority: Mapping[str, str] = attrs.Factory(dict)  # to order requests by their priority
    adapters: Adapters | None = None

    # The other ways to spread a model over cards, each with the switch, if any, with which it
    # divides the tensor-parallel cards and takes no more.
    other_parallel_flags: Mapping[str, str] = attrs.Factory(dict)
    local_sizes: Mapping[str, str] = attrs.Factory(dict)  # each is one node's part of a size
    memory_overrides: tuple[str, ...] = ()  # with these, the memory fraction limits nothing
    gauge_removers: tuple[str, ...] = ()  # with these, there are no load gauges
    scheduler_flags: tuple[str, ...] = ()  # these may choose another order for requests
    tokenizer_flags: tuple[str, ...] = ()  # with the model, they decide what a token id means

    # What a workload may not set, each with the reason to give.
    reserved_flags: Mapping[str, str] = attrs.Factory(dict)
    reserved_env: Mapping[str, str] = attrs.Factory(dict)
    # What works, but at a cost that `validate` names.
    doubtful_flags: Mapping[str, str] = attrs.Factory(dict)
    # For some of those three, a pattern of the values that do no harm.
    harmless: Mapping[str, str] = attrs.Factory(dict)

    def flags_in(self, args: Iterable[str] | None) -> dict[str, str]:
        """Maps the long spelling of each flag in `args` to its first value."""
        parsed = self.parser.parse(args)
        return {flag: parsed.value(flag) for flag in parsed.flags}

    def harmful(self, parsed: Parsed, reasons: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Those of the flags that are given with a value that does harm, each with its reason."""
        for flag, why in reasons.items():
            if parsed.is_on(flag) and not self.is_harmless(flag, parsed.value(flag)):
                yield flag, why

    def is_harmless(self, name: str, value: str) -> bool:
        return name in self.harmless and bool(re.fullmatch(self.harmless[name], value))

    def other_parallel_sizes(self, parsed: Parsed) -> dict[str, str]:
        """Without any, the tensor-parallel size must be the number of cards."""
        return {
            flag: size
            for flag, within in self.other_parallel_flags.items()
            if (size := parsed.value(flag, "1")) != "1" and not parsed.is_on(within)
        }
