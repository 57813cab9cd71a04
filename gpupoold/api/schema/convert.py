"""Turns camelCase JSON into attrs classes and back, checking all that their fields declare."""

import difflib
import enum
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from types import GenericAlias
from typing import Annotated, Any, Literal, TypeVar

import attrs
import cattrs
from cattrs.cols import list_structure_factory
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

from gpupoold.api import Json
from gpupoold.api.schema import checks
from gpupoold.api.schema.checks import Wrong
from gpupoold.api.schema.fields import Strict, members, unwrap
from gpupoold.settings.errors import UserError
from gpupoold.settings.overlay import Overlay

T = TypeVar("T")
Hook = Callable[[Any, Any], Any]

_MAX_NAMED = 20  # the text goes into a status, an Event or one line of a log


@attrs.frozen
class Problem:
    field: str  # such as spec.schedule.windows[0].start
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class Invalid(ValueError):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(_in_one_line([str(problem) for problem in problems]))
        self.problems = problems


def structure(data: Any, cls: type[T], *, where: str = "", ignore_unknown: bool = False) -> T:
    """Raises `Invalid`, naming each field at fault by its path from `where`. Null means unset."""
    try:
        return _reader(ignore_unknown).structure(data, cls)
    except (ValueError, ExceptionGroup) as error:
        raise Invalid(list(_problems(error, where))) from None


def unstructure(value: Any) -> Any:
    return _writer().unstructure(value)


def merge_patch(base: Mapping[str, Any], patch: Mapping[str, Any]) -> Json:
    """Maps are merged, None removes, and anything else replaces."""
    result = dict(base)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merge_patch(result.get(key, {}), value)
        else:
            result[key] = value
    return result


def read_settings(overlay: Overlay, section: str, cls: type[T]) -> T:
    try:
        return structure(overlay.section(section), cls, where=section)
    except Invalid as error:
        by_file: dict[str, list[str]] = {}
        for problem in error.problems:
            by_file.setdefault(overlay.source(problem.field), []).append(str(problem))
        parts = (f"{file}: {_in_one_line(problems)}" for file, problems in by_file.items())
        raise UserError("; ".join(parts)) from None


def _in_one_line(problems: list[str]) -> str:
    more = len(problems) - _MAX_NAMED
    return "; ".join(problems[:_MAX_NAMED]) + (f"; and {more} more" if more > 0 else "")


@cache
def _reader(ignore_unknown: bool) -> cattrs.Converter:
    converter = cattrs.Converter()
    for kind in (str, int, float, bool):
        converter.register_structure_hook(kind, checks.of_kind)
    converter.register_structure_hook(enum.StrEnum, checks.one_of)
    converter.register_structure_hook_func(
        _origin_in(Literal), lambda value, type_: checks.one_of(value, typing.get_args(type_))
    )
    register = converter.register_structure_hook_factory
    register(attrs.has, lambda cls: _class_reader(cls, converter, ignore_unknown))
    # cattrs would take any iterable for a list, and so read a string as its letters.
    register(_origin_in(tuple, list, dict, Mapping), _collection_reader)
    register(_origin_in(Annotated), _field_reader)
    return converter


def _origin_in(*origins: Any) -> Callable[[Any], bool]:
    return lambda type_: typing.get_origin(type_) in origins


def _set_members(value: Any) -> Json:
    return {key: item for key, item in checks.of_kind(value, dict).items() if item is not None}


def _renames(cls: type) -> Json:
    return {member.attribute: cattrs.override(rename=member.name) for member in members(cls)}


def _class_reader(cls: type, converter: cattrs.Converter, ignore_unknown: bool) -> Hook:
    build: Hook = make_dict_structure_fn(cls, converter, **_renames(cls))
    known = tuple(member.name for member in members(cls))
    strict, refused = issubclass(cls, Strict), getattr(cls, "REFUSED", {})

    def read(value: Any, _: Any) -> Any:
        data = _set_members(value)
        errors: list[Exception] = []
        if strict or not ignore_unknown:
            # A pod's spec that a tool has printed has such as `creationTimestamp: null`.
            unknown = [key for key in (data if strict else value) if key not in known]
            hinted = known if len(unknown) <= _MAX_NAMED else ()  # a hint is slow to find
            errors += [
                Wrong(refused[key][1], key) if key in refused else _unknown(key[:64], hinted)
                for key in unknown
            ]
        try:
            built = build(data, cls)
            if not (strict and errors):  # a rule would miss the field that was refused
                checks.check_rules(data, getattr(cls, "RULES", ()))
        except ExceptionGroup as error:
            errors.append(error)
        if errors:
            raise ExceptionGroup("wrong fields", errors)
        return built

    return read


def _unknown(key: str, known: tuple[str, ...]) -> Wrong:
    return Wrong(f"unknown field{did_you_mean(key, known)}", checks.as_member(key))


@lru_cache(maxsize=1024)  # an alias repeats one mistake many times
def did_you_mean(key: str, known: tuple[str, ...]) -> str:
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(key.lower(), by_lower, n=1, cutoff=0.7)
    return f" (did you mean {by_lower[near[0]]}?)" if near else ""


def _collection_reader(type_: Any, converter: cattrs.Converter) -> Hook:
    origin, arguments = typing.get_origin(type_), typing.get_args(type_)
    if origin in (dict, Mapping):
        read_map = converter.gen_structure_mapping(GenericAlias(dict, arguments))
        return lambda value, _: read_map(_set_members(value), type_)
    items: Any = GenericAlias(list, arguments[0])
    read_list = list_structure_factory(items, converter)
    return lambda value, _: origin(read_list(checks.of_kind(value, list), type_))


def _field_reader(annotation: Any, converter: cattrs.Converter) -> Hook:
    base, field = unwrap(annotation)

    def read(value: Any, _: Any) -> Any:
        if field.secret and not isinstance(value, str):
            raise Wrong("must be a string: put it in quotes")
        if field.unit:
            built = checks.in_unit(value, field)
        else:
            if isinstance(value, str if base is str else list | dict):
                checks.check_form(value, field)  # first, to refuse a huge value without reading it
            built = converter.structure(value, base)
            if base in (int, float):
                checks.check_range(value, field)
            if field.unique:
                checks.check_unique(value, field.unique)
        checks.check_rules(
            _set_members(value) if isinstance(value, dict) else value, field.rules or ()
        )
        return built

    return read


def _problems(error: BaseException, path: str) -> Iterator[Problem]:
    if isinstance(error, cattrs.ClassValidationError):
        names = {member.attribute: member.name for member in members(error.cl)}
        in_members, in_whole = error.group_exceptions()
        for cause, member in in_members:
            yield from _problems(cause, _join(path, names[member.name]))
        for cause in in_whole:
            yield from _problems(cause, path)
    elif isinstance(error, cattrs.IterableValidationError):
        for cause, item in error.group_exceptions()[0]:
            if isinstance(item.index, str):
                yield from _problems(cause, _join(path, checks.as_member(item.index)))
            else:
                yield from _problems(cause, f"{path}[{item.index}]")
    elif isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _problems(inner, path)
    elif isinstance(error, KeyError):
        yield Problem(path, "is required")
    else:
        member_name = error.member if isinstance(error, Wrong) else ""
        yield Problem(_join(path, member_name), str(error.args[0] if error.args else error))


def _join(path: str, member: str) -> str:
    return f"{path}.{member}" if path and member else path or member


@cache
def _writer() -> cattrs.Converter:
    converter = cattrs.Converter(unstruct_collection_overrides={tuple: list})

    def class_writer(cls: type) -> Callable[[Any], Any]:
        write: Callable[[Any], Any] = make_dict_unstructure_fn(cls, converter, **_renames(cls))
        return lambda value: _set_members(write(value))

    def field_writer(annotation: Any) -> Callable[[Any], Any]:
        base, field = unwrap(annotation)
        write = field.unit.format if field.unit else converter.get_unstructure_hook(base)
        return lambda value: None if value is None else write(value)

    converter.register_unstructure_hook(enum.StrEnum, str)
    converter.register_unstructure_hook_factory(attrs.has, class_writer)
    converter.register_unstructure_hook_factory(_origin_in(Annotated), field_writer)
    return converter
