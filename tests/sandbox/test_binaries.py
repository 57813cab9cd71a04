"""Where the Kubernetes programs come from."""

import asyncio
import sys

import pytest

from gpupoold.sandbox import binaries as module
from gpupoold.sandbox.binaries import VARIABLE, find_binaries
from gpupoold.settings.errors import UserError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


async def test_a_named_folder_must_hold_every_program(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    (tmp_path / "etcd").touch(mode=0o755)
    with pytest.raises(UserError, match="has no kube-apiserver, kube-scheduler; "):
        await find_binaries()
    for name in ("kube-apiserver", "kube-scheduler"):
        (tmp_path / name).touch(mode=0o755)
    assert await find_binaries() == tmp_path


async def test_callers_share_one_fetch_and_an_interrupted_one_does_not_count(monkeypatch):
    fetches = []

    async def fetch(prefix, *_):
        fetches.append(prefix)
        (prefix / "bin").mkdir(parents=True, exist_ok=True)
        await asyncio.sleep(0)
        if len(fetches) == 1:
            raise UserError("the network went")

    monkeypatch.setattr(module, "_fetch", fetch)
    with pytest.raises(UserError):
        await find_binaries()
    folders = await asyncio.gather(*(find_binaries() for _ in range(3)))
    assert len(fetches) == 2
    assert set(folders) == {fetches[0] / "bin"}


async def test_without_the_extra_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(UserError, match=r"^.*pip install py-rattler.*--bin-dir.*$"):
        await find_binaries()


async def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "gpupoold").touch()
    with pytest.raises(UserError, match=r"cannot write to .*gpupoold: .*XDG_CACHE_HOME"):
        await find_binaries()
