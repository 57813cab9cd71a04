import json
from pathlib import Path

import attrs
import click

from gpupoold.api import Json
from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.schema.convert import Problem
from gpupoold.cli import layout, options
from gpupoold.cli.review import review
from gpupoold.cli.week import open_hours, week_grid
from gpupoold.objects.files import Declaration, manifest_files, read_declarations
from gpupoold.settings.files import FileError, name_of

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)


@click.command("validate")
@click.argument("files", metavar="FILE...", nargs=-1, type=_PATH)
@options.option("--filename", "-f", multiple=True, type=_PATH, help="The same as FILE.")
@options.output
def command(files: tuple[Path, ...], filename: tuple[Path, ...], output: str) -> None:
    """Check pools, workloads and profiles, with no cluster.

    FILE is YAML or JSON, a directory of such files, or - for standard input. Objects of other
    kinds are skipped. Exits 0 only if every file is valid; warnings do not change that.

    \b
    Examples:
      gpupoold validate pool.yaml workloads/
      kustomize build . | gpupoold validate -
    """
    if not files and not filename:
        raise click.UsageError("name a FILE, or - for standard input")
    paths = files + filename
    objects = [each for path in manifest_files(paths) for each in _check_file(path)]
    review(objects)
    if all(each.result == "skipped" for each in objects):
        nothing = Problem("", "no GPUPool, InferenceWorkload or InferenceProfile found")
        objects.append(Declaration(file=", ".join(map(name_of, paths)), errors=[nothing]))
    valid = not any(each.errors for each in objects)
    if output == "json":
        click.echo(json.dumps({"valid": valid, "objects": [*map(_as_json, objects)]}, indent=2))
    else:
        for each in objects:
            _print(each)
    if not valid:
        raise SystemExit(1)


def _check_file(path: Path) -> list[Declaration]:
    whole = Declaration(file=name_of(path))
    try:
        objects = read_declarations(
            path, DEFAULT_NAMESPACE, lambda text: whole.warnings.append(Problem("", text))
        )
    except FileError as error:
        whole.errors.append(Problem("", error.cause))
        return [whole]
    return [whole, *objects] if whole.warnings else objects


def _as_json(each: Declaration) -> Json:
    data = {
        "file": each.file,
        "kind": each.kind,
        "name": each.name,
        "result": each.result,
        "errors": [attrs.asdict(problem) for problem in each.errors],
        "warnings": [attrs.asdict(problem) for problem in each.warnings],
    }
    if isinstance(each.record, GPUPool):
        schedule = each.record.spec.schedule
        return data | {"timezone": schedule.timezone, "openHours": open_hours(schedule)}
    return data


def _print(each: Declaration) -> None:
    subject = ": ".join(filter(None, (each.file, f"{each.kind} {each.name}".strip())))
    if each.result == "valid":
        click.echo(f"{subject} is valid")
    elif each.kind and not each.errors:
        click.echo(f"{subject} is not gpupoold's; skipped")
    if isinstance(each.record, GPUPool):
        schedule = each.record.spec.schedule
        if schedule.mode == "scheduled" or schedule.blackouts:
            click.echo("".join(f"  {line}\n" for line in week_grid(schedule)), nl=False)
    for problem in each.errors:
        click.echo(f"{click.style('error:', fg='red')} {subject}: {problem}", err=True)
    layout.print_warnings([f"{subject}: {problem}" for problem in each.warnings])
