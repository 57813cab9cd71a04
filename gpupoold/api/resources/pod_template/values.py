"""The kinds of value that several parts of a template have."""

import re
from typing import Annotated, Any, ClassVar, Literal

import attrs

from gpupoold.api.schema.fields import LABEL_KEY, Field, Namespace, ObjectName, Rule, Strict
from gpupoold.settings.units import parse_quantity

POOL_ONLY = "can be set only in a GPUPool's template"


def _is_quantity(value: Any) -> bool:
    try:
        return type(value) in (str, int, float) and parse_quantity(str(value)) < 1 << 60
    except ValueError:
        return False


# A pod takes `cpu: 0.5`, for which a CRD has no type.
Quantity = Annotated[
    Any, Field(rules=(Rule("must be a quantity such as 2, 500m or 1Gi", _is_quantity),))
]
Name = Annotated[Namespace, Field(min_size=1)]
Word = Annotated[str, Field(min_size=1, max_size=253)]
Path = Annotated[
    str,
    Field(
        pattern="/[^:]*",
        expects="an absolute path with no colon",
        max_size=1024,
        rules=(Rule("must not contain ..", lambda self: ".." not in self.split("/")),),
    ),
]
RelativePath = Annotated[
    str,
    Field(
        max_size=1024,
        rules=(
            Rule(
                "must be a relative path with no ..",
                lambda self: not self.startswith("/") and ".." not in self.split("/"),
            ),
        ),
    ),
]
Image = Annotated[
    str,
    Field(
        pattern="[A-Za-z0-9][-A-Za-z0-9_./:@]*",
        expects="an image such as registry.example.com/tools:1",
        max_size=512,
    ),
]
Key = Annotated[
    str,
    "The key.",
    Field(
        pattern=r"\.?[-_A-Za-z0-9][-._A-Za-z0-9]*",
        expects="a key of letters, digits, -, _ and .",
        max_size=253,
    ),
]
SourceName = Annotated[ObjectName, "Its name, in the operator's namespace."]
MayBeMissing = Annotated[bool | None, "Whether it may be missing. Default: false."]


def refusal(why: str, kind: str = "object") -> tuple[str, str]:
    return kind, f"is not allowed: {why}"


@attrs.frozen
class Reference(Strict):
    name: SourceName


@attrs.frozen
class OptionalReference(Reference):
    optional: MayBeMissing = None


def pod_fields(*more: str) -> Field:
    """For a `FieldRef`. Variables and volumes each take `more` beside those that both do."""
    known = "metadata.name", "metadata.namespace", "metadata.uid", *more
    keyed = re.compile(rf"metadata\.(labels|annotations)\['{LABEL_KEY}'\]", re.IGNORECASE)
    rule = Rule(
        f"must be {', '.join(known)}, metadata.labels['KEY'] or metadata.annotations['KEY']",
        lambda self: self["fieldPath"] in known or bool(keyed.fullmatch(self["fieldPath"])),
        field="fieldPath",
    )
    return Field(rules=(rule,))


def _is_unit(resource: str, divisor: Any) -> bool:
    thousandths = parse_quantity(str(divisor), 1000)
    if resource.endswith(".cpu"):
        return thousandths in (0, 1, 1000)
    return thousandths in (0, *(1000 * base**power for base in (1000, 1024) for power in range(7)))


@attrs.frozen
class FieldRef(Strict):
    field_path: Annotated[Word, "The field, such as metadata.name."]
    api_version: Annotated[Literal["v1"] | None, "Default: v1."] = None


@attrs.frozen
class ResourceFieldRef(Strict):
    resource: Annotated[
        Word,
        "The resource, such as limits.cpu.",
        Field(
            pattern=r"(limits|requests)\.(cpu|memory|ephemeral-storage|hugepages-[0-9A-Za-z]+)",
            expects="a limit or request of CPU, memory, disk or huge pages, such as limits.cpu",
        ),
    ]
    container_name: Annotated[Name | None, "Whose it is."] = None
    divisor: Annotated[Quantity | None, "Its unit. Default: 1."] = None

    RULES: ClassVar = (
        Rule(
            "must be 1 or 1m for CPU, and otherwise one of a unit, such as 1Mi",
            lambda self: _is_unit(self["resource"], self.get("divisor", 1)),
            field="divisor",
        ),
    )
