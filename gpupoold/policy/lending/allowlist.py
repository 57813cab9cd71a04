"""Decides which of a control plane's workloads this cluster will run."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import attrs

from gpupoold.api.resources.workload import RESTRICTED_FIELDS, WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure
from gpupoold.api.schema.fields import camel_case
from gpupoold.api.sync import MAX_REASON, NAME, NAME_RULE, Entry

# A Hugging Face repository: never a flag, a path or a URL, whatever --allow-model says.
_MODEL = re.compile(r"(?!.*\.\.)\w[-.\w]{0,95}(/\w[-.\w]{0,95})?", re.ASCII)
# The kubelet expands $(HF_TOKEN) in a value, and the engine's parser may read @FILE.
_INDIRECT = re.compile(r"^@|\$\(|[\x00-\x1f]")


@attrs.frozen
class RemoteSettings:
    """What a control plane may set beyond the model. Each is a list of globs."""

    allow_images: tuple[str, ...] = ()
    allow_args: tuple[str, ...] = ()  # of `--flag`, or of `--flag=value`
    allow_env: tuple[str, ...] = ()  # of names
    allow_profiles: tuple[str, ...] = ("*",)  # the cluster's own administrator wrote them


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
        match entry:  # an older hub lowers the floor to the share, even when that is none
            case {"replicas": 0, "autoscaling": {"minReplicas": 0, **rest}}:
                entry = {**entry, "autoscaling": rest}
        try:
            spec = structure(entry, WorkloadSpec, ignore_unknown=True)
        except Invalid as error:
            return str(error)
        return next(self._objections(spec), spec)

    def _objections(self, spec: WorkloadSpec) -> Iterator[str]:
        allow = self.settings
        unchecked = {name: getattr(spec, name) for name in RESTRICTED_FIELDS}
        if not (model := unchecked.pop("model")):  # a profile's model would slip past the list
            yield "model: is required"
        elif not _MODEL.fullmatch(model):
            yield f"model: {model!r} is not a repository name such as Qwen/Qwen3-8B"
        elif not _matches(model, self.models):
            yield f"model: {model} is not allowed by --allow-model"
        if (image := unchecked.pop("image")) and not _matches(image, allow.allow_images):
            yield f"image: {image!r} is not allowed by operator.remote.allowImages"
        if (profile := unchecked.pop("profile")) and not _matches(profile, allow.allow_profiles):
            yield f"profile: {profile!r} is not allowed by operator.remote.allowProfiles"
        for argument in _joined(unchecked.pop("args") or ()):
            flag, _, value = argument.partition("=")
            if not flag.startswith("-") or _INDIRECT.search(flag) or _INDIRECT.search(value):
                yield "args: must be flags with literal values"
            elif not (_matches(flag, allow.allow_args) or _matches(argument, allow.allow_args)):
                yield f"args: {flag!r} is not allowed by operator.remote.allowArgs"
        for variable in unchecked.pop("env") or ():
            if not _matches(variable.name, allow.allow_env):
                yield f"env: {variable.name!r} is not allowed by operator.remote.allowEnv"
            elif _INDIRECT.search(variable.value):
                yield f"env: {variable.name!r} must have a literal value"
        for name, value in unchecked.items():
            if value is not None:
                yield f"{camel_case(name)}: may not be set by a control plane"


def _matches(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(text, glob) for glob in globs)


def _joined(arguments: Iterable[str]) -> list[str]:
    """Spells `--flag value` as `--flag=value`, so that one glob covers both."""
    joined: list[str] = []
    for argument in arguments:
        if joined and "=" not in joined[-1] and not argument.startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
