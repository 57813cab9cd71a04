"""`gpupoold validate`."""

import json
from pathlib import Path
from typing import Any

import attrs
import click

from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.resources.workload import InferenceProfile, InferenceWorkload
from gpupoold.api.schema.convert import Invalid, Problem
from gpupoold.cli import options
from gpupoold.cli.layout import print_warnings
from gpupoold.cli.week import open_hours, week_grid
from gpupoold.objects.files import Record, declarations, manifest_files
from gpupoold.policy.lending.workloads import resolve
from gpupoold.policy.report.advice import advise
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import name_of, read_documents


@attrs.define
class _Verdict:
    """On one object, or with no kind on its file as a whole."""

    file: str
    kind: str = ""
    name: str = ""
    record: Record | None = None
    scales: str = ""
    errors: list[Problem] = attrs.Factory(list)
    warnings: list[Problem] = attrs.Factory(list)

    @property
    def result(self) -> str:
        return "invalid" if self.errors else "valid" if self.record else "skipped"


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
    verdicts = [verdict for path in manifest_files(paths) for verdict in _judge_file(path)]
    _judge_together(verdicts)
    if all(verdict.result == "skipped" for verdict in verdicts):
        nothing = Problem("", "no GPUPool, InferenceWorkload or InferenceProfile found")
        verdicts.append(_Verdict(", ".join(map(name_of, paths)), errors=[nothing]))
    valid = not any(verdict.errors for verdict in verdicts)
    if output == "json":
        click.echo(json.dumps({"valid": valid, "objects": [*map(_as_json, verdicts)]}, indent=2))
    else:
        for verdict in verdicts:
            _print(verdict)
    if not valid:
        raise SystemExit(1)


def _judge_file(path: Path) -> list[_Verdict]:
    whole = _Verdict(name_of(path))
    try:
        documents = read_documents(path, lambda text: whole.warnings.append(Problem("", text)))
    except UserError as error:
        whole.errors.append(Problem("", str(error).removeprefix(f"{whole.file}: ")))
        return [whole]
    verdicts = [
        _Verdict(whole.file, each.kind, each.name, each.record, each.scales, list(each.problems))
        for each in declarations(documents, DEFAULT_NAMESPACE)
    ]
    return [whole, *verdicts] if whole.warnings else verdicts


def _judge_together(verdicts: list[_Verdict]) -> None:
    """Adds what the operator would say of objects that the API server accepts."""
    records = [verdict.record for verdict in verdicts]
    profiles = [record for record in records if isinstance(record, InferenceProfile)]
    files: dict[str, str] = {}
    for verdict, record in zip(verdicts, records, strict=True):
        if not record:
            continue
        if earlier := files.get(record.uid):
            verdict.warnings.append(Problem("metadata.name", f"replaces the one in {earlier}"))
        files[record.uid] = verdict.file
        if isinstance(record, GPUPool):
            verdict.warnings += advise(record.spec)
        elif isinstance(record, InferenceWorkload):
            if record.spec.replicas is None and any(v.scales == record.name for v in verdicts):
                unreadable = "must be set here, or its autoscaler cannot read the scale subresource"
                verdict.warnings.append(Problem("spec.replicas", unreadable))
            near = {each.name: each for each in profiles if each.namespace == record.namespace}
            if record.spec.profile and record.spec.profile not in near:
                unchecked = "is not among these files, so the merged settings are not checked"
                verdict.warnings.append(Problem("spec.profile", unchecked))
                continue
            try:
                resolve(record.name, record.spec, near)
            except Invalid as error:
                verdict.errors += error.problems


def _as_json(verdict: _Verdict) -> dict[str, Any]:
    data = {
        "file": verdict.file,
        "kind": verdict.kind,
        "name": verdict.name,
        "result": verdict.result,
        "errors": [attrs.asdict(problem) for problem in verdict.errors],
        "warnings": [attrs.asdict(problem) for problem in verdict.warnings],
    }
    if isinstance(verdict.record, GPUPool):
        schedule = verdict.record.spec.schedule
        return data | {"timezone": schedule.timezone, "openHours": open_hours(schedule)}
    return data


def _print(verdict: _Verdict) -> None:
    subject = ": ".join(filter(None, (verdict.file, f"{verdict.kind} {verdict.name}".strip())))
    if verdict.result == "valid":
        click.echo(f"{subject} is valid")
    elif verdict.kind and not verdict.errors:
        click.echo(f"{subject} is not gpupoold's; skipped")
    if isinstance(verdict.record, GPUPool):
        schedule = verdict.record.spec.schedule
        if schedule.mode == "scheduled" or schedule.blackouts:
            click.echo("".join(f"  {line}\n" for line in week_grid(schedule)), nl=False)
    for problem in verdict.errors:
        click.echo(f"{click.style('error:', fg='red')} {subject}: {problem}", err=True)
    print_warnings([f"{subject}: {problem}" for problem in verdict.warnings])
