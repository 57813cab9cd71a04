"""Checks the list of images to mirror against the engines' defaults."""

import re
from pathlib import Path

import yaml

from gpupoold.engines.sglang import SGLANG
from gpupoold.engines.vllm import VLLM

ROOT = Path(__file__).parents[2]


def test_the_images_to_mirror_are_exactly_those_that_run_by_default():
    listed = re.findall(r"^\| `(\S+:\S+)`", (ROOT / "docs/air-gapped.md").read_text(), re.M)
    version = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())["appVersion"]
    assert set(listed) == {f"gpupoold:{version}", *VLLM.images.values(), *SGLANG.images.values()}
