"""Runs the tests of this folder at length under atheris, which is guided by coverage.

    python -m tests.fuzz [--seconds N] [PART OF A NAME ...]
    python -m tests.fuzz --replay .fuzz/TEST-crash-HASH

Each runs in a process of its own, under a cap on memory and on the time for one input. The inputs
that reached new code are kept in .fuzz/, and the next run goes on from them.
"""

import argparse
import importlib
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import hypothesis

_MEMORY_MB, _SECONDS_AN_INPUT = 1024, 10
_KEPT = Path(".fuzz")


def _targets():
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        module = importlib.import_module(f"tests.fuzz.{path.stem}")
        for name, test in vars(module).items():
            if hasattr(test, "hypothesis"):
                yield f"{path.stem}.{name}"


def _test(target):
    module, name = target.split(".")
    return getattr(importlib.import_module(f"tests.fuzz.{module}"), name)


def _replay(finding):
    hypothesis.settings.register_profile("shown", verbosity=hypothesis.Verbosity.verbose)
    hypothesis.settings.load_profile("shown")  # which prints the arguments
    _test(finding.name.partition("-")[0]).hypothesis.fuzz_one_input(finding.read_bytes())


def _fuzz(target, seconds):
    import atheris

    with atheris.instrument_imports(include=["gpupoold"]):
        test = _test(target)
    corpus = _KEPT / target
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in range(32):  # Hypothesis turns down an input that runs out before the test begins
        (corpus / f"seed-{seed}").write_bytes(random.Random(seed).randbytes(4096))
    flags = {
        "max_total_time": seconds,
        "rss_limit_mb": _MEMORY_MB,
        "timeout": _SECONDS_AN_INPUT,
        "max_len": 8192,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    arguments = [target, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, test.hypothesis.fuzz_one_input)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=int, default=60, help="for each test")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one finding again")
    options = parser.parse_args()
    if options.replay:
        _replay(options.replay)
        return
    if target := os.environ.get("FUZZ_TARGET"):
        _fuzz(target, options.seconds)
    _KEPT.mkdir(exist_ok=True)
    failed = False
    for target in _targets():
        if not options.names or any(name in target for name in options.names):
            log = _KEPT / f"{target}.log"
            with log.open("w") as output:
                command = [sys.executable, "-m", "tests.fuzz", "--seconds", str(options.seconds)]
                env = os.environ | {"FUZZ_TARGET": target}
                code = subprocess.call(command, env=env, stdout=output, stderr=output)
            ran = re.findall(r"^#(\d+)\s+\w+\s+cov: (\d+)", log.read_text(errors="replace"), re.M)
            inputs, edges = ran[-1] if ran else (0, 0)
            verdict = f"FAILED, see {log}" if code else "passed"
            print(f"{target}: {inputs} inputs, {edges} edges, {verdict}", flush=True)
            failed |= bool(code)
    sys.exit(failed)


main()
