"""Finds the Kubernetes programs, and fetches them once if the user has named no folder."""

import asyncio
import fcntl
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from gpupoold.settings.errors import UserError

VARIABLE = "GPUPOOLD_SANDBOX_BIN"
KUBERNETES = "1.34"
_NEEDED = ("etcd", "kube-apiserver", "kube-scheduler")
_PACKAGES = (
    f"kubernetes-server {KUBERNETES}.*",
    f"kubernetes-client {KUBERNETES}.*",
    "kubernetes-helm",
    "etcd >=3.4.16",
)
_ADVICE = f"name a folder that holds {', '.join(_NEEDED)} with --bin-dir or {VARIABLE}"


async def find_binaries(folder: Path | None = None) -> Path:
    """The folder of the control plane's programs. One that we fetched has kubectl and helm too."""
    if named := folder or os.environ.get(VARIABLE):
        return _checked(Path(named))
    return await fetched(f"kubernetes-{KUBERNETES}", _PACKAGES)


async def fetched(name: str, packages: Sequence[str]) -> Path:
    """The folder of these conda-forge packages' programs, which are cached under `name`."""
    cache = _cache()
    prefix = cache / name
    complete = prefix / ".complete"  # an interrupted fetch leaves programs, but not this
    try:
        if not complete.exists():
            async with _locked(cache):
                if not complete.exists():
                    await _fetch(prefix, cache / "downloads", packages)
                    complete.touch()
    except OSError as error:
        raise UserError(f"cannot write to {cache}: {error.strerror}; set XDG_CACHE_HOME") from None
    return prefix / "bin"


def _checked(folder: Path) -> Path:
    if missing := [name for name in _NEEDED if not os.access(folder / name, os.X_OK)]:
        raise UserError(f"{folder} has no {', '.join(missing)}; {_ADVICE}")
    return folder.absolute()


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpupoold").absolute()


@asynccontextmanager
async def _locked(folder: Path) -> AsyncIterator[None]:
    os.makedirs(folder, exist_ok=True)  # noqa: PTH103
    with (folder / "lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.2)
        yield


async def _fetch(prefix: Path, downloads: Path, packages: Sequence[str]) -> None:
    try:
        import rattler
    except ImportError:
        raise UserError(
            f"the sandbox fetches Kubernetes with py-rattler: pip install py-rattler, or {_ADVICE}"
        ) from None
    print(f"Fetching {prefix.name} from conda-forge into {prefix}", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=True),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads, show_progress=True)
    except Exception as error:  # rattler's errors have no common base
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"cannot fetch {prefix.name}: {cause}; try again, or {_ADVICE}") from None
