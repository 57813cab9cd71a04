"""Does long pieces of work side by side, in forked processes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
Progress = Callable[[float], None]  # is told the fraction done

_MOST = 4  # each comes to hold a copy of what it reads
_inherited: list[Callable[[int], Any]] = []  # by the workers, which spares pickling the work


def side_by_side(tasks: Sequence[Callable[[Progress], T]], progress: Progress) -> list[T]:
    """A task must report its progress often, for that is when it can be stopped."""
    context = multiprocessing.get_context("fork")
    done, stopped = context.RawArray("d", len(tasks)), context.RawValue("b")

    def run(index: int) -> T:
        def report(fraction: float) -> None:
            done[index] = fraction
            if stopped.value:
                os._exit(1)

        return tasks[index](report)

    _inherited[:] = [run]
    gc.freeze()  # or a collection would copy every page that they share
    workers = min(len(tasks), os.cpu_count() or 1, _MOST)
    with ProcessPoolExecutor(workers, context, _follow_parent) as executor:
        try:
            futures = [executor.submit(_run, index) for index in range(len(tasks))]
            while True:
                ended, running = wait(futures, 0.1, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
                if not running:
                    return [each.result() for each in futures]
                progress(sum(done) / len(tasks))
        except BaseException:
            stopped.value = 1
            raise


def _follow_parent() -> None:
    """The parent hears Ctrl-C for all. If it is killed, a worker must not wait for more work."""

    def end_with_it() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()


def _run(index: int) -> Any:
    return _inherited[0](index)
