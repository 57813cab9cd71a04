from typing import Annotated

import attrs
import pytest

from gpupoold.api.resources.workload import Hub, OnChange, WorkloadSpec
from gpupoold.api.schema.fields import marked


def spec_with(annotation):
    field = attrs.field(default=None, type=annotation)
    return attrs.make_class("Spec", {"added": field}, bases=(WorkloadSpec,), frozen=True)


def test_a_field_is_listed_under_the_marks_that_it_declares():
    spec = spec_with(Annotated[str | None, "A new field.", OnChange.REPLACE, Hub.ALLOWED])
    assert "added" in marked(spec, OnChange.REPLACE)
    assert "added" not in marked(spec, Hub.RESTRICTED)


@pytest.mark.parametrize(
    ("annotation", "mark"),
    [
        (str | None, Hub.RESTRICTED),
        (Annotated[str | None, OnChange.KEEP], Hub.RESTRICTED),
        (Annotated[str | None, Hub.ALLOWED], OnChange.REPLACE),
        (Annotated[str | None, OnChange.KEEP, OnChange.REPLACE], OnChange.REPLACE),
    ],
)
def test_a_field_must_declare_exactly_one_mark_of_each_kind(annotation, mark):
    with pytest.raises(TypeError, match=f"added must declare one {type(mark).__name__}"):
        marked(spec_with(annotation), mark)
