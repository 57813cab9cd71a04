"""Judges a control plane's `args` by `operator.remote.allowArgs`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from gpupoold.engines.parser import Takes
from gpupoold.engines.sglang_parser import SGLANG_PARSER
from gpupoold.engines.vllm_parser import VLLM_PARSER

# The kubelet expands $(HF_TOKEN) in a value, and the engine's parser may read @FILE.
INDIRECT = re.compile(r"^@|\$\(|[\x00-\x1f]")
_PARSERS = VLLM_PARSER, SGLANG_PARSER  # a profile may choose either
_WILDCARD = re.compile(r"[*?[]")


def argument_objections(args: Iterable[str], globs: Sequence[str]) -> Iterator[str]:
    for argument in _joined(args):
        flag, equals, value = argument.partition("=")
        if not flag.startswith("-") or INDIRECT.search(flag) or INDIRECT.search(value):
            yield "args: must be flags with literal values"
        elif not (passed := [glob for glob in globs if _matches(flag, equals + value, glob)]):
            yield f"args: {flag!r} is not allowed by operator.remote.allowArgs"
        elif all(_WILDCARD.search(glob.partition("=")[0]) for glob in passed):
            # A wildcard may fit an abbreviation and not the flag that the engine takes it for.
            for meant in (parser.expand(flag) for parser in _PARSERS):
                abbreviated = len(meant) > len(flag)
                if abbreviated and not any(_matches(meant, equals + value, g) for g in globs):
                    yield f"args: {meant!r} is not allowed by operator.remote.allowArgs"


def _matches(flag: str, rest: str, glob: str) -> bool:
    """A value must not supply the part of a glob that is meant for the flag."""
    for_flag, equals, for_value = glob.partition("=")
    if equals:
        return bool(rest) and fnmatchcase(flag, for_flag) and fnmatchcase(rest[1:], for_value)
    return fnmatchcase(flag, glob) or (glob.startswith(flag) and fnmatchcase(flag + rest, glob))


def _joined(arguments: Iterable[str]) -> list[str]:
    """Spells `--flag a b` as `--flag=a --flag=b`, so that one glob covers every form."""
    joined, flag, is_bare = list[str](), "", False
    for argument in arguments:
        if argument.startswith("-") or not flag:
            is_bare = "=" not in argument
            flag = argument if is_bare else ""
            joined.append(argument)
        elif is_bare:
            joined[-1], is_bare = f"{flag}={argument}", False
        else:
            joined.append(f"{flag}={argument}" if _takes_several(flag) else argument)
    return joined


def _takes_several(flag: str) -> bool:
    meanings = (parser.meaning(flag) for parser in _PARSERS)
    return any(each and each.takes is Takes.SEVERAL for each in meanings)
