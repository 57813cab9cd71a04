"""What is valid in a workload or a profile, and yet cannot be what its author meant.

No message quotes an argument's or a variable's value, which may be a token.
"""

import json
import re
from collections.abc import Iterator, Sequence

from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceProfile, WorkloadSpec
from gpupoold.api.schema.convert import Problem
from gpupoold.engines.choice import engine_of
from gpupoold.engines.custom import VARIABLES
from gpupoold.policy.report.engine_advice import advise_engine
from gpupoold.policy.report.template_advice import advise_template
from gpupoold.policy.specs.arguments import argument_doubts

_FLAG = r"--?[A-Za-z][-\w.+]{0,63}"
_VARIABLE = re.compile(r"\$(\([A-Z_][A-Z0-9_]*\)|\{[A-Z_][A-Z0-9_]*\})|^\$[A-Z_][A-Z0-9_]*$")
_NOT_EXPANDED = "names a variable, but reaches the engine as it is written"
_MOST_MILLICORES = 1000 * 1000
_LEAST_BYTES = 10**9


def advise_workload(
    spec: WorkloadSpec, profile: InferenceProfile | None = None
) -> Iterator[Problem]:
    """Of the spec as it is written, before any profile is merged in."""
    args = spec.args or ()
    if spec.custom_engine or (spec.engine or (profile and profile.spec.engine)) == "custom":
        yield from _about_custom_command(spec)
    else:
        for index in range(len(args)):
            if fault := _fault_in_argument(args, index):
                yield Problem(f"spec.args[{index}]", fault)
    for index, variable in enumerate(spec.env or ()):
        if _VARIABLE.search(variable.value):
            yield Problem(f"spec.env[{index}].value", _NOT_EXPANDED)
    if (cpu := spec.cpu or 0) >= _MOST_MILLICORES:
        yield Problem("spec.cpu", f"is {cpu // 1000} cores (did you mean {cpu // 1000}m?)")
    vram = spec.resources.vram if spec.resources else None
    ceilings = {"memory": spec.memory, "resources.vram.limit": vram.limit if vram else None}
    for index, each in enumerate(spec.allocations or ()):
        ceilings[f"allocations[{index}].maxVRAM"] = each.max_vram
    for field, size in ceilings.items():
        if size and size < _LEAST_BYTES:
            yield Problem(f"spec.{field}", "is under 1G, too little for an engine; check its unit")
    yield from advise_template(spec.pod_template)


def advise_merged(spec: WorkloadSpec, pool: GPUPool | None) -> Iterator[Problem]:
    """Why no replica could ever start. `pool` is the one that the spec names, if that is known."""
    yield from advise_engine(spec, pool)
    yield from (Problem("spec.args", why) for why in argument_doubts(spec, engine_of(spec).flags))
    fewest = min((each.gpus for each in spec.allocations or ()), default=spec.gpus or 1)
    if pool and (most := pool.spec.capacity.max_gpus) is not None and most < fewest:
        yield Problem("spec.pool", f"lends at most {most} GPUs, and a replica needs {fewest}")


def _about_custom_command(spec: WorkloadSpec) -> Iterator[Problem]:
    """Its program may be a shell, which takes words that are no flags, and expands $NAME itself."""
    command = (spec.custom_engine and spec.custom_engine.command) or ()
    if command and " " in command[0]:
        yield Problem("spec.customEngine.command[0]", "is one word, since no shell splits it")
    for field, words in (("customEngine.command", command), ("args", spec.args or ())):
        for index, word in enumerate(words):
            if set(re.findall(r"\$\(([A-Z_][A-Z0-9_]*)\)", word)).difference(VARIABLES):
                only = f"only {', '.join(VARIABLES)} are filled in"
                yield Problem(f"spec.{field}[{index}]", f"{_NOT_EXPANDED}: {only}")


def _fault_in_argument(args: Sequence[str], index: int) -> str | None:
    argument = args[index]
    if joined := re.match(rf"({_FLAG})\s+\S", argument, re.ASCII):
        return f"is one argument, since no shell splits it: write {joined[1]}=VALUE, or two items"
    if re.match(rf"\s+{_FLAG}|{_FLAG}\s", argument, re.ASCII):
        return "has white space around the flag"
    if re.match(r"-?[\u2010-\u2015\u2212]-?[A-Za-z]", argument):
        return "begins with a typographic dash: write --"
    if not argument.startswith("-"):
        if not index or re.match(f"{_FLAG}=", args[index - 1], re.ASCII):
            return "is neither a flag nor a flag's value; gpupoold gives the command and the model"
        return _fault_in_value(argument)
    return _fault_in_value(argument.partition("=")[2])


def _fault_in_value(value: str) -> str | None:
    if re.match(r'\{\s*["\'\w]', value):  # a chat template begins with {{, {% or {#
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return "looks like JSON, but is not valid"
    elif re.fullmatch(r"""(['"]).*\1""", value, re.DOTALL):
        return "keeps its quotes, since no shell removes them"
    elif second := re.match(rf"[^\s{{\[]+\s+(-{_FLAG})(=|\s|$)", value, re.ASCII):
        return f"is one argument, since no shell splits it: make {second[1]} an item of its own"
    return _NOT_EXPANDED if _VARIABLE.search(value) else None
