"""A template's node affinity."""

from typing import Annotated, ClassVar, Literal

import attrs

from gpupoold.api.resources.pod_template.values import refusal
from gpupoold.api.schema.fields import LABEL_KEY, Field, LabelValue, ObjectName, Rule, Strict

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@attrs.frozen
class Expression(Strict):
    key: Annotated[
        str,
        "The label's key.",
        Field(pattern=LABEL_KEY, expects="a label key such as zone", max_size=317),
    ]
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"],
        "How the label must relate to values.",
    ]
    values: Annotated[tuple[LabelValue, ...] | None, "Its values.", Field(max_size=256)] = None

    RULES: ClassVar = (
        Rule(
            "must be empty for Exists and DoesNotExist, and for no other operator",
            lambda self: self["operator"].endswith(("Exists", "Exist")) != bool(self.get("values")),
            "(self.operator in ['Exists', 'DoesNotExist']) != "
            "(has(self.values) && size(self.values) > 0)",
            "values",
        ),
        Rule(
            "must be one whole number for Gt and Lt",
            lambda self: (
                self["operator"] not in ("Gt", "Lt")
                or [each.isdecimal() for each in self.get("values", ())] in ([], [True])
            ),
            field="values",
        ),
    )


@attrs.frozen
class NameExpression(Strict):
    key: Annotated[Literal["metadata.name"], "The node's name."]
    operator: Annotated[Literal["In", "NotIn"], "How it must relate to values."]
    values: Annotated[tuple[ObjectName, ...], "One name.", Field(min_size=1, max_size=1)]


@attrs.frozen
class Term(Strict):
    match_expressions: Annotated[
        tuple[Expression, ...] | None, "Conditions on labels.", Field(max_size=16)
    ] = None
    match_fields: Annotated[
        tuple[NameExpression, ...] | None, "Conditions on the name.", Field(max_size=16)
    ] = None

    RULES: ClassVar = (Rule("is empty, and so matches no node", lambda self: any(self.values())),)


@attrs.frozen
class Terms(Strict):
    node_selector_terms: Annotated[
        tuple[Term, ...], "Alternatives, of which one must hold.", Field(min_size=1, max_size=8)
    ]


@attrs.frozen
class NodeAffinity(Strict):
    required_during_scheduling_ignored_during_execution: Annotated[
        Terms | None, "What the node of a new borrower must meet."
    ] = None

    REFUSED: ClassVar = {
        "preferredDuringSchedulingIgnoredDuringExecution": refusal(
            "gpupoold ranks the nodes, and the scheduler is given only one", "array"
        )
    }


@attrs.frozen
class Affinity(Strict):
    node_affinity: Annotated[NodeAffinity | None, "Narrows gpupoold's choice of node."] = None

    REFUSED: ClassVar = dict.fromkeys(
        ("podAffinity", "podAntiAffinity"),
        refusal("gpupoold chooses the node, and a borrower must keep no tenant away"),
    )
