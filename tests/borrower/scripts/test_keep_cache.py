"""The cache's keeper on real files, with shell commands in the place of the engine."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpupoold.borrower import scripts
from gpupoold.borrower.cache import cache_directory
from gpupoold.borrower.scripts import keep_cache

MIB = 1 << 20
FULL = 1  # a floor that no disk meets
STAY = "echo started; read line"


class Shelf:
    def __init__(self, root):
        self.root = root
        self.children = []

    def path(self, model):
        return self.root / cache_directory(model)

    def put(self, model, mib, used_at):
        """Laid out as Hugging Face does it: the weights in a blob, and a link to that."""
        home = self.path(model)
        (home / "snapshots").mkdir(parents=True)
        (home / "blob").write_bytes(os.urandom(mib * MIB))
        (home / "snapshots" / "weights").symlink_to("../blob")
        self.mark(model, used_at)
        return home

    def mark(self, model, used_at):
        lock = Path(f"{self.path(model)}.lock")
        lock.touch()
        os.utime(lock, (used_at, used_at))

    def models(self):
        return sorted(each.name[:-17] for each in self.root.iterdir() if each.is_dir())

    def start(self, model, engine, mib=0, floor=0):
        limits = (str(self.path(model)), str(int(mib * MIB)), str(floor))
        _, *arguments = scripts.command("keep_cache", *limits, "sh", "-c", engine)
        child = subprocess.Popen(
            [sys.executable, *arguments],
            env={**os.environ, "HF_HOME": limits[0]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.children.append(child)
        return child

    def run(self, model, **limits):
        child = self.start(model, "true", **limits)
        assert child.wait() == 0, child.stdout.read()


def until(child, words):
    assert any(words in line for line in child.stdout), f"it ended before saying {words!r}"


def download(mib):
    return f'head -c {mib * MIB} /dev/urandom > "$HF_HOME/blob.incomplete"; {STAY}'


@pytest.fixture
def shelf(tmp_path):
    (tmp_path / "cache").mkdir()
    shelf = Shelf(tmp_path / "cache")
    yield shelf
    for child in shelf.children:
        child.communicate()  # closes its input, which ends the engine


def test_the_least_recently_used_models_go_until_the_rest_fit(shelf):
    for used_at, model in enumerate(["own", "reused", "old", "older-name", "recent"]):
        shelf.put(model, 1, used_at)
    shelf.run("reused")
    shelf.run("own", mib=3.5)
    assert shelf.models() == ["own", "recent", "reused"]


def test_a_disk_below_its_floor_loses_every_unused_model_and_a_warm_engine_still_starts(shelf):
    shelf.put("unused", 1, 9)
    shelf.put("own", 2, 1)
    shelf.run("own", floor=FULL)
    assert shelf.models() == ["own"]


def test_a_model_stays_while_any_engine_uses_it_and_not_once_the_last_was_killed(shelf):
    shelf.put("busy", 1, 1)
    users = [shelf.start("busy", STAY) for _ in range(2)]
    for user in users:
        until(user, "started")
    for user in users:
        shelf.run("own", floor=FULL)
        assert shelf.models() == ["busy", "own"]
        os.killpg(user.pid, signal.SIGKILL)
        user.wait()
    shelf.run("own", floor=FULL)
    assert shelf.models() == ["own"]


def test_links_are_neither_followed_nor_counted_twice(shelf, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_bytes(os.urandom(4 * MIB))
    home = shelf.put("linked", 1, 2)
    (home / "to-file").symlink_to(outside / "precious")
    (home / "to-folder").symlink_to(outside)
    (home / "dangling").symlink_to("nowhere")
    (home / "loop").symlink_to(home)
    (home / "twin").hardlink_to(home / "blob")
    shelf.path("alias").symlink_to(outside)
    shelf.mark("alias", 1)

    shelf.run("own", mib=1.5)
    assert shelf.models() == ["alias", "linked", "own"]
    shelf.run("own", floor=FULL)
    assert shelf.models() == ["own"]
    assert (outside / "precious").stat().st_size == 4 * MIB


def test_what_is_not_ours_is_left_alone(shelf):
    theirs = [shelf.root / "datasets" / "train", shelf.root / "datasets.lock"]
    theirs[0].parent.mkdir()
    for file in theirs:
        file.write_text("theirs")
    shelf.run("own", floor=FULL)
    assert [file.read_text() for file in theirs] == ["theirs", "theirs"]


def test_borrowers_that_start_together_prune_no_more_than_one_would(shelf):
    for used_at in range(6):
        shelf.put(f"model{used_at}", 1, used_at)
    children = [shelf.start("own", "true", mib=2.5) for _ in range(6)]
    assert [child.wait() for child in children] == [0] * 6
    assert shelf.models() == ["model4", "model5", "own"]


def test_room_is_made_for_a_download_as_it_grows(shelf):
    shelf.put("old", 2, 1)
    shelf.put("recent", 2, 2)
    child = shelf.start("own", download(3), mib=5.5)
    until(child, "pruned old")
    child.communicate("done\n")
    assert (child.returncode, shelf.models()) == (0, ["own", "recent"])


@pytest.mark.parametrize(
    ("limits", "cause"), [({"mib": 2}, "cache.capacity (2Mi)"), ({"floor": FULL}, "disk is free")]
)
def test_a_download_with_no_room_is_stopped_and_removed(shelf, limits, cause):
    child = shelf.start("own", download(3), **limits)
    assert child.wait() == 1
    last_line = child.communicate()[0].splitlines()[-1]
    assert last_line.startswith("the model cache has no room") and cause in last_line
    assert shelf.models() == []


def compile_(mib):
    folder = '"$HF_HOME/compiled"'
    return f"mkdir -p {folder}; head -c {mib * MIB} /dev/urandom > {folder}/kernel.so"


def test_a_compile_cache_that_grows_past_every_limit_stops_no_engine(shelf):
    home = shelf.put("own", 1, 1)
    # The lock's time is set at each check, so a second change means that one check saw it all.
    checked = 'touch -d @1 "$HF_HOME.lock"; while [ "$HF_HOME/blob" -nt "$HF_HOME.lock" ]; do'
    wait = f"{checked} sleep 0.05; done"
    child = shelf.start("own", f"{compile_(3)}; {wait}; {wait}", mib=2, floor=FULL)
    assert child.wait() == 0, child.stdout.read()
    assert (home / "blob").exists() and (home / "compiled" / "kernel.so").exists()


def test_compile_caches_cost_no_model_its_place_and_are_pruned_with_their_own(shelf):
    for used_at, model in enumerate(["old", "recent"]):
        shelf.put(model, 1, used_at)
        assert shelf.start(model, compile_(3)).wait() == 0
    shelf.run("own", mib=2.5)
    assert shelf.models() == ["old", "own", "recent"]
    shelf.run("own", mib=1.5)
    assert shelf.models() == ["own", "recent"]


def test_a_short_disk_loses_compile_caches_before_any_model(shelf, monkeypatch):
    home = shelf.put("other", 1, 1)
    (home / "compiled").mkdir()
    monkeypatch.setattr(keep_cache.Cache, "disk_is_short", lambda _: (home / "compiled").exists())
    cache = keep_cache.Cache(shelf.path("own"), 0, FULL)
    with cache.lock:
        assert cache.prune() == ""
    assert (home / "blob").exists()


@pytest.mark.parametrize(("size", "kept"), [(1, True), (3, False)])
def test_a_start_drops_a_compile_cache_that_has_grown_too_large(shelf, monkeypatch, size, kept):
    assert shelf.start("own", compile_(size)).wait() == 0
    monkeypatch.setattr(keep_cache, "MOST_COMPILED", 2 * MIB)
    keep_cache.Cache(shelf.path("own"), 0, 0).lock.close()
    assert (shelf.path("own") / "compiled").exists() == kept


def test_a_crash_drops_the_compile_cache_unless_another_engine_uses_it(shelf, monkeypatch):
    home = shelf.put("own", 1, 1)
    monkeypatch.setenv("VLLM_CACHE_ROOT", f"{home}/compiled/card/vllm")
    other = shelf.start("own", f"{compile_(1)}; {STAY}")
    until(other, "started")
    assert shelf.start("own", "exit 3").wait() == 3
    other.terminate()  # a drain is no crash, whatever the exit code
    assert other.wait() == 143
    assert (home / "compiled").exists()
    assert shelf.start("own", "exit 3").wait() == 3
    assert sorted(each.name for each in home.iterdir()) == ["blob", "snapshots"]


def test_a_failure_of_what_was_not_given_the_compile_cache_leaves_it(shelf):
    home = shelf.put("own", 1, 1)
    assert shelf.start("own", f"{compile_(1)}; exit 1").wait() == 1
    assert (home / "compiled").exists()


def test_what_a_stopped_download_left_goes_once_nobody_can_be_writing_it(shelf):
    blobs = shelf.put("own", 1, 1) / "hub" / "models--org--own" / "blobs"
    blobs.mkdir(parents=True)
    writer = shelf.start("own", STAY)
    until(writer, "started")
    names = ["abc", "abc.0123abcd.incomplete", "abc.incomplete"]  # the last can be resumed
    for name in names:
        (blobs / name).touch()
    shelf.run("own")
    assert sorted(each.name for each in blobs.iterdir()) == names
    writer.communicate("done\n")
    shelf.run("own")
    assert sorted(each.name for each in blobs.iterdir()) == ["abc", "abc.incomplete"]


def test_the_engine_gets_sigterm_and_its_exit_code_is_kept(shelf):
    child = shelf.start("own", "trap 'exit 7' TERM; echo started; while :; do sleep 0.05; done")
    until(child, "started")
    child.terminate()
    assert child.wait() == 7


def test_a_cache_that_cannot_be_used_ends_with_one_line(shelf):
    shelf.root.rmdir()
    (line,) = shelf.start("own", "true").stdout
    assert line.startswith("cannot start the engine on the model cache")
