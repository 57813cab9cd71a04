"""The document against the classes. The other tests here hold real messages to it."""

import msgspec
import openapi_spec_validator

from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.fields import members
from gpupoold.api.sync import MAX_WORKLOADS, NAME, SYNC_PATH, Report
from tests.hub.protocol import DOCUMENT, SCHEMAS


def test_the_document_is_valid_openapi():
    openapi_spec_validator.validate(DOCUMENT)
    assert list(DOCUMENT["paths"]) == [SYNC_PATH]


def constraints(schema):
    name = schema.get("$ref", "").rpartition("/")[2]
    schema = SCHEMAS[name] if name in ("Count", "Name") else schema
    return {key: value for key, value in schema.items() if key not in ("description", "default")}


def test_a_report_has_exactly_the_documented_fields_and_bounds():
    _, classes = msgspec.json.schema_components(
        [Report], ref_template="#/components/schemas/{name}"
    )
    assert len(classes) == 5
    for name, decoded in classes.items():
        assert decoded["required"] == SCHEMAS[name]["required"]
        ours, documented = (
            {field: constraints(rule) for field, rule in each["properties"].items()}
            for each in (decoded, SCHEMAS[name])
        )
        assert ours == documented


def test_an_entry_has_exactly_a_name_and_the_fields_of_a_workload():
    documented = SCHEMAS["Workload"]["properties"]
    fields = (member.name for member in members(WorkloadSpec))
    assert set(documented) == {"name", "totalReplicas", *fields}
    assert documented["name"]["pattern"] == f"^{NAME.pattern}$"
    assert SCHEMAS["Reply"]["properties"]["workloads"]["maxItems"] == MAX_WORKLOADS
