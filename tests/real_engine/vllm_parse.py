"""Runs in vLLM's environment: reads command lines as JSON, and writes what its parser says."""

import json
import sys
from pathlib import Path

from vllm import __version__
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

top = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(top.add_subparsers())
defaults = vars(top.parse_args(["serve", "org/chat"]))


def name(action):
    return next(each for each in action.option_strings if each.startswith("--"))


def changes(words):
    """The flags that differ from their defaults, or None if it rejects the line."""
    try:
        parsed = vars(top.parse_args(["serve", *words]))
    except SystemExit:
        return None
    parsed["lora_modules"] = parsed["lora_modules"] and [m.name for m in parsed["lora_modules"]]
    return {
        name(action): parsed[action.dest]
        for action in serve._actions
        if action.option_strings and (parsed.get(action.dest) or None) not in (None, False)
        if parsed[action.dest] != defaults[action.dest]
    }


def abbreviated(prefix):
    found = serve._get_option_tuples(prefix)
    return found[0][1] if len(found) == 1 else prefix


spellings = serve._option_string_actions
prefixes = {each[:end] for each in spellings if each[1] == "-" for end in range(3, len(each))}
answer = {
    "version": __version__,
    "spellings": {
        each: [name(action), action.nargs, each in getattr(action, "negative_option_strings", ())]
        for each, action in spellings.items()
    },
    "destinations": {name(action): action.dest for action in spellings.values()},
    "abbreviations": {each: abbreviated(each) for each in prefixes - spellings.keys()},
    "lines": [changes(words) for words in json.load(sys.stdin)],
}
Path(sys.argv[1]).write_text(json.dumps(answer, default=str))
