"""`gpupoold demo` and `gpupoold sandbox`, as a user runs them."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

import psutil
import pytest

from tests.support import eventually

STORY = [
    "Idle.",
    "Lending.",
    "A tenant arrives.",
    "TenantReclaim: 4 borrowers",
    "The tenant is running.",
    "No stream was lost.",
    "Lending again.",
    "The pool closes.",
    "ScheduleInactive: 9 borrowers",
    "Closed. 18 GPUs",
]


@pytest.fixture
def scratch(tmp_path):
    """The commands' temporary folder, which they must leave empty."""
    (folder := tmp_path / "tmp").mkdir()
    return folder


@pytest.fixture
def launch(binaries, scratch):
    @contextmanager
    def launch(*arguments, stdout=subprocess.PIPE):
        command = [sys.executable, "-m", "gpupoold", *arguments, "--bin-dir", binaries]
        env = {**os.environ, "TMPDIR": str(scratch)}
        with subprocess.Popen(command, stdout=stdout, text=True, env=env) as child:
            try:
                yield child
            finally:
                child.kill()

    return launch


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_piped_demo_tells_the_whole_story_in_plain_lines(launch, scratch, tmp_path):
    with launch("demo", "--svg", tmp_path / "demo.svg") as demo:
        story, _ = demo.communicate()
    assert demo.returncode == 0
    assert re.search(".*".join(map(re.escape, STORY)), story, re.DOTALL), story
    assert re.search(r"TTTTTTLL LLLLLLLL LLLLLLLL +Lending\.", story)
    assert re.search(r"TTTTTT\.\. \.{8} \.{8} +Closed\.", story)
    assert re.search(r"No stream was lost\. [1-9] of 9 moved", story)
    assert story.isascii() and "\x1b" not in story
    assert "finetune" in "".join(ElementTree.parse(tmp_path / "demo.svg").getroot().itertext())
    assert list(scratch.iterdir()) == []


def test_on_a_terminal_the_demo_draws_the_nodes_and_ctrl_c_ends_it_cleanly(
    launch, scratch, monkeypatch
):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with launch("demo", stdout=theirs) as demo, os.fdopen(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        while b"gpu-3" not in shown:
            shown += terminal.read(4096)
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        with suppress(OSError):  # how a terminal says that the other end has closed
            while more := terminal.read(4096):
                shown += more
        assert demo.wait() == 0
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor stayed hidden"
    assert not any(map(is_alive, family))
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("flags", [(), ("--dra",)])
async def test_the_sandboxs_printed_commands_work_and_kill_9_leaves_nothing(launch, scratch, flags):
    with launch("sandbox", *flags) as sandbox:
        commands = []
        for line in sandbox.stdout:
            if line.startswith("Ctrl-C"):
                break
            if line.startswith("Watch it in a browser: "):
                commands.append(f"curl --fail {line.split()[-1]}state\n")
            if line.startswith("  "):
                commands.append(line)
        # Before the commands: their reclaim starts hooks, which may end before they are named.
        programs = {each.name() for each in psutil.Process(sandbox.pid).children(recursive=True)}
        assert {"etcd", "kube-apiserver", "kube-scheduler"} <= programs
        session = subprocess.run(  # noqa: ASYNC221
            ["sh", "-ec", "".join(commands)],
            env={"PATH": os.defpath, "HOME": str(scratch.parent)},
            capture_output=True,
            text=True,
        )
        assert session.returncode == 0, session.stderr
        for expected in ('"name": "gpu-3"', "night-shift", "data: [DONE]", "pod/finetune created"):
            assert expected in session.stdout
        assert ("resourceclaim.resource.k8s.io/chat-" in session.stdout) == bool(flags)
        family = psutil.Process(sandbox.pid).children(recursive=True)
    assert sandbox.returncode == -signal.SIGKILL
    await eventually(lambda: [each for each in family if is_alive(each)], [])
    assert list(scratch.iterdir()) == []


def test_a_folder_without_the_programs_gives_one_line(tmp_path):
    command = [sys.executable, "-m", "gpupoold", "demo", "--bin-dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"error: .* has no etcd, kube-apiserver, kube-scheduler; .*\n", done.stderr)
