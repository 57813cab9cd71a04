"""Evaluates a device selector, in the part of CEL that Kubernetes gives to those.

A quantity is a double here, and a semantic version a list of its numbers.
"""

import operator
import re
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any

from gpupoold.api.records.devices import SliceDevice, is_identity, parse_version
from gpupoold.settings.units import parse_quantity

_MAX_LENGTH = 2048
# Each of these can multiply the work of what is inside it.
_MULTIPLIERS = re.compile(
    r"\b(all|exists\w*|map|filter|transform\w+|bind|replace|split|join|format)\s*(?:\(|//)"
)
_MAX_MULTIPLIERS = 2
_DOMAINS = re.compile(r"""\[\s*["']([\w.-]+)["']\s*\]""")


class DeviceSelector:
    """Remembers its result for each kind of device. None is a result that could not be had."""

    def __init__(self, expression: str) -> None:
        found = _MULTIPLIERS.findall(expression)
        multipliers = len(found) + found.count("replace")  # which can square a text's length
        self.cost = (1 + len(expression) // 256) * 10 ** min(multipliers, _MAX_MULTIPLIERS)
        self.results: dict[Hashable, bool | None] = {}
        self.problem = ""  # why the latest such result could not be had
        if len(expression) > _MAX_LENGTH or multipliers > _MAX_MULTIPLIERS:
            self.problem, expression = "a selector is too long, or has too many loops", ""
        self.tells_apart = any(map(is_identity, re.findall(r"\w+", expression)))  # like devices
        self._expression = expression
        self._domains = _DOMAINS.findall(expression)

    @cached_property
    def _program(self) -> Any:
        try:
            return _environment().compile(self._expression) if self._expression else None
        except RuntimeError:
            self.problem = "a selector uses a part of CEL that gpupoold lacks"
            return None

    def key(self, device: SliceDevice) -> Hashable:
        return (device.kind, device.identity) if self.tells_apart else device.kind

    def matches(self, device: SliceDevice) -> bool | None:
        if (key := self.key(device)) not in self.results:
            self.results[key] = self._evaluate(device)
        return self.results[key]

    def _evaluate(self, device: SliceDevice) -> bool | None:
        if not self._program:
            return None
        kind = device.kind
        attributes = _by_domain(kind.attributes + (device.identity if self.tells_apart else ()))
        capacity = _by_domain(tuple((name, float(amount)) for name, amount in kind.capacity))
        # In Kubernetes a domain that a device lacks is not `in` its maps, yet gives an empty one.
        for domains in ((), self._domains):
            empty: dict[str, dict[str, Any]] = {domain: {} for domain in domains}
            data = {"attributes": empty | attributes, "capacity": empty | capacity}
            result = self._program.eval(data={"device": {"driver": kind.driver, **data}}).value()
            if isinstance(result, bool):
                return result
        self.problem = "a selector fails on a device"
        return None


def _by_domain(values: tuple[tuple[str, Any], ...]) -> dict[str, dict[str, Any]]:
    def plain(value: Any) -> Any:
        return [*map(plain, value)] if isinstance(value, tuple | frozenset) else value

    found: dict[str, dict[str, Any]] = {}
    for qualified, value in values:
        domain, _, name = qualified.partition("/")
        found.setdefault(domain, {})[name] = plain(value)
    return found


@cache
def _environment() -> Any:
    # These are imported late because they take 15 MiB, and most clusters have no selector.
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    kinds = cel.Type
    quantity, version, number, truth = kinds.DOUBLE, kinds.LIST, kinds.INT, kinds.BOOL
    overloads: dict[str, list[cel.Overload]] = {}

    def declare(name: str, result: cel.Type, work: Callable[..., Any], *given: cel.Type) -> None:
        own = overloads.setdefault(name, [])
        is_member = given != (kinds.STRING,)
        own.append(cel.Overload(f"{name}{len(own)}", result, given, is_member, work))

    declare("quantity", quantity, lambda text: parse_quantity(text, 1000) / 1000, kinds.STRING)
    declare("semver", version, lambda text: list(parse_version(text)), kinds.STRING)
    for each in (quantity, version):
        declare("compareTo", number, lambda a, b: (a > b) - (a < b), each, each)
        declare("isGreaterThan", truth, operator.gt, each, each)
        declare("isLessThan", truth, operator.lt, each, each)
    for each in (quantity, number):
        declare("add", quantity, operator.add, quantity, each)
        declare("sub", quantity, operator.sub, quantity, each)
    declare("asInteger", number, int, quantity)
    declare("asApproximateFloat", quantity, float, quantity)
    declare("isInteger", truth, float.is_integer, quantity)
    for at, part in enumerate(("major", "minor", "patch")):
        declare(part, number, operator.itemgetter(at), version)
    return cel.NewEnv(
        variables={"device": kinds.DYN},
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
    )
