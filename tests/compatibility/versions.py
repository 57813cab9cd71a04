"""Runs either the released code or the present code, both with the present interpreter."""

import subprocess
import sys
from pathlib import Path

from tests.support import NAMESPACE

RELEASED_COMMIT = "ac50c106b512bbb54d2394fda1d4f86c3f129e7e"
CHECKOUT = Path(__file__).parents[2]

# This is `python -m gpupoold`, after a line that tells where the package was found.
_MAIN = """
import gpupoold, runpy
print(gpupoold.__file__, file=sys.stderr, flush=True)
runpy.run_module("gpupoold", run_name="__main__")
"""


class Version:
    def __init__(self, root):
        self.root = root

    def _python(self, script):
        prelude = f"import sys; sys.path.insert(0, {str(self.root)!r})"
        return [sys.executable, "-c", f"{prelude}\n{script}"]

    def run_python(self, script, *arguments):
        return _output([*self._python(script), *arguments])

    def run(self, *arguments):
        """Returns what a `gpupoold` command prints."""
        return self.run_python(_MAIN, *arguments)

    def render_chart(self, binaries, *flags):
        command = [binaries / "helm", "template", "gpupoold", self.root / "deploy" / "chart"]
        return _output([*command, "--namespace", NAMESPACE, *flags])

    async def start(self, starter, *flags, **options):
        """Starts a daemon of this version, as in `start(cluster.gateway, "--allow-anonymous")`."""
        daemon = await starter(*flags, program=self._python(_MAIN), **options)
        package = self.root / "gpupoold" / "__init__.py"
        assert str(package) in daemon.output.splitlines(), f"{daemon.name} runs other code"
        return daemon


def _output(command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
