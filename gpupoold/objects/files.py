"""Pools, workloads and profiles from manifest files, judged as the API server would judge them."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from gpupoold.api import Json
from gpupoold.api.opt_outs import KEYS
from gpupoold.api.resources.crds import KINDS, POOL, PROFILE, WORKLOAD, CustomResource, Kind
from gpupoold.api.resources.pool import GPUPool
from gpupoold.api.schema.checks import shown
from gpupoold.api.schema.convert import Invalid, Problem, structure
from gpupoold.api.schema.envelope import Envelope, Metadata
from gpupoold.kube.wire import Meta
from gpupoold.objects.resources import CustomObject, read_pool, read_profile, read_workload
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import STDIN, FileError, name_of, read_documents

_READERS: dict[str, Any] = {
    POOL.name: read_pool,
    WORKLOAD.name: read_workload,
    PROFILE.name: read_profile,
}
_MAX_OBJECTS = 20_000  # in one file
_LOOKALIKE_GROUPS = ("tensor-fusion.ai/",)  # they have a kind with the name of one of ours


@attrs.define
class Declaration:
    """One object of a file. With neither a record nor errors, it is not one of gpupoold's."""

    kind: str = ""
    name: str = ""
    record: CustomResource | None = None
    errors: list[Problem] = attrs.Factory(list)
    warnings: list[Problem] = attrs.Factory(list)
    scales: str = ""  # the workload that an HPA or a KEDA ScaledObject is aimed at
    file: str = ""
    namespace: str = ""  # as written; the record has the default in place of none

    @property
    def result(self) -> str:
        return "invalid" if self.errors else "valid" if self.record else "skipped"


def read_declared(paths: Iterable[Path], namespace: str) -> list[CustomResource]:
    """What `kubectl apply -n NAMESPACE` would leave in a cluster. Any fault is a UserError.

    Each record has a UID of its own, and pools are as old as their order in the files.
    """
    records: dict[str, CustomResource] = {}
    for path in manifest_files(paths):
        for each in read_declarations(path, namespace):
            if each.errors:
                subject = f"{each.kind} {each.name}".strip()
                raise FileError(path, f"{subject}: {Invalid(each.errors)}")
            if each.record:
                records[each.record.uid] = each.record
    if not records:
        raise UserError("the files hold no GPUPool, InferenceWorkload or InferenceProfile")
    return [
        attrs.evolve(each, created=order) if isinstance(each, GPUPool) else each
        for order, each in enumerate(records.values())
    ]


def manifest_files(paths: Iterable[Path]) -> Iterator[Path]:
    """A directory stands for the manifests directly in it, as with kubectl."""
    for path in paths:
        if path == STDIN or not path.is_dir():
            yield path
        else:
            yield from sorted(p for p in path.glob("*") if p.suffix in (".yaml", ".yml", ".json"))


def read_declarations(
    path: Path, namespace: str, warn: Callable[[str], None] | None = None
) -> list[Declaration]:
    """Raises `FileError` for a fault of the file as a whole."""
    documents = read_documents(path, warn)
    if any(islice(_objects(documents), _MAX_OBJECTS, None)):
        raise FileError(path, f"holds more than {_MAX_OBJECTS} objects")
    return [attrs.evolve(each, file=name_of(path)) for each in declarations(documents, namespace)]


def declarations(documents: list[Any], namespace: str) -> Iterator[Declaration]:
    return (_declaration(document, number, namespace) for number, document in _objects(documents))


def _objects(documents: list[Any]) -> Iterator[tuple[int, Any]]:
    """Each object, with its number in its file or List."""
    for number, document in enumerate(documents, 1):
        match document:
            case {"kind": str(kind), "items": list(items)} if kind.endswith("List"):
                yield from _objects(items)
            case _:
                yield number, document


def _declaration(document: Any, number: int, namespace: str) -> Declaration:
    if not isinstance(document, dict):
        problem = Problem("", f"must be a Kubernetes object, not {shown(document)}")
        return Declaration("document", str(number), errors=[problem])
    metadata = document.get("metadata")
    name = _printable(metadata.get("name")) if isinstance(metadata, dict) else ""
    problems: list[Problem] = []

    def read(data: Any, cls: Any, where: str = "") -> Any:
        try:
            return structure(data, cls, where=where)
        except Invalid as error:
            problems.extend(error.problems)

    kind = _kind(document)
    if not isinstance(kind, Kind):
        if not document.get("kind"):
            return Declaration("document", str(number), errors=kind)
        return Declaration(
            _printable(document["kind"]), name, errors=kind, scales=_scaled(document)
        )
    envelope: Envelope | None = read(document, Envelope)
    if envelope:
        read(envelope.metadata.name, kind.name_type, "metadata.name")
    if document.get("spec") is None:
        problems.append(Problem("spec", "is required"))
    else:
        read(document["spec"], kind.spec, "spec")
    if "status" in document and not kind.status:
        problems.append(Problem("status", "unknown field"))
    if problems or not envelope:
        return Declaration(kind.name, name, errors=problems)
    namespace = envelope.metadata.namespace or namespace
    meta = Meta(
        name=name,
        namespace=namespace,
        uid=f"{kind.name}/{namespace}/{name}",
        labels=dict(envelope.metadata.labels),
        annotations=dict(envelope.metadata.annotations),
    )
    record = _READERS[kind.name](CustomObject(meta, envelope.spec))
    found = Declaration(kind.name, name, record, namespace=envelope.metadata.namespace)
    found.warnings += _idle_opt_outs(kind, envelope.metadata)
    return found


def _idle_opt_outs(kind: Kind, metadata: Metadata) -> Iterator[Problem]:
    """The record cannot tell, since it keeps no label or annotation that has no effect."""
    for field, said in (("labels", metadata.labels), ("annotations", metadata.annotations)):
        for key in (each for each in said if each.lower().startswith("gpupoold")):
            if key in KEYS and kind is not POOL:
                yield Problem(f"metadata.{field}", f"{key} works only on a pool or a node")
            elif key not in KEYS and (near := get_close_matches(key.lower(), KEYS, 1, 0.9)):
                yield Problem(f"metadata.{field}", f"{key} does nothing (did you mean {near[0]}?)")


def _kind(document: Json) -> Kind | list[Problem]:
    """Returns one of our kinds, or else the problems. Another project's kind has none."""
    if missing := [key for key in ("apiVersion", "kind") if not document.get(key)]:
        return [Problem(key, "is required") for key in missing]
    version, name = str(document["apiVersion"]), document["kind"]
    for kind in KINDS:
        if kind.name == name and kind.api_version == version:
            return kind
        if kind.name == name and not version.startswith(_LOOKALIKE_GROUPS):
            return [Problem("apiVersion", f"must be {kind.api_version}, not {shown(version)}")]
    group = version.partition("/")[0]
    if served := [kind.name for kind in KINDS if kind.api_version.startswith(f"{group}/")]:
        return [Problem("kind", f"must be {' or '.join(served)}, not {shown(name)}")]
    return []


def _scaled(document: Json) -> str:
    match document:
        case {"spec": {"scaleTargetRef": {"kind": WORKLOAD.name, "name": str(name)}}}:
            return _printable(name)
    return ""


def _printable(value: Any) -> str:
    """Makes any value safe to print on one line."""
    if isinstance(value, str) and value.isprintable() and len(value) <= 253:
        return value
    return "" if value is None else shown(value)
