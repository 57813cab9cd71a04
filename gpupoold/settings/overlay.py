"""The files of `--config-dir`, applied over each other in alphabetical order."""

import asyncio
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import structlog

from gpupoold.settings.errors import UserError
from gpupoold.settings.files import read_documents
from gpupoold.settings.watch import watch_files

log = structlog.get_logger(__name__)

SECTIONS = ("operator", "gateway", "hub")

_MAX_FIELD = 256  # of a dotted path; one long key would be kept again for every key below it
_LAST_STEP = re.compile(r"(\.[^.\[]*|\[[^\[]*|^[^.\[]*)$")


@attrs.frozen
class Overlay:
    directory: Path | None = None
    values: Mapping[str, dict[str, Any]] = attrs.field(factory=dict)
    sources: Mapping[str, str] = attrs.field(factory=dict)  # the last file to touch each key
    stamp: object = attrs.field(default=None, eq=False)  # changes when the files do

    def section(self, key: str) -> dict[str, Any]:
        return self.values.get(key, {})

    def source(self, field: str) -> str:
        """The file that set a dotted field, or if none did, the block that it belongs in."""
        field = field[:_MAX_FIELD]
        while field and field not in self.sources:
            field = _LAST_STEP.sub("", field, count=1)
        return self.sources.get(field, str(self.directory or "--config-dir"))


def load_overlay(directory: Path | None) -> Overlay:
    if directory is None:
        return Overlay()
    stamp = _stamp(directory)
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for path in _entries(directory):
        if path.suffix == ".yaml":
            log.info("applying overlay", file=str(path))
            for document in read_documents(path):
                _merge(values, _sections(document, path), "", str(path), sources)
        elif path.suffix.lower() in (".yml", ".yaml"):
            log.warning("ignoring a file whose name does not end in .yaml", file=str(path))
    return Overlay(directory, values, sources, stamp)


async def watch_overlay(
    overlay: Overlay,
    apply: Callable[[Overlay], None],
    on_problem: Callable[[str], None],
    interval: float = 1,
) -> None:
    """Calls `apply` on each change, and then `on_problem` with the error's text or with ""."""
    assert overlay.directory
    read = partial(_stamp, overlay.directory)

    async def reload(stamp: object) -> None:
        nonlocal overlay
        try:
            changed = await asyncio.to_thread(load_overlay, overlay.directory)
            if await asyncio.to_thread(read) != stamp:
                return  # the files changed again while we read them
            if changed != overlay:
                apply(changed)
                overlay = changed
            on_problem("")
        except UserError as error:
            on_problem(str(error))
            raise

    await watch_files(read, overlay.stamp, reload, "keeping the last good settings", interval)


def _entries(directory: Path) -> list[Path]:
    """Skips hidden files, which belong to an editor or to a ConfigMap's mount."""
    try:
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UserError(f"{directory}: cannot be read: {error.strerror}") from None


def _stamp(directory: Path) -> object:
    try:
        files = [(path, path.stat()) for path in _entries(directory) if path.suffix == ".yaml"]
    except (OSError, UserError) as error:
        return str(error)
    return [(path, info.st_ino, info.st_size, info.st_ctime_ns) for path, info in files]


def _sections(document: Any, path: Path) -> dict[str, Any]:
    expected = f"the top-level keys are {', '.join(SECTIONS)}"
    if not isinstance(document, dict):
        raise UserError(f"{path}: must hold a map: {expected}")
    for key, section in document.items():
        if key not in SECTIONS:
            raise UserError(f"{path}: unknown key {key[:64]!r}: {expected}")
        if not isinstance(section, dict | None):
            raise UserError(f"{path}: {key}: must be a map")
    return {key: section for key, section in document.items() if section}


def _merge(
    into: dict[str, Any], layer: dict[str, Any], prefix: str, file: str, sources: dict[str, str]
) -> None:
    """Maps are merged, anything else is replaced, and null brings back the default."""
    for key, value in layer.items():
        field = (prefix + key)[:_MAX_FIELD]
        if key in into and not (isinstance(value, dict) and isinstance(into[key], dict)):
            log.warning("a key is set twice", key=field, first=sources[field], winner=file)
            del into[key]
        sources[field] = file
        if isinstance(value, dict):
            _merge(into.setdefault(key, {}), value, f"{field}.", file, sources)
        elif value is not None:
            into[key] = value
