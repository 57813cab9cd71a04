"""Programs that run inside a borrower, passed to the engine image's `python3 -c`.

They use only the standard library, and nothing newer than Python 3.10. `fetch_weights` alone
loads a package of the image.
"""

from functools import cache
from importlib.resources import files


def command(script: str, *arguments: str) -> list[str]:
    # Without -I and -S, Python would first load the image's site packages, which takes seconds.
    return ["python3", "-I", "-S", "-c", _source(script), *arguments]


@cache
def _source(script: str) -> str:
    return files(__name__).joinpath(f"{script}.py").read_text()
