"""Decides which of a control plane's workloads this cluster will run."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

import attrs

from gpupoold.api.records import Borrower
from gpupoold.api.resources.workload import RESTRICTED_FIELDS, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure, unstructure
from gpupoold.api.schema.fields import Field, Member, members
from gpupoold.api.start import Workload
from gpupoold.api.sync import MAX_REASON, NAME, NAME_RULE, Entry
from gpupoold.policy.specs.allowed_arguments import INDIRECT, argument_objections

_REPOSITORY = re.compile(r"(?!.*\.\.)\w[-.\w]{0,95}(/\w[-.\w]{0,95})?", re.ASCII)
_LOCATION = re.compile(r"/|[a-z0-9]+://")
_WITH_LISTS = ("model", "image", "profile", "args", "env")  # of their own


def _fields_by_name() -> list[Member]:
    """All other restricted fields, so also each that is added, need `allowFields`."""
    named = set(RESTRICTED_FIELDS).difference(_WITH_LISTS)
    return [each for each in members(WorkloadSpec) if each.attribute in named]


_NAMEABLE = [each.name for each in _fields_by_name()]
_FieldName = Annotated[
    str, Field(pattern="|".join(_NAMEABLE), expects=f"one of {', '.join(_NAMEABLE)}")
]


@attrs.frozen
class RemoteSettings:
    """What a control plane may set beyond the model. All but the last are lists of globs."""

    allow_images: tuple[str, ...] = ()
    allow_args: tuple[str, ...] = ()  # of `--flag`, or of `--flag=value`
    allow_env: tuple[str, ...] = ()  # of names
    allow_profiles: tuple[str, ...] = ("*",)  # the cluster's own administrator wrote them
    allow_fields: tuple[_FieldName, ...] = ()


@attrs.frozen
class Assignment:
    """The workloads of a control plane's reply, sorted into accepted and refused."""

    specs: Mapping[str, WorkloadSpec]
    refused: Mapping[str, str]  # the reason for each
    replicas: Mapping[str, int]  # also of refused workloads, where the count could be read
    totals: Mapping[str, int] = attrs.Factory(dict)  # over all clusters, where it is given


@attrs.frozen
class Allowlist:
    models: tuple[str, ...]
    settings: RemoteSettings = RemoteSettings()

    def judge(self, entries: Sequence[Entry]) -> Assignment:
        specs, refused, replicas = {}, {}, {}
        listed = Counter(entry["name"] for entry in entries)
        for entry in entries:
            name, count = entry["name"], entry.get("replicas")
            if listed[name] > 1:
                refused[name] = "name: is listed more than once"
                continue
            if isinstance(verdict := self._admit(entry), str):
                refused[name] = verdict[:MAX_REASON]
            else:
                specs[name] = verdict
            if spec := specs.get(name):
                replicas[name] = 1 if spec.replicas is None else spec.replicas
            elif type(count) is int and 0 <= count <= 1_000_000:
                replicas[name] = count
        totals = {e["name"]: n for e in entries if type(n := e.get("totalReplicas")) is int}
        return Assignment(specs, refused, replicas, totals)

    def _admit(self, entry: Entry) -> WorkloadSpec | str:
        if not NAME.fullmatch(entry["name"]):
            return f"name: {NAME_RULE}"
        try:
            spec = structure(entry, WorkloadSpec, ignore_unknown=True)
        except Invalid as error:
            return str(error)
        return next(self._objections(spec, entry), spec)

    def _objections(self, spec: WorkloadSpec, entry: Entry) -> Iterator[str]:
        allow = self.settings
        if not (model := spec.model):  # a profile's model would slip past the list
            yield "model: is required"
        elif not (_REPOSITORY.fullmatch(model) or _is_allowed_location(model, self.models)):
            yield (
                f"model: {model!r} is not a repository name such as Qwen/Qwen3-8B, "
                "nor under a path or URL that --allow-model names"
            )
        elif not _matches(model, self.models):
            yield f"model: {model} is not allowed by --allow-model"
        if spec.image and not _matches(spec.image, allow.allow_images):
            yield f"image: {spec.image!r} is not allowed by operator.remote.allowImages"
        if spec.profile and not _matches(spec.profile, allow.allow_profiles):
            yield f"profile: {spec.profile!r} is not allowed by operator.remote.allowProfiles"
        yield from argument_objections(spec.args or (), allow.allow_args)
        for variable in spec.env or ():
            yield from self._env_objections("env", variable.name, variable.value)
        for member in _fields_by_name():
            if getattr(spec, member.attribute) is None:
                continue
            if member.name not in allow.allow_fields:
                yield f"{member.name}: is not allowed by operator.remote.allowFields"
            try:  # whatever was ignored within it would make another pod than the hub means
                structure(entry.get(member.name), member.type, where=member.name)
            except Invalid as error:
                yield str(error)
        template = unstructure(spec).get("podTemplate", {})
        yield from self._template_objections(template.get("spec", {}))

    def _env_objections(self, field: str, name: str, value: str) -> Iterator[str]:
        if not _matches(name, self.settings.allow_env):
            yield f"{field}: {name!r} is not allowed by operator.remote.allowEnv"
        elif INDIRECT.search(value):
            yield f"{field}: {name!r} must have a literal value"

    def _template_objections(self, pod: Entry) -> Iterator[str]:
        """A template is no way around the lists of images and of the engine's variables."""
        images = [each.get("image") for each in pod.get("initContainers", ())]
        images += [each.get("image", {}).get("reference") for each in pod.get("volumes", ())]
        for image in images:
            if image and not _matches(image, self.settings.allow_images):
                yield f"podTemplate: {image!r} is not allowed by operator.remote.allowImages"
        for engine in pod.get("containers", ()):
            for each in engine.get("env", ()):
                yield from self._env_objections("podTemplate", each["name"], each.get("value", ""))
            for each in engine.get("envFrom", ()):  # it may set any name with that prefix
                yield from self._env_objections("podTemplate", f"{each.get('prefix', '')}*", "")


def forbidden_name(serving: Workload | Borrower, models: Iterable[str]) -> str | None:
    """The first of its names that `--allow-model` does not allow, wherever that name came from."""
    names = serving.model, *serving.served_names
    return next((name for name in names if not _matches(name, models)), None)


def _is_allowed_location(model: str, globs: Iterable[str]) -> bool:
    """A bare `*` must not open the pod's files or the pool's buckets to a control plane."""
    return ".." not in model and _matches(model, filter(_LOCATION.match, globs))


def _matches(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(text, glob) for glob in globs)
