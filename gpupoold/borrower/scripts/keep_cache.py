"""Runs the engine, and keeps the model cache within its limits for as long as it runs.

Arguments: DIRECTORY CAPACITY FLOOR COMMAND... (bytes, 0 for no limit; share of the disk kept free)

Beside each model's directory is a lock file. Every engine that uses the model holds it shared,
which the kernel undoes however the engine ends, and its time says when the model was last used.
Lock files are never removed, so two processes cannot hold different files of one name.

A model's compile caches count towards no capacity and are no download, so they never cost an engine
its life or a model its place. They are the first to go when the disk is short.
"""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LOCK = re.compile(r"[\w.-]+-[0-9a-f]{16}\.lock")
TICK = 0.5  # seconds: a fast download gains a few GB on us, far less than the floor
GROWTH = 1 << 20  # less than this is an engine's bookkeeping, not a download
COMPILED = "compiled"  # in a model's directory
MOST_COMPILED = 10 << 30  # every new image and every change of flags adds to it


def usage(directory: Path) -> dict[int, int]:
    """Bytes on disk by inode, so that hard links count once. No link is followed."""
    found = {}
    for parent, folders, names in () if directory.is_symlink() else os.walk(directory):
        if Path(parent) == directory and COMPILED in folders:
            folders.remove(COMPILED)
        for name in names:
            with suppress(FileNotFoundError):  # a download renames its files
                file = Path(parent, name).lstat()
                found[file.st_ino] = file.st_blocks * 512
    return found


def remove(directory: Path) -> None:
    if directory.is_symlink():
        directory.unlink()
    shutil.rmtree(directory, ignore_errors=True)


def remove_compiled(model: Path) -> None:
    if not model.is_symlink():
        remove(model / COMPILED)


def tidy(model: Path) -> None:
    if sum(usage(model / COMPILED).values()) > MOST_COMPILED:
        remove_compiled(model)
    # Only the process that began a download with such a name would have finished it.
    for part in () if model.is_symlink() else model.glob("hub/*/blobs/*.????????.incomplete"):
        part.unlink()


def unless_used(model: Path, change: Callable[[Path], None]) -> bool:
    with Path(f"{model}.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        change(model)
        return True


class Cache:
    def __init__(self, own: Path, capacity: int, floor: float) -> None:
        self.own, self.capacity, self.floor = own, capacity, floor
        unless_used(own, tidy)
        self.lock = Path(f"{own}.lock").open("a+")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_SH)
        own.mkdir(exist_ok=True)
        self.size = sum(usage(own).values())

    def disk_is_short(self) -> bool:
        disk = shutil.disk_usage(self.own)
        return disk.free < self.floor * disk.total

    def prune(self) -> str:
        """Removes unused models, least recently used first. Returns the limit still exceeded."""
        root = self.own.parent
        # One at a time, or each would take a model that the other is removing for one in use.
        with (root / "prune.lock").open("a+") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            locks = [each for each in root.iterdir() if LOCK.fullmatch(each.name)]
            locks.sort(key=lambda each: each.lstat().st_mtime)
            models = {each.with_suffix(""): usage(each.with_suffix("")) for each in locks}
            for model in models:
                if (model / COMPILED).exists() and self.disk_is_short():
                    unless_used(model, remove_compiled)
            for model in list(models):
                if not self.exceeded(models):
                    break
                if model != self.own and os.path.lexists(model) and unless_used(model, remove):
                    print(f"gpupoold: pruned {model.name} from the model cache", flush=True)
                    models[model] = usage(model)
            return self.exceeded(models)

    def exceeded(self, models: dict[Path, dict[int, int]]) -> str:
        sizes = {inode: size for files in models.values() for inode, size in files.items()}
        if 0 < self.capacity < sum(sizes.values()):
            return f"the models in use need more than cache.capacity ({self.capacity >> 20}Mi)"
        return f"less than {self.floor:.0%} of its disk is free" if self.disk_is_short() else ""

    def check(self) -> str:
        """Makes room for a download as it grows. Returns why it must stop, if it must."""
        os.utime(self.lock.fileno())
        size = sum(usage(self.own).values())
        growing = size >= self.size + GROWTH
        if growing or size < self.size:
            self.size = size
        exceeded = self.prune() if growing or self.disk_is_short() else ""
        return exceeded if growing else ""


def main(own: Path, capacity: int, floor: float, command: list[str]) -> int | str:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 would ignore it
    cache = Cache(own, capacity, floor)
    os.utime(cache.lock.fileno())
    cache.prune()
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    engine = subprocess.Popen(command)

    def stop(number: int, _: object) -> None:
        stopped.append(number)
        engine.terminate()

    signal.signal(signal.SIGTERM, stop)
    if stopped:
        engine.terminate()
    trouble = []

    def guard() -> None:
        try:
            while not (why := cache.check()):
                time.sleep(TICK)
        except OSError as error:
            why = str(error)
        trouble.append(why)
        engine.kill()

    # A thread, so that a long prune never delays our exit, and with it a tenant.
    threading.Thread(target=guard, daemon=True).start()
    code = engine.wait()
    fcntl.flock(cache.lock, fcntl.LOCK_UN)
    if not trouble:
        given = any(each.startswith(f"{own / COMPILED}/") for each in os.environ.values())
        if code and given and not stopped:  # or a file left half written fails every start
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
            unless_used(own, remove_compiled)
        return code if code >= 0 else 128 - code
    unless_used(own, remove)
    return f"the model cache has no room for this model: {trouble[0]}"


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]))
    except OSError as error:
        sys.exit(f"cannot start the engine on the model cache: {error}")
