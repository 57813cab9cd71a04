"""Does long pieces of work side by side, in forked processes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import contextmanager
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
    with (
        _ctrl_c_deferred() as raise_if_interrupted,
        ProcessPoolExecutor(workers, context, _follow_parent) as executor,
    ):
        try:
            futures = [executor.submit(_run, index) for index in range(len(tasks))]
            while True:
                ended, running = wait(futures, 0.1, FIRST_EXCEPTION)
                raise_if_interrupted()
                for each in ended:
                    each.result()
                if not running:
                    return [each.result() for each in futures]
                progress(sum(done) / len(tasks))
        except BaseException:
            stopped.value = 1
            raise


@contextmanager
def _ctrl_c_deferred() -> Iterator[Callable[[], None]]:
    """Yields a function that raises KeyboardInterrupt once Ctrl-C has been pressed.

    Raised at any other point, it could be dropped in a fork's hook, or leave one of the executor's
    locks held. Workers inherit the handler, so Ctrl-C does nothing in them.
    """
    pressed: list[int] = []

    def raise_if_interrupted() -> None:
        if pressed:
            raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    if previous != signal.SIG_IGN:  # as it is in a script's background job
        signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield raise_if_interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
    raise_if_interrupted()


def _follow_parent() -> None:
    """If the parent is killed, a worker must not wait for more work."""

    def end_with_it() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()


def _run(index: int) -> Any:
    return _inherited[0](index)
