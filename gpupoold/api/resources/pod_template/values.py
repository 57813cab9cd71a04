"""The kinds of value that several parts of a template have."""

from typing import Annotated, Any

import attrs

from gpupoold.api.schema.fields import Field, Namespace, ObjectName, Rule, Strict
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


@attrs.frozen
class FieldRef(Strict):
    field_path: Annotated[Word, "The field, such as metadata.name."]
    api_version: Annotated[Word | None, "Default: v1."] = None


@attrs.frozen
class ResourceFieldRef(Strict):
    resource: Annotated[Word, "The resource, such as limits.cpu."]
    container_name: Annotated[Name | None, "Whose it is."] = None
    divisor: Annotated[Quantity | None, "Its unit. Default: 1."] = None
