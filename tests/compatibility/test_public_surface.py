"""Everything that the released commit made public is still there.

Each test describes both versions as a set of short lines, such as "run --dry-run". The present
version may have more of them, and a failure lists those that it has lost.
"""

import ast
import asyncio
import json
import re
import tomllib
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.installation import HUB_REPLICAS, INFRASTRUCTURE, TOKEN
from tests.gateway.rig import CHAT, MODEL, PLAIN, Leashed
from tests.support import eventually, tenant


def assert_kept(released, present):
    __tracebackhide__ = True
    assert released, "nothing was found in the released version"
    if gone := sorted(released - present):
        pytest.fail("gone since the release:\n" + "\n".join(gone), pytrace=False)


def leaves(value, path):
    """Yields a line for each scalar in a JSON value. The order of a list does not matter."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, f"{path}[]")
    else:
        yield f"{path} = {value}"


def fields(schema, path, root=None):
    """Yields each field of a JSON schema, with its type, its default and its enum values."""
    if reference := schema.get("$ref"):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema[step]
    yield path
    yield from leaves(
        {key: schema[key] for key in ("type", "default", "enum") if key in schema}, path
    )
    for name, field in schema.get("properties", {}).items():
        yield from fields(field, f"{path}.{name}", root)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from fields(schema[key], f"{path}[]", root)
    for alternative in schema.get("anyOf", []) + schema.get("allOf", []):
        yield from fields(alternative, path, root)


# One process describes every command, where --help would take one for each.
DESCRIBE_COMMANDS = """
import json, pkgutil
main = pkgutil.resolve_name(sys.argv[1])
context = main.make_context("gpupoold", [], resilient_parsing=True)
print(json.dumps(main.to_info_dict(context), default=str))
"""


def commands(version):
    project = tomllib.loads((version.root / "pyproject.toml").read_text())["project"]
    main = json.loads(version.run_python(DESCRIBE_COMMANDS, project["scripts"]["gpupoold"]))
    for name, command in {"gpupoold": main, **main["commands"]}.items():
        yield name
        for flag in command["params"]:
            if flag["param_type_name"] == "argument":
                yield f"{name} takes arguments: nargs = {flag['nargs']}"
                continue
            traits = {key: flag[key] for key in ("envvar", "default", "is_flag")}
            traits["choices"] = flag["type"].get("choices", [])
            for spelling in flag["opts"]:
                yield from leaves(traits, f"{name} {spelling}")
                if flag["multiple"]:
                    yield f"{name} {spelling} may be repeated"


def test_commands_and_flags(released, present):
    assert_kept(set(commands(released)), set(commands(present)))


def resources(version):
    for manifest in json.loads(version.run("manifests", "-o", "json"))["items"]:
        name = manifest["metadata"]["name"]
        if manifest["kind"] == "PriorityClass":
            yield f"PriorityClass {name} = {manifest['value']}, {manifest['preemptionPolicy']}"
            continue
        yield from leaves({key: manifest["spec"][key] for key in ("names", "scope")}, name)
        for served in filter(lambda each: each["served"], manifest["spec"]["versions"]):
            kind = f"{manifest['spec']['names']['kind']}/{served['name']}"
            yield from fields(served["schema"]["openAPIV3Schema"], kind)
            for subresource, paths in served.get("subresources", {}).items():
                yield from leaves(paths or "served", f"{kind} /{subresource}")
            for column in served["additionalPrinterColumns"]:
                yield from leaves(column, f"{kind} column {column['name']}")


def test_resources(released, present):
    assert_kept(set(resources(released)), set(resources(present)))


def chart(version, binaries):
    folder = version.root / "deploy" / "chart"
    schema = json.loads((folder / "values.schema.json").read_text())
    yield from fields(schema, "values", schema)
    yield from leaves(yaml.safe_load((folder / "values.yaml").read_text()), "defaults")
    rendered = version.render_chart(binaries, "--values", Path(__file__).with_name("values.yaml"))
    for manifest in filter(None, yaml.safe_load_all(rendered)):
        yield (name := f"{manifest['kind']}/{manifest['metadata']['name']}")
        if manifest["kind"] != "CustomResourceDefinition":
            yield from filter(re.compile(r"given|\b777").search, leaves(manifest, name))


def test_chart_values(released, present, binaries):
    assert_kept(set(chart(released, binaries)), set(chart(present, binaries)))


def strings(files):
    return {
        node.value
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def test_reasons_conditions_and_phases(released, present):
    """Many are hard to provoke, so this looks for them among the strings of the source."""
    sources = ["api/names", "policy/status", "policy/stance", "controller/status"]
    sources += ["controller/outlook", "controller/lender", "controller/preemption"]
    words = strings(released.root / "gpupoold" / f"{source}.py" for source in sources)
    reasons = set(filter(re.compile("[A-Z][a-z][A-Za-z]+").fullmatch, words)) - {"False"}
    # The commands and the sandbox only read reasons, so a copy there proves nothing.
    package = present.root / "gpupoold"
    files = {*package.rglob("*.py")} - {*package.glob("cli/**/*"), *package.glob("sandbox/**/*")}
    assert_kept(reasons, strings(files))


def test_labels_annotations_and_variables_that_are_read(released, present):
    name = re.compile(r"gpupoold\.dev/(lend|paused)|(GPUPOOLD|KUBE|XDG)[A-Z_]*[A-Z]")
    old, new = (strings((each.root / "gpupoold").rglob("*.py")) for each in (released, present))
    assert_kept(set(filter(name.fullmatch, old)), new)


@pytest.mark.parametrize("variable", ["ENDPOINT", "TRACES_ENDPOINT"])
async def test_variables_for_traces(variable, cluster):
    exports = []

    async def collect(request):
        exports.append(await request.read())
        return web.Response()

    async with RawTestServer(collect) as collector:
        env = {f"OTEL_EXPORTER_OTLP_{variable}": str(collector.make_url(""))}
        env |= {"OTEL_SERVICE_NAME": "given-name", "OTEL_BSP_SCHEDULE_DELAY": "50"}
        operator = await cluster.operator(env=env)
        await eventually(lambda: any(b"given-name" in export for export in exports))
        await operator.kill()


PROBES = ["/healthz", "/readyz", "/metrics"]
# The daemon, its server, the path, and the body of a POST.
ROUTES = [
    *(
        (daemon, "probes", path, None)
        for daemon in ("operator", "gateway", "hub")
        for path in PROBES
    ),
    ("gateway", "gateway", "/v1/models", None),
    ("gateway", "gateway", f"/v1/models/{MODEL}", None),
    ("gateway", "gateway", "/v1/chat/completions", {**CHAT, "stream": True}),
    ("gateway", "gateway", "/v1/completions", PLAIN),
    ("gateway", "gateway", "/v1/embeddings", {"model": MODEL, "input": "text"}),
    ("hub", "probes", "/v1/fleet", None),
    ("hub", "probes", "/v1/fleet/only", None),
]


async def assert_routes_answer(daemons):
    failures = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        for daemon, server, path, body in ROUTES:
            url = daemons[daemon].urls[server] + path
            async with session.request("POST" if body else "GET", url, json=body) as response:
                await response.read()
                if response.status != 200:
                    failures.append(f"the {daemon}'s {path} answers {response.status}")
    assert not failures


async def metrics(daemons):
    found = set()
    for name, daemon in daemons.items():
        _, text = await daemon.get("/metrics")
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                series = f"{name}: {family.type} {sample.name} {sorted(sample.labels)}"
                found.add(series)
                for label in sample.labels.keys() & {"kind", "outcome", "phase", "reason", "state"}:
                    found.add(f"{series} with {label} = {sample.labels[label]}")
    return found


async def put_to_work(cluster, installation, version):
    """Lends, serves and reclaims, since some metrics appear only then.

    Returns the daemons, and the labels and annotations of the borrowers.
    """
    hub, gateway = await asyncio.gather(installation.hub(version), installation.gateway(version))
    daemons = {
        "hub": hub,
        "gateway": gateway,
        "operator": await installation.operator(version, hub),
    }
    metadata = {
        line
        for pod in await cluster.lent(sum(HUB_REPLICAS.values()))
        for part in ("labels", "annotations")
        for line in leaves(pod["metadata"][part], f"borrower {part}")
    }
    await eventually(lambda: gateway.metric("gpupoold_gateway_replicas", model=MODEL), 3)
    await assert_routes_answer(daemons)
    job = tenant("job", preempts=False, nodeSelector={"size": "small"})
    await cluster.running(await cluster.create(job))
    return daemons, metadata


async def test_overlay_keys_routes_metrics_and_borrowers_metadata(
    cluster, installation, released, present
):
    """A daemon does not start if it has lost one of the installation's overlay keys."""
    cluster.kubelets.engines = lambda pod: Leashed()
    await cluster.create(*INFRASTRUCTURE)
    daemons, old_metadata = await put_to_work(cluster, installation, released)
    manual = (released.root / "docs" / "monitoring.md").read_text()
    documented = set(re.findall(r"`(gpupoold_\w+)`", manual))

    async def all_documented():
        found = await metrics(daemons)
        assert not documented - set(re.findall(r"(gpupoold_\w+?)(?:_count)? ", " ".join(found)))
        return found

    old_metrics = await eventually(all_documented)
    for daemon in daemons.values():
        await daemon.kill()
    for pod in await cluster.items("v1", "Pod"):
        await cluster.delete(pod, 0)

    daemons, new_metadata = await put_to_work(cluster, installation, present)
    assert_kept(old_metadata, new_metadata)

    async def metrics_gone():
        return sorted(old_metrics - await metrics(daemons))

    await eventually(metrics_gone, [])
