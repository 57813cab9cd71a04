"""Our table of `vllm serve`'s flags, and our reading of `args`, against its own parser."""

import json
import os
import subprocess

import pytest

from gpupoold.api.start import Start
from gpupoold.borrower.arguments import engine_arguments
from gpupoold.borrower.record import as_borrower
from gpupoold.engines.parser import Spelling, Takes
from gpupoold.engines.vllm import VLLM
from gpupoold.policy.lending.sizing import Sizer
from tests.engines.command_lines import ACCEPTED, ADAPTERS, LORA, REJECTED
from tests.real_engine.vllm_install import HERE, VENV, install
from tests.support.workloads import node_record, pool_record, resolved

PARSER = VLLM.flags.parser
TAKES = {0: Takes.NOTHING, None: Takes.ONE, "?": Takes.ONE, "+": Takes.SEVERAL}


def rendered():
    workload = resolved(
        model="s3://bucket/chat",
        servedNames=["chat", "other"],
        gpus=2,
        resources={"vram": {"limit": "40Gi"}},
        args=[LORA, "sql=/sql"],
    )
    pool, node = pool_record(), node_record()
    start = Start("chat", workload, pool, node.name, Sizer().size(workload, pool, node), None)
    return engine_arguments(start, as_borrower(start, 0), VLLM)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """Its answers to all the tests at once, since its imports take long."""
    install()
    written = [*(args for args, _ in (*ACCEPTED, *ADAPTERS)), *REJECTED]
    lines = [rendered(), *(["org/chat", *args] for args in written)]
    output = tmp_path_factory.mktemp("vllm") / "answer.json"
    subprocess.run(
        [VENV / "bin/python", "-P", HERE / "vllm_parse.py", output],
        input=json.dumps(lines).encode(),
        env={**os.environ, "PYTHONPATH": str(HERE / "plugin"), "PYTHONDONTWRITEBYTECODE": ""},
        check=True,
    )
    answer = json.loads(output.read_text())
    answer["rendered"], *read = answer["lines"]
    return {**answer, "read": dict(zip(map(tuple, written), read, strict=True))}


def test_the_table_has_exactly_the_flags_of_the_default_image(vllm):
    assert VLLM.images["nvidia"].endswith(f":v{vllm['version']}")
    assert PARSER.spellings == {
        written: Spelling(flag, TAKES[nargs], negated)
        for written, (flag, nargs, negated) in vllm["spellings"].items()
    }
    # So no flag sets what another does.
    assert len(set(vllm["destinations"].values())) == len(vllm["destinations"])


def test_every_abbreviation_of_every_flag_is_expanded_alike(vllm):
    assert len(vllm["abbreviations"]) > 5000
    assert {each: PARSER.expand(each) for each in vllm["abbreviations"]} == vllm["abbreviations"]


@pytest.mark.parametrize(("args", "meant"), ACCEPTED)
def test_it_reads_a_line_as_we_do(vllm, args, meant):
    def first_word(value):
        value = value[0] if isinstance(value, list) else value
        return "" if value is True else json.dumps(value) if isinstance(value, dict) else str(value)

    assert {flag: first_word(v) for flag, v in vllm["read"][tuple(args)].items()} == meant


@pytest.mark.parametrize("args", REJECTED)
def test_it_rejects_what_we_cannot_read(vllm, args):
    assert vllm["read"][tuple(args)] is None


@pytest.mark.parametrize(("args", "adapters"), ADAPTERS)
def test_it_gives_adapters_the_names_that_we_announce(vllm, args, adapters):
    assert vllm["read"][tuple(args)][LORA] == adapters


def test_it_takes_the_arguments_that_we_render(vllm):
    assert vllm["rendered"] == {
        "--served-model-name": ["chat", "other"],
        "--tensor-parallel-size": 2,
        "--gpu-memory-utilization": pytest.approx(0.5, abs=0.01),
        "--load-format": "runai_streamer",
        "--scheduling-policy": "priority",
        "--enable-lora": True,
        LORA: ["sql"],
    }
