import json
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from tests.history.test_kube_state import Exporter
from tests.support import eventually
from tests.support.histories import pool, written
from tests.support.prometheus import HOUR, running_prometheus

COMMAND = sys.executable, "-m", "gpupoold", "simulate"
JOBS = "start,duration,gpus\n2027-01-04 00:00,3600,8\n2027-01-04 03:00,3600,2\n"


def simulate(*arguments, stdin=None):
    """In a process of its own, since it forks."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def figures(*arguments, stdin=None):
    result = simulate(*arguments, "-o", "json", stdin=stdin)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_pool_files_are_compared_on_a_table_of_jobs(tmp_path):
    always = written(tmp_path, "always.yaml", pool())
    capped = written(tmp_path, "capped.yaml", pool(capacity={"maxGPUs": 2}))
    delays = "--start-time", "30m", "--drain-time", "0s"
    flags = "-f", always, "-f", capped, "--jobs", "-", "--nodes", "1x8", "--gpu-hour-price", 2
    result = figures(*flags, *delays, stdin=JOBS)
    assert result["gpuHours"] == {"total": 32, "tenant": 10, "idle": 22, "lent": 22, "serving": 18}
    assert (result["worth"], result["reclaims"], result["reclaimsPerDay"]) == (36, 2, 12)
    assert [(each["name"], each["gpuHours"]["lent"]) for each in result["runs"]] == [
        (str(always), 22),
        (str(capped), 6),
    ]


def test_the_example_needs_nothing_else():
    result = simulate("--example")
    assert result.returncode == 0, result.stderr
    assert "A run confirms it" in " ".join(result.stdout.split())


async def test_a_history_comes_from_a_real_prometheus(tmp_path):
    async with running_prometheus() as store:
        exporter = Exporter(store, end=4 * HOUR).node("a").node("b")
        exporter.add("kube_node_labels", node="a", label_rack="one")
        exporter.add("kube_node_labels", node="b", label_rack="two")
        exporter.pod("train", "a", HOUR, 2 * HOUR, gpus=4)
        exporter.pod("elsewhere", "b", HOUR, 2 * HOUR, gpus=2)
        await store.write()
        file = written(tmp_path, "pool.yaml", pool(nodeSelector={"rack": "one"}))
        result = figures("-f", file, "--prometheus", store.url, "--since", "2d")
    expected = {"total": 64, "tenant": 6, "idle": 58, "lent": 28, "serving": 27}
    assert result["gpuHours"] == pytest.approx(expected, abs=0.3)
    assert (result["jobs"], result["reclaims"]) == (2, 4)
    assert result["unlentGpuHours"]["outsidePools"] == pytest.approx(30, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "give one history"),
        (["--example", "--jobs", "-"], "give one history"),
        (["--jobs", "-"], "--jobs needs --nodes"),
        (["--example", "--nodes", "1x8"], "are for --jobs"),
        (["--example", "--since", "1d"], "--since is for --prometheus"),
        (["--example", "--start-time", "25h"], "must be at most 24h"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(arguments, error):
    result = CliRunner().invoke(main, ["simulate", *arguments])
    assert result.exit_code == 2 and error in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_process_outlives_an_interrupted_run(tmp_path, number):
    rows = (f"{n * 600},300,8\n" for n in range(30_000))
    (jobs := tmp_path / "jobs.csv").write_text("".join(["start,duration,gpus\n", *rows]))
    command = *COMMAND, "--jobs", jobs, "--nodes", "2x8"
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        workers = await eventually(parent.children)
        parent.send_signal(number)
        _, errors = parent.communicate(timeout=60)  # which ends when no process has the pipe open
    assert workers and "Traceback" not in errors


@pytest.mark.parametrize("moment", ["before", "after_in_parent", "after_in_child"])
def test_ctrl_c_is_heard_while_a_worker_is_being_forked(moment):
    """Python drops an exception that is raised in one of a fork's hooks."""
    script = (
        "import os, signal, gpupoold.cli.main\n"
        f"os.register_at_fork({moment}=lambda: os.killpg(0, signal.SIGINT))\n"
        "gpupoold.cli.main.main()"
    )
    command = sys.executable, "-c", script, "simulate", "--example"
    result = subprocess.run(command, capture_output=True, text=True, check=False, process_group=0)
    assert (result.returncode, result.stdout, result.stderr.strip()) == (1, "", "Aborted!")
