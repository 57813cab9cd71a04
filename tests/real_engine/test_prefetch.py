"""Runs a prefetch pod's own command against the Hugging Face hub."""

import os
import subprocess
import sys
from pathlib import Path

from gpupoold.api.start import Fetch
from gpupoold.borrower.manifest import borrower_manifest
from tests.support.prefetch import prefetch_start
from tests.support.workloads import pool_record, resolved

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prefetch(cache, capacity="1Gi", **spec):
    """`cache` stands for the volume. As a claim, it needs only 2% of its disk to be free."""
    workload = resolved(model=MODEL, **spec)
    pool = pool_record(cache={"enabled": True, "claimName": "models", "capacity": capacity})
    start = prefetch_start(workload, pool, Fetch.WEIGHTS)
    (container,) = borrower_manifest(start, 0)["spec"]["containers"]

    def mounted(word):
        return f"{cache}{word.removeprefix('/cache')}" if word.startswith("/cache/") else word

    env = {each["name"]: mounted(each["value"]) for each in container["env"] if "value" in each}
    env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.defpath))
    command = list(map(mounted, container["command"]))
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_it_fetches_one_format_and_then_nothing(tmp_path):
    done = prefetch(tmp_path)
    assert done.returncode == 0, done.stderr
    (snapshot,) = tmp_path.glob("*/hub/models--*/snapshots/*")
    files = {each.name for each in snapshot.iterdir()}
    assert files >= {"model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {name for name in files if not name.endswith((".json", ".txt"))} == {"model.safetensors"}

    written = (snapshot / "model.safetensors").stat().st_mtime_ns
    assert prefetch(tmp_path, capacity="1Mi").returncode == 0
    assert (snapshot / "model.safetensors").stat().st_mtime_ns == written


def test_a_revision_that_is_not_there_ends_in_one_line(tmp_path):
    done = prefetch(tmp_path, args=["--revision", "no-such-branch"])
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"cannot fetch {MODEL}: ")
