import io
import re
import threading
from types import SimpleNamespace

import pytest

from gpupoold.cli import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def test_a_log_gets_a_line_every_ten_seconds_and_none_from_a_short_run(clock, capsys):
    with progress.showing_progress() as advance:
        for clock.now in range(10):
            advance("Reading", clock.now / 10)
    assert capsys.readouterr() == ("", "")
    clock.now = 0
    with progress.showing_progress() as advance:
        for clock.now in range(25):
            advance("Simulating\na.yaml", clock.now / 25)
    assert capsys.readouterr() == ("", "Simulating a.yaml: 40%\nSimulating a.yaml: 80%\n")


def test_a_terminal_gets_a_bar_with_no_thread_and_gets_its_cursor_back(clock, monkeypatch):
    terminal, threads = io.StringIO(), {*threading.enumerate()}
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("os.environ", {"TERM": "xterm"})
    with pytest.raises(KeyboardInterrupt), progress.showing_progress() as advance:
        clock.now = 1
        advance("[/red].yaml", 0.5)
        assert "[/red].yaml" in terminal.getvalue() and "50%" in terminal.getvalue()
        assert {*threading.enumerate()} <= threads
        raise KeyboardInterrupt
    assert re.findall(r"\x1b\[\?25(.)", terminal.getvalue()) == ["l", "h"]
