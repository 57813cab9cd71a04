"""Installs vLLM for the CPU, once, into an environment of its own in the user's cache."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
VENV = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpupoold/engine/vllm"
_REQUIREMENTS = HERE / "vllm-requirements.txt"
_TORCH = "torch==2.13.0"  # any build will do, and pip prefers one for the CPU if it knows of one


def install() -> None:
    installed, wanted = VENV / "installed", _TORCH + "\n" + _REQUIREMENTS.read_text()
    if installed.exists() and installed.read_text() == wanted:
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
    _pip("install", "--no-compile", _TORCH)
    _pip("install", "--no-compile", "--no-deps", "--requirement", _REQUIREMENTS)
    _pip("uninstall", "--yes", "triton")  # CUDA builds of PyTorch bring it, and vLLM would use it
    installed.write_text(wanted)


def _pip(*arguments: str | Path) -> None:
    subprocess.run([VENV / "bin/python", "-m", "pip", "-qq", *arguments], check=True)
