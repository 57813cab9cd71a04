"""A container's variables, and their expansion as a kubelet does it."""

import re
from collections.abc import Mapping

from gpupoold.api import Json


def environment(container: Json, ip: str) -> dict[str, str]:
    """Gives literal values and the pod's address. Secrets are not read."""
    values: dict[str, str] = {}
    for variable in container.get("env", ()):
        if "valueFrom" not in variable:
            values[variable["name"]] = expand(variable.get("value", ""), values)
        elif variable["valueFrom"].get("fieldRef", {}).get("fieldPath") == "status.podIP":
            values[variable["name"]] = ip
    return values


def command_line(container: Json, ip: str) -> list[str]:
    values = environment(container, ip)
    return [expand(word, values) for key in ("command", "args") for word in container.get(key, ())]


def expand(text: str, values: Mapping[str, str]) -> str:
    """`$$` is a dollar, and `$(NAME)` stays as it is unless the variable is set."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else values.get(m[1], m[0]), text
    )
