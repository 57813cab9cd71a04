import asyncio
import json

import pytest
from click.testing import CliRunner

from gpupoold.cli.main import main
from gpupoold.cli.report import command
from tests.history.test_lending import Process
from tests.support.prometheus import DAY, HOUR, running_prometheus


async def test_the_report_comes_in_three_forms_and_none_shows_the_password():
    async with running_prometheus() as store:
        Process(store, "a", 0, 2 * HOUR, cluster="a").lead()
        Process(store, "a", 0, 4 * HOUR, cluster="b").lead()
        await store.write()
        url = store.url.replace("//", "//me:s3cret@")
        flags = ["--prometheus", url, "--prometheus-selector", 'cluster="a"', "--since", "2d"]
        shown = {}
        for form in ("text", "json", "html"):
            arguments = ["report", *flags, "--gpu-hour-price", "2", "-o", form]
            result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
            assert result.exit_code == 0, result.output
            assert "org/chat" in result.stdout and "s3cret" not in result.output
            shown[form] = result.stdout
    assert json.loads(shown["json"])["gpuHours"]["serving"] == pytest.approx(14, rel=0.01)


def test_it_needs_a_url():
    result = CliRunner().invoke(main, ["report"])
    assert result.exit_code == 1 and result.stderr.startswith("error: report needs --prometheus")


@pytest.mark.parametrize(
    ("text", "days"), [("30d", 30), ("2w", 14), ("1W1d12h", 8.5), ("1.5d", 1.5), ("36h", 1.5)]
)
def test_since_takes_days_and_weeks(text, days):
    assert command.make_context("report", ["--since", text]).params["since"] == days * DAY


@pytest.mark.parametrize("text", ["", "30", "d", "-1d", "1y", "30s", "401d", "9" * 99 + "d"])
def test_since_is_refused_unless_it_is_a_fair_duration(text):
    result = CliRunner().invoke(main, ["report", f"--since={text}"])
    assert result.exit_code == 2 and "Invalid value for '--since'" in result.stderr
