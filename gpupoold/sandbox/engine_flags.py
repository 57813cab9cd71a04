"""The simulated engine's share of vLLM's command line."""

import json
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from gpupoold.api import Json
from gpupoold.objects.engines import read_traits
from gpupoold.objects.served_names import read_served_names
from gpupoold.sandbox.variables import command_line


def new_parser() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--lora-modules", nargs="+", type=_adapter, default=[])
    parser.add_argument("--shutdown-timeout", type=int, default=0)
    return parser


def options_of(flags: Namespace, default_names: list[str]) -> dict[str, Any]:
    """The arguments of a `SimulatedEngine`."""
    first, *aliases = flags.served_model_name or default_names
    return {
        "model": first,
        "aliases": aliases,
        "adapters": flags.lora_modules,
        "shutdown_timeout": flags.shutdown_timeout,
    }


def engine_options(container: Json, annotations: Mapping[str, str]) -> dict[str, Any]:
    """A custom engine's flags may mean anything, so it does what its annotations say."""
    parser = new_parser()
    try:
        flags, _ = parser.parse_known_args(command_line(container, ""))
    except ArgumentError:
        flags = parser.parse_args([])
    traits = read_traits(annotations)
    asked_for = [*read_served_names(annotations).values()]
    options = options_of(flags, asked_for or [""])
    # SGLang's adapters are asked for as MODEL:ADAPTER.
    options["adapters"] += [each for each in asked_for if each.startswith(f"{options['model']}:")]
    return options | {"health_path": traits.health_path, "load_gauges": traits.load_gauges}


def _adapter(module: str) -> str:
    """The name in NAME=PATH, or in a JSON object."""
    return str(json.loads(module).get("name")) if module[:1] == "{" else module.partition("=")[0]
