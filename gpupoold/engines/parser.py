"""Reads a workload's `args` as the engine's own argparse parser will."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import islice, takewhile

import attrs

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")
_INVERSES = (("--enable-", "--disable-"), ("--disable-", "--enable-"))


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()


@attrs.frozen
class Spelling:
    """What one way of writing a flag means."""

    flag: str  # its first long spelling
    takes: Takes
    negated: bool = False


@attrs.frozen
class Parsed:
    flags: Mapping[str, Sequence[str]]  # the values of each; of a repeated flag, the last
    negated: frozenset[str]  # those of them that are switched off
    unknown: Sequence[int]  # indexes of flags that this version lacks, or cannot tell apart
    strays: Sequence[int]  # indexes of words that are neither a flag nor a flag's value

    def value(self, flag: str, default: str = "") -> str:
        return next(iter(self.flags.get(flag, ())), default)

    def is_on(self, flag: str) -> bool:
        return flag in self.flags and flag not in self.negated


class Parser:
    """It knows every flag, since only so can an abbreviation be told from another flag.

    Each list holds flags apart by white space, and a flag's aliases apart by `|`. A `flexible`
    parser is vLLM's, which also takes underscores, dotted keys, and --disable-x for --enable-x.
    """

    def __init__(
        self,
        *,
        flexible: bool = False,
        switches: str = "",
        negatable: str = "",
        lists: str = "",
        valued: str = "",
    ) -> None:
        self._flexible = flexible
        self.spellings: dict[str, Spelling] = {}
        kinds = {Takes.NOTHING: f"{switches} {negatable}", Takes.SEVERAL: lists, Takes.ONE: valued}
        for takes, listed in kinds.items():
            for aliases in (each.split("|") for each in listed.split()):
                self.spellings |= dict.fromkeys(aliases, Spelling(aliases[0], takes))
        for flag in (each.partition("|")[0] for each in negatable.split()):
            inverses = [new + flag[len(old) :] for old, new in _INVERSES if flag.startswith(old)]
            for each in (f"--no-{flag[2:]}", *(inverses if flexible else ())):
                self.spellings[each] = Spelling(flag, Takes.NOTHING, negated=True)
        self._sorted = sorted(self.spellings)

    def expand(self, written: str) -> str:
        """The spelling that `written` abbreviates, or else itself. It has no value attached."""
        if self._flexible:
            name, dot, keys = written.partition(".")
            name = name.replace("_", "-") if name.startswith("--") else name
            return self._expand(name) + dot + keys
        return self._expand(written)

    def meaning(self, written: str) -> Spelling | None:
        return self.spellings.get(self.expand(written).partition(".")[0])

    def parse(self, args: Iterable[str] | None) -> Parsed:
        flags: dict[str, list[str]] = {}
        dotted = defaultdict[str, dict[str, object]](dict)
        negated, unknown, strays = set[str](), list[int](), list[int]()
        values, takes = list[str](), Takes.NOTHING
        words = enumerate(args or ())
        for index, word in words:
            if word == "--":
                strays += [index, *(later for later, _ in words)]
            elif self._is_flag(word):
                written, attached = self._split(word)
                if not (meant := self.meaning(written)):
                    unknown.append(index)
                    meant = Spelling(self.expand(written), Takes.SEVERAL)
                if self._flexible and "." in written:
                    value = next(words, (0, ""))[1] if attached is None else attached
                    dotted[meant.flag][written.partition(".")[2]] = _decoded(value)
                    continue
                values = flags[meant.flag] = [] if attached is None else [attached]
                takes = meant.takes if attached is None else Takes.NOTHING
                (negated.add if meant.negated else negated.discard)(meant.flag)
            elif takes is Takes.NOTHING:
                strays.append(index)
            else:
                values.append(word)
                takes = Takes.NOTHING if takes is Takes.ONE else takes
        # vLLM gathers a flag's dotted keys into one JSON value, and puts that last.
        flags |= {flag: [json.dumps(keys)] for flag, keys in dotted.items()}
        return Parsed(flags, frozenset(negated), unknown, strays)

    def _expand(self, name: str) -> str:
        if name in self.spellings:
            return name
        found = list(islice(self._beginning_with(name), 2))
        return found[0] if len(found) == 1 else name

    def _beginning_with(self, prefix: str) -> Iterator[str]:
        rest = islice(self._sorted, bisect_left(self._sorted, prefix), None)
        return takewhile(lambda each: each.startswith(prefix), rest)

    def _is_flag(self, word: str) -> bool:
        if len(word) < 2 or word[0] != "-" or _NEGATIVE_NUMBER.fullmatch(word):
            return False
        return " " not in word or bool(self.meaning(self._split(word)[0]))

    def _split(self, word: str) -> tuple[str, str | None]:
        """The flag as it is written, and the value in the same word."""
        if self._flexible and word.startswith("-O"):
            return "--optimization-level", word[2:].removeprefix("=") or None
        written, equals, value = word.partition("=")
        if word[:2] in self.spellings and not self.meaning(written):
            return word[:2], word[2:]  # as in -n2
        return written, value if equals else None


def _decoded(value: str) -> object:
    """Only a scalar is decoded, since no list or map is read from a dotted key."""
    try:
        return value if value.lstrip().startswith(("[", "{")) else json.loads(value)
    except ValueError:
        return value
