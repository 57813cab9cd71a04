"""The child process of a `Worker`. It imports little, to stay small and start quickly."""

import gc
import pickle
import sys
from contextlib import suppress


def _answer() -> None:
    function, data = pickle.load(sys.stdin.buffer)
    try:
        pickle.dump(function(data), sys.stdout.buffer)
    except Exception as error:
        pickle.dump(error, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    gc.disable()  # JSON has no cycles, and searching it for them takes longer than decoding it
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the gateway has gone
        while True:
            _answer()
            gc.collect(0)
