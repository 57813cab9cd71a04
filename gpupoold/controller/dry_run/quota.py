"""Whether a ResourceQuota has room for all the borrowers. Admission is only asked about one."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpupoold.api import Json
from gpupoold.settings.units import parse_quantity

_MILLI = 1000


def overruns(quota: Json, pods: Sequence[tuple[Json, int]]) -> Iterator[str]:
    """`pods` has each admitted pod's spec, and how many there would be of it."""
    needed, covered = Counter[str](), 0
    for spec, count in pods:
        if all(_in_scope(each, spec) for each in _scopes(quota.get("spec") or {})):
            covered += count
            needed.update({name: amount * count for name, amount in _usage(spec).items()})
    status = quota.get("status") or {}  # admission reads the limits from here too
    for name, hard in sorted((status.get("hard") or {}).items()):
        used = parse_quantity((status.get("used") or {}).get(name, "0"), _MILLI)
        if needed[name] > (left := max(parse_quantity(hard, _MILLI) - used, 0)):
            yield (
                f"ResourceQuota {quota['metadata']['name']} limits {name} to {hard}, which leaves"
                f" room for about {covered * left // needed[name]} of {covered} borrowers"
            )


def _usage(spec: Json) -> Counter[str]:
    """As the scheduler counts requests, a quota counts both them and limits."""
    usage, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            usage += _stated(container)
        else:
            peak |= usage + _stated(container)
    usage = sum(map(_stated, spec["containers"]), usage) | peak
    for name, amount in spec.get("overhead", {}).items():
        usage[f"requests.{name}"] += parse_quantity(amount, _MILLI)
        if usage[f"limits.{name}"]:
            usage[f"limits.{name}"] += parse_quantity(amount, _MILLI)
    # A quota may name a request for CPU, memory, disk or huge pages without the prefix.
    bare = {k.removeprefix("requests."): n for k, n in usage.items() if "/" not in k}
    return Counter({**usage, **bare, "pods": _MILLI, "count/pods": _MILLI})


def _stated(container: Json) -> Counter[str]:
    return Counter(
        {
            f"{kind}.{name}": parse_quantity(amount, _MILLI)
            for kind in ("requests", "limits")
            for name, amount in container.get("resources", {}).get(kind, {}).items()
        }
    )


def _scopes(spec: Json) -> list[Json]:
    named = [{"scopeName": each, "operator": "Exists"} for each in spec.get("scopes") or ()]
    return [*named, *((spec.get("scopeSelector") or {}).get("matchExpressions") or ())]


def _in_scope(scope: Json, spec: Json) -> bool:
    if scope["scopeName"] == "PriorityClass":  # a borrower always has one
        listed = spec.get("priorityClassName") in (scope.get("values") or ())
        return {"In": listed, "NotIn": not listed, "Exists": True}.get(scope["operator"], False)
    ends = "Terminating" if "activeDeadlineSeconds" in spec else "NotTerminating"
    return scope["scopeName"] in (ends, "NotBestEffort")
