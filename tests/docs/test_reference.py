"""Checks the reference pages against the code that they describe."""

import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from gpupoold.api.names import DrainReason
from gpupoold.api.resources.pool import PoolSpec
from gpupoold.api.resources.status import PoolStatus
from gpupoold.api.schema.convert import structure
from gpupoold.api.schema.openapi import schema_of
from gpupoold.cli.main import main
from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.proxy.batch_api import ROUTES
from gpupoold.objects.files import declarations
from gpupoold.policy.settings import OperatorSettings
from gpupoold.settings.documents import parse_documents

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = (DOCS / "reference" / "commands.md").read_text()
RESOURCES = (DOCS / "reference" / "resources.md").read_text()
SETTINGS = (DOCS / "reference" / "settings.md").read_text()
POOLS = (DOCS / "pools.md").read_text()


def section(page, title):
    return page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def example(page):
    return parse_documents(re.search("```yaml\n(.*?)```", page, re.S)[1], pytest.fail)


def commands(group):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        inner = commands(command) if isinstance(command, click.Group) else [("", command)]
        yield from ((f"{name} {rest}".strip(), each) for rest, each in inner)


@pytest.mark.parametrize("name", dict(commands(main)))
def test_each_command_is_documented_with_exactly_its_flags_their_defaults_and_variables(name):
    text = section(COMMANDS, name)
    options = [p for p in dict(commands(main))[name].params if isinstance(p, click.Option)]

    assert set(re.findall("`(--[a-z-]+)`", text)) == {option.opts[0] for option in options}
    for option in options:
        flag = option.opts[0]
        row = re.search(rf"^\| `{flag}`.*", text + COMMANDS, re.M)[0]
        usual = "GPUPOOLD_" + flag[2:].upper().replace("-", "_")
        assert all(f"`{spelling}`" in row for spelling in option.opts)
        variables = option.envvar if isinstance(option.envvar, list) else [option.envvar]
        assert all(each == usual or f"`{each}`" in row for each in variables)
        if isinstance(option.default, str):
            assert f"| `{option.default}` |" in row


def test_the_overlay_example_holds_the_defaults():
    assert structure(example(SETTINGS)[0]["operator"], OperatorSettings) == OperatorSettings()


def test_the_example_pool_is_valid():
    assert [each.record.name for each in declarations(example(POOLS), "")] == ["after-hours"]


def test_the_example_templates_are_valid_together():
    examples = re.findall("```yaml\n(.*?)```", (DOCS / "pod-template.md").read_text(), re.S)
    result = CliRunner().invoke(main, ["validate", "-"], "---\n".join(examples))
    assert (result.stdout.count("is valid"), result.stderr) == (2, "")


@pytest.mark.parametrize(
    ("title", "cls"), [("GPUPool spec", PoolSpec), ("GPUPool status", PoolStatus)]
)
def test_every_field_of_a_pool_is_documented(title, cls):
    fields = {
        f"{name}.{inner}".rstrip(".")
        for name, member in schema_of(cls)["properties"].items()
        for inner in member.get("properties", [""])
    }
    first_column = re.findall(r"^\| (`[a-z].*?) \|", section(RESOURCES, title), re.M)
    assert set(re.findall("`(.*?)`", " ".join(first_column))) == fields


def test_every_drain_reason_is_documented():
    page = (DOCS / "reference" / "reasons.md").read_text()
    assert [reason for reason in DrainReason if f"`{reason}`" not in page] == []


def test_every_route_of_the_gateway_is_documented():
    page = (DOCS / "reference" / "http.md").read_text()
    paths = [each.path for each in PROTOCOLS] + [re.sub("{id.*}}", "ID", p) for _, p in ROUTES]
    assert [path for path in paths if f"{path}`" not in page] == []
